"""Functions of one tensor."""

from __future__ import annotations

import numpy as np
import torch

from requant import ops
from requant.ir import Node
from requant.targets.tosa.lower.emitter import Emitter
from requant.targets.tosa.lower.registry import lowers


@lowers(ops.Table)
def table(emit: Emitter, node: Node, x: Node) -> Node:
    given, to = node.inputs[0].encoding, node.encoding
    if given.bits != 8 or to.bits != 8:
        raise NotImplementedError("16-bit tables")
    real = node.op.evaluate(torch.from_numpy((np.arange(-128, 128) - given.zero_point) * given.scale)).numpy()
    return emit.lookup(x, np.clip(np.rint(np.nan_to_num(real / to.scale)) + to.zero_point, to.codes.low, to.codes.high))
