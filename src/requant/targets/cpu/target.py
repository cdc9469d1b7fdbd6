"""A CPU, through onnxruntime's integer kernels."""

from __future__ import annotations

import tempfile
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path

import onnx_ir as onnx

from requant.ir import Builder, Graph, Node, Role, rewrite, rewrite_to_fixed_point
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.ops import Clamp, Div, Join, Linear, Mul, Pin, Pointwise
from requant.options import Options
from requant.precision import DYNAMIC, Precision
from requant.quantize.scheme import Scheme
from requant.targets.base import Built, Cost, DecoderSupport, Engine, Target
from requant.targets.cpu import lower  # noqa: F401
from requant.targets.cpu.scheme import CpuScheme, DecoderScheme
from requant.targets.cpu.writer import NO_OPTIONS, CpuWriter
from requant.targets.expansions.pool_indices import expand_pool_indices
from requant.targets.onnx.integer_checks import checked
from requant.targets.onnx.legalize import COMMON_RULES
from requant.targets.onnx.lower import why_no_lowering
from requant.targets.onnx.lower.pointwise import FORMULAS
from requant.targets.onnx.model import write
from requant.targets.onnx.runtime import SessionEngine, open_session
from requant.targets.onnx.schemes import BLOCK

# What a file that lacks NO_OPTIONS needs to run right.
_CONFIG_OF_EARLIER_FILES = {
    "session.x64quantprecision": "1",
    "session.qdq_matmulnbits_accuracy_level": "1",
    "session.disable_double_qdq_remover": "1",
}


class CpuTarget(Target):
    name = "cpu"
    precisions = ("a8w8", "a16w8", "a8w4", "a16w4", "dynamic")
    scheme = CpuScheme()
    engines: Mapping[str, str] = {"onnxruntime": "onnxruntime on this CPU"}
    own_options = frozenset({"quantized_io", "dynamic_shapes"})
    # Fewer weights keep 8 bits than on an NPU: the cache is float, and the speed goes with the bytes that are read.
    decoder = DecoderSupport(("a8w8", "a8w4"), cache_bits=(), kept_share=0.1, keeps_head=False, block=BLOCK)
    is_host = float_boundary = free_axes = True
    integer_bits = 64
    channel_multiple = 16  # Otherwise onnxruntime leaves its direct kernels for ones that take twice as long.

    def legalize(self, graph: Graph) -> Graph:
        return rewrite_to_fixed_point(graph, expand_pool_indices, *COMMON_RULES)

    def why_unsupported(self, node: Node, precision: Precision) -> str | None:
        if isinstance(node.op, Pin | Join):  # They are gone by the time the file is written.
            return None
        if type(node.op) not in CpuWriter.lowerings:
            return why_no_lowering(node)
        if node.op.role is Role.WEIGHTED and precision.weights == 16:
            return "onnxruntime has no kernel for 16-bit weights"
        if isinstance(node.op, Pointwise) and node.op.function not in FORMULAS and precision == DYNAMIC:
            return "ONNX has no such function, and a table needs calibrated ranges: use precision a8w8"
        return None

    def decoder_scheme(self, cache_bits: int | None) -> Scheme:
        return DecoderScheme()

    def build(self, parts: Sequence[Part], options: Options, trace: Trace) -> list[Built]:
        graphs = (trace("cancel_row_scales", rewrite(part.graph, cancel_row_scales)) for part in parts)
        written, authors = write([replace(part, graph=x) for part, x in zip(parts, graphs, strict=True)], CpuWriter)
        sizes = {name: len(data) for built in written for name, data in built.files.items()}
        costs = (Cost(flash_bytes=sum(sizes.pop(name, 0) for name in x.files)) for x in written)  # Each file once.
        return [replace(_with_kernels(x, authors), cost=cost) for x, cost in zip(written, costs, strict=True)]

    def open(self, file: str, files: Mapping[str, bytes], engine: str) -> Engine:
        config = {} if NO_OPTIONS.encode() in files[file] else _CONFIG_OF_EARLIER_FILES
        return checked(SessionEngine(open_session(file, files, "ORT_ENABLE_ALL", config)), file, files)


def cancel_row_scales(builder: Builder, node: Node) -> Node | None:
    """`linear(x / s) * s` is `linear(x)`, for a positive `s` in each row of a layer that stayed float.

    A search gives tokens their scales before it chooses the precisions, so this runs on the quantized graph.
    """
    match node:
        case Node(Mul(), (Node(Linear(), (Node(Div(), (x, divisor)) as unit, weight, bias)) as layer, scale)):
            positive = isinstance(scale.op, Clamp) and scale.op.low > 0
            by_row = scale is divisor and scale.shape[-1] == 1 and x.shape == unit.shape
            rounded = any(value.type.encoding for value in (unit, weight, layer, node))
            if positive and by_row and not rounded and not bias.values.any():
                return builder.add(layer.op, x, weight, bias)
    return None


def _with_kernels(built: Built, authors: Mapping[str, Node]) -> Built:
    """With the kernels that onnxruntime chooses on any processor, and a note if it dequantizes weights instead."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "optimized.onnx")
        config = {"session.disable_prepacking": "1"}
        open_session(built.file, built.files, "ORT_ENABLE_EXTENDED", config, path)
        nodes = list(onnx.load(path).graph)
    weights = (node.inputs[1] for node in nodes if node.op_type.removeprefix("Fused") in ("Conv", "Gemm"))
    sources = (weight.producer() for weight in weights if weight is not None)
    unfused = [x.name.partition("_token_")[0] for x in sources if x and x.name and x.op_type == "DequantizeLinear"]
    notes = list(built.notes)
    if unfused:
        notes.append(
            f"onnxruntime has no integer kernel for {len(unfused)} quantized layers, the first in "
            f"{authors[unfused[0]].source}. They run no faster than in float."
        )
    kernels = dict(sorted(Counter(node.op_type for node in nodes).items()))
    tools = {"onnxruntime": version("onnxruntime"), "session_config": {}, "kernels": kernels}
    return replace(built, tools=tools, notes=tuple(notes))


TARGETS = [CpuTarget()]
