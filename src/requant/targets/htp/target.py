"""Qualcomm's HTP: Q/DQ ONNX, and the context binary that Qualcomm's compiler makes of it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version

from requant import memory
from requant.errors import Error
from requant.ir import DType, Graph, Node, Role, rewrite_to_fixed_point
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.ops import Join, Pin
from requant.options import Options
from requant.precision import Precision
from requant.quantize.lookups import tied_tables
from requant.quantize.scheme import Scheme
from requant.targets.base import Built, CheckEngine, Cost, DecoderSupport, Engine, Target
from requant.targets.expansions import expand_for_npu, why_not_expanded
from requant.targets.htp import lower, qnn, rounding  # noqa: F401
from requant.targets.htp.chips import CHIPS, WIDE_PRODUCTS, Chip
from requant.targets.htp.legalize import HTP_RULES
from requant.targets.htp.ranks import highest_rank
from requant.targets.htp.scheme import HtpScheme
from requant.targets.htp.writer import HtpWriter
from requant.targets.onnx.integer_checks import checked
from requant.targets.onnx.lower import why_no_lowering
from requant.targets.onnx.model import write
from requant.targets.onnx.runtime import SessionEngine, open_session


class HtpTarget(Target):
    engines: Mapping[str, str] = {
        "onnxruntime": "onnxruntime on the Q/DQ graph, which is close to the HTP but not bit-exact",
        "htp": "Qualcomm's HTP emulator, or the device where there is one",
    }
    own_options = frozenset({"quantized_io", "shards", "vtcm_mb"})
    check_engine = CheckEngine("htp", "Qualcomm's emulator", lambda: qnn.installed())
    float_boundary = True

    def __init__(self, name: str, chip: Chip) -> None:
        self.name, self.chip, self.scheme = name, chip, HtpScheme(chip)
        self.precisions = ("a8w8", "a16w8", "a8w4", "a16w4", *(["a16w16"] if chip.has_wide_products else []))
        self.decoder = DecoderSupport(cache_bits=(8, 16) if chip.has_wide_products else (8,))

    def check(self, options: Options) -> None:
        if options.vtcm_mb is not None and options.vtcm_mb > (largest := self.chip.largest_vtcm_mb):
            raise Error(
                f"vtcm_mb is {options.vtcm_mb}, and {self.name} has {largest} MB at most. Lower it, or leave it out."
            )

    def legalize(self, graph: Graph) -> Graph:
        return rewrite_to_fixed_point(expand_for_npu(graph, gathers=True), *HTP_RULES)

    def why_unsupported(self, node: Node, precision: Precision) -> str | None:
        op, tensors = node.op, (node, *node.inputs)
        if isinstance(op, Pin | Join):  # They are gone by the time the file is written.
            return None
        if type(op) not in HtpWriter.lowerings:
            return why_not_expanded(node) or why_no_lowering(node)
        if not all(x.type.static for x in tensors):
            return "the HTP needs fixed shapes"
        if (rank := max(x.rank for x in tensors)) > highest_rank(op):
            return f"the HTP takes it up to rank {highest_rank(op)}, and it has rank {rank}"
        if precision.activations is None and any(x.is_real for x in tensors):
            return "requant runs only integers on the HTP"
        if any(x.dtype is DType.INT8 for x in tensors):
            return "the HTP has no plain int8 tensors; use int32"
        low, high = DType.INT32.bounds
        constants = (x.data for x in tensors if x.is_constant and x.dtype is DType.INT64)
        if any(data.min() < low or data.max() > high for data in constants):
            return "the HTP holds integers in 32 bits, and a constant needs more"
        if op.role is not Role.WEIGHTED or precision.weights != 16:
            return None
        if not self.chip.has_wide_products:
            return f"16-bit weights need an HTP of v{WIDE_PRODUCTS} or later"
        return None if precision.activations == 16 else "16-bit weights need 16-bit activations"

    def decoder_scheme(self, cache_bits: int | None) -> Scheme:
        """The HTP multiplies 16 bits by 8, so attention reads a cache of bytes as it is."""
        return HtpScheme(self.chip, byte_factors=cache_bits == 8)

    def build(self, parts: Sequence[Part], options: Options, trace: Trace) -> list[Built]:
        """All parts get one context binary. The last carries its files, figures and notes."""
        # The HTP knows a tensor's encoding by its name, so a tied table needs two names for one place in the data.
        tied = any(tied_tables(part.graph) for part in parts)
        written, authors = write(parts, lambda graph: HtpWriter(graph, self.chip), external=tied)
        memory.release()
        chip_options = self.chip.provider_options(options.vtcm_mb)
        tools = {
            "onnxruntime": version("onnxruntime"),
            "provider_options": qnn.PROVIDER_OPTIONS | chip_options,
            "session_config": qnn.SESSION_CONFIG,
        }
        *earlier, built = (replace(x, tools=tools) for x in written)
        if not qnn.installed():
            note = f"There is no context binary, and Qualcomm's compiler has not checked {built.file}. {qnn.INSTALL}"
            return [*earlier, replace(built, notes=(*built.notes, note))]

        files = {name: data for x in written for name, data in x.files.items()}
        context = qnn.compile_context([x.file for x in written], files, chip_options, authors)
        needs = f"QAIRT {context.qairt} or newer, and {chip_options['vtcm_mb']} MB of VTCM"
        notes = [*built.notes, f"On the device, the context binary needs {needs}."]
        if context.half_precision:
            kinds = ", ".join(f"{count} {kind}" for kind, count in context.half_precision.items())
            notes.append(f"Qualcomm's compiler runs some steps in fp16, not in integers: {kinds}.")
        binary_bytes = sum(len(data) for name, data in context.files.items() if name.endswith(".bin"))
        last = replace(
            built,
            files={**built.files, **context.files},
            cost=Cost(flash_bytes=binary_bytes, figures=context.traffic),
            tools=tools | {"onnxruntime-qnn": version("onnxruntime-qnn"), "qairt": context.qairt},
            notes=tuple(notes),
        )
        return [*earlier, last]

    def open(self, file: str, files: Mapping[str, bytes], engine: str) -> Engine:
        if engine == "htp":
            return checked(qnn.HtpEngine(file, files, self.chip), file, files)
        # Optimized, onnxruntime would run 16-bit products at 8 bits, and 8-bit ones on kernels that can saturate.
        return checked(SessionEngine(open_session(file, files, "ORT_DISABLE_ALL", {})), file, files)


TARGETS = [HtpTarget(f"htp-{name}", chip) for name, chip in CHIPS.items()]
