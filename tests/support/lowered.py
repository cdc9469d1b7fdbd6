"""One quantized operator, lowered, beside what PyTorch makes of the same rounded inputs in float64."""

import numpy as np
import torch

from requant.ir import Builder, DType, Stage, Type
from requant.numerics.encoding import Codes, Encoding
from requant.targets.ethos_u.devices import DEVICES
from requant.targets.ethos_u.vela import run_vela
from requant.targets.ethos_u.vela_settings import Settings
from requant.targets.tosa.lower import lower
from requant.targets.tosa.serialize import serialize
from requant.targets.tosa.simulate import Simulator
from requant.targets.tosa.vela_quirks import unify_ranks
from tests.support.reference_model import run_reference

CHIPS = "ethos-u55-128", "ethos-u85-256"
WIDTHS = (8, 8), (8, 16), (16, 8), (16, 16)


def covering(bits, low, high):
    return Encoding.covering(Codes.full(bits), low, high, symmetric=bits > 8)


def stepping(bits, scale):
    return Encoding.per_tensor(Codes.full(bits), scale)


def any_codes(shape, bits, seed=0):
    """Rows of every size and offset that the type holds, equal elements and both ends among them."""
    random, peak, per_row = np.random.default_rng(seed), 2 ** (bits - 1), (*shape[:-1], 1)
    sizes, offsets = (2.0 ** random.uniform(-3, bits + 2, per_row) for _ in range(2))
    codes = random.normal(size=shape) * sizes + offsets * random.integers(-1, 2, per_row)
    return np.rint(codes).clip(-peak, peak - 1).astype(f"i{bits // 8}")


class Lowered:
    """Each operand is (codes, encoding), a boolean array that arrives as an input, or a constant list of booleans."""

    def __init__(self, op, to, *operands, chip="u55"):
        builder, nodes, reals = Builder(Stage.QUANTIZED), [], []
        self.to, self.feed = to, {}
        for name, operand in zip("ab", operands, strict=False):
            if isinstance(operand, tuple):
                codes, given = operand
                self.feed[name] = codes.astype(given.codes.dtype)
                nodes.append(builder.input(name, Type(codes.shape, encoding=given)))
                reals.append((codes.astype(np.float64) - given.zero_point) * given.scale)
            elif isinstance(operand, list):
                nodes.append(builder.constant(operand))
                reals.append(np.array(operand))
            else:
                self.feed[name] = operand.astype(np.int8)
                nodes.append(builder.input(name, Type(operand.shape, DType.BOOL)))
                reals.append(operand)
        self.real = op.evaluate(*map(torch.as_tensor, reals)).numpy()
        self.graph = unify_ranks(
            lower(builder.finish({"y": builder.add(op, *nodes, encoding=to)}), DEVICES[f"ethos-{chip}-256"].chip)
        )
        self.codes = Simulator(self.graph, plain=True)({name: x[None] for name, x in self.feed.items()})["y"][0]

    @property
    def wanted(self):
        """In codes, saturated but not rounded."""
        return np.clip(self.real / self.to.scale + self.to.zero_point, self.to.codes.low, self.to.codes.high)

    @property
    def errors(self):
        """In steps of the result."""
        return np.abs(self.codes - self.wanted)

    def decibels(self, axis=None):
        signal, noise = (np.square(x).sum(axis) for x in (self.wanted - self.to.zero_point, self.errors))
        return 10 * np.log10(signal / np.maximum(noise, 1e-30))

    def count(self, kind):
        return sum(node.op.kind == kind for node in self.graph.operations)

    def check_reference(self):
        (found,) = run_reference(serialize(self.graph), [self.feed])
        np.testing.assert_array_equal(found["y"], self.codes)

    def cost(self, chip):
        device = DEVICES[chip]
        return run_vela(serialize(self.graph), Settings(device, device.system_config, "Shared_Sram")).cost
