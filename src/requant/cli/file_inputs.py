"""The inputs of an ONNX or TFLite file, as data files are fitted to them."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence

from requant.data.files.fitting import Inputs, Slot
from requant.data.files.shapes import Shape, settle
from requant.data.files.source import Source
from requant.errors import DataError
from requant.frontends.file import ModelFile, Port
from requant.frontends.file_example import usual_shape
from requant.numerics.encoding import Array


def file_inputs(
    file: ModelFile, source: Source | None, shapes: Sequence[Shape], fixed: Collection[str], state: Collection[str]
) -> Inputs:
    """Free axes take their sizes from `shapes`, or else from the data. A free batch axis has size 1."""
    ports = {port.name: port for port in file.inputs}
    if unknown := [name for name in fixed if name not in ports]:
        raise DataError(f"--fix names {unknown[0]!r}, which is not an input. The inputs are: {', '.join(ports)}.")
    names = tuple(name for name in ports if name not in fixed)
    required = tuple(name for name in names if name not in state)
    known = {name: usual_shape(ports[name]) for name in names}
    if shapes:
        if len(shapes) not in (len(required), len(names)):
            raise DataError(f"Give one --shape for each input, in this order: {', '.join(required)}.")
        known |= dict(zip(names if len(shapes) == len(names) else required, shapes, strict=True))
    elif free := [name for name in required if known[name] is None]:
        if source is None:
            raise DataError(f"The input {free[0]} has free axes. Give --calibration or --shape, which fixes them.")
        if source.kind == "sounds" and state:
            raise DataError(f"The input {free[0]} has free axes, and takes sound in frames. Give one's --shape.")

        def try_call(arrays: Mapping[str, Array]) -> None:
            for name, array in arrays.items():
                _check_shape(ports[name], array.shape)

        known |= {name: slot.shape for name, slot in settle(source, Inputs(names, required), try_call).slots.items()}
    slots = {}
    for name, shape in known.items():
        if shape is not None:
            _check_shape(port := ports[name], shape)
            slots[name] = Slot(shape, "float32" if "float" in port.dtype else port.dtype, port.encoding)
    return Inputs(names, required, slots)


def _check_shape(port: Port, shape: Shape) -> None:
    if port.shape is None:
        return
    if len(shape) != len(port.shape) or any(own not in (None, x) for own, x in zip(port.shape, shape, strict=True)):
        declared = ", ".join("free" if size is None else str(size) for size in port.shape)
        raise DataError(f"The file takes {port.name} as [{declared}], not {list(shape)}.")
