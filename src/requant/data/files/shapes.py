"""Find the shapes of a model's inputs from its data, where the model does not state them.

A file does not say whether its first axis counts samples. Each reading of the first record is tried on the model,
the most usual first, and the first that runs is taken.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from requant.data.files.fitting import Inputs, Slot, bind, reorder
from requant.data.files.reading import first_line
from requant.data.files.source import Source
from requant.errors import DataError
from requant.numerics.encoding import Array

Shape = tuple[int, ...]
READINGS: tuple[Callable[[Shape], Shape], ...] = (
    lambda shape: (1, *shape[1:]),  # Samples along the first axis.
    lambda shape: (1, *shape),  # One sample, without its batch axis.
    lambda shape: shape[1:],  # A stack of whole batches.
    lambda shape: (1, 1, *shape[1:]),  # Grey pictures, without their channel axis.
    lambda shape: (1, 1, *shape),
    lambda shape: shape,
)
TryCall = Callable[[Mapping[str, Array]], object]  # Raises if the model cannot take these inputs.


def first_arrays(source: Source, inputs: Inputs, channels: int = 3) -> tuple[dict[str, Array], str]:
    """The first record's arrays by input name, and where they are from."""
    for _, read in source.parts(inputs, channels):
        record = read()
        return bind(record, inputs, source.array_reading)[0], record.where
    raise DataError(f"{source.path} holds no samples.")


def settle(source: Source, inputs: Inputs, try_call: TryCall, shapes: Sequence[Shape] = ()) -> Inputs:
    """`inputs` with a slot for each one that the data gives. `shapes` are the user's, in the inputs' order."""
    if inputs.slots:
        given, _ = first_arrays(source, inputs)
        return _with_slots(source, inputs, {name: slot for name, slot in inputs.slots.items() if name in given})

    failures = []
    candidates = _sound_candidates if source.kind == "sounds" else _candidates
    for slots, arrays, where in candidates(source, inputs, shapes):
        try:
            try_call({name: np.resize(arrays[name][:1].astype(s.dtype), s.shape) for name, s in slots.items()})
        except Exception as error:
            tried = ", ".join(f"{name} {list(slot.shape)}" for name, slot in slots.items())
            failures.append(f"The model does not run on {where}. With {tried} it fails: {first_line(error)}.")
        else:
            return _with_slots(source, inputs, slots)
    has_channels = any(array.ndim > 2 for array in arrays.values()) and source.reading.layout is None
    layout = " If the channels come last (NHWC, not NCHW), give --layout nhwc." if has_channels else ""
    way_out = {
        "arrays": f"Check the data, or give its input's --shape.{layout}",
        "pictures": "Give --resize, or its input's --shape.",
        "sounds": "Give the --shape of one frame, --mono for one channel, or --preprocessor for features.",
        "texts": "Check --preprocessor and --max-length.",
    }
    raise DataError(f"{failures[0]} {way_out[source.kind]}")


def _with_slots(source: Source, inputs: Inputs, slots: Mapping[str, Slot]) -> Inputs:
    if source.kind == "sounds" and not source.sounds.extractor:
        slots = {name: replace(slot, batched=source.sounds.layout(slot).batched) for name, slot in slots.items()}
    return replace(inputs, slots=slots)


def _sound_candidates(
    source: Source, inputs: Inputs, shapes: Sequence[Shape]
) -> Iterator[tuple[dict[str, Slot], dict[str, Array], str]]:
    """A model that refuses floats is given 16-bit PCM."""
    sounds, lead = source.sounds, source.sounds.lead(inputs)
    if sounds.extractor:
        # The first file may be shorter than a frame, so a frame of silence gives the shape.
        window = sounds.layout(Slot(shapes[0], "float32") if shapes else None).length
        shape = (
            shapes[0] if shapes else sounds.extractor(np.zeros(window, np.float32), window, lead, inputs)[lead].shape
        )
        arrays, where = first_arrays(source, replace(inputs, slots={lead: Slot(shape, "float32")}))
        yield {name: Slot((shape[0], *a.shape[1:]), slot_dtype(a)) for name, a in arrays.items()}, arrays, where
        return
    if shapes[1:]:
        raise DataError(f"Give one --shape, for a frame of {lead}, or name the other inputs with --state.")
    for dtype in ("float32", "int16"):
        for shape in shapes or sounds.usual_shapes():
            slots = {lead: Slot(shape, dtype)}
            yield slots, *first_arrays(source, replace(inputs, slots=slots))


def _candidates(
    source: Source, inputs: Inputs, shapes: Sequence[Shape]
) -> Iterator[tuple[dict[str, Slot], dict[str, Array], str]]:
    known = replace(inputs, slots={inputs.names[0]: Slot(shapes[0], "float32")}) if shapes else inputs
    for channels in (3, 1) if source.kind == "pictures" and not shapes else (3,):
        bound, where = first_arrays(source, known, channels)
        arrays = {name: np.atleast_1d(reorder(array, source.array_reading)) for name, array in bound.items()}
        if not all(array.size for array in arrays.values()):
            raise DataError(f"{where} holds no samples.")
        if shapes and len(shapes) != len(arrays):
            raise DataError(f"Give one --shape for each input that {where} holds: {', '.join(arrays)}.")
        readings = READINGS if source.kind == "arrays" else READINGS[:1]
        options = [tuple(shapes)] if shapes else [tuple(read(a.shape) for a in arrays.values()) for read in readings]
        # Integers are ids if the model takes them so, and else a sensor's values.
        for integer in ("int64", "float32"):
            for option in dict.fromkeys(options):
                pairs = zip(arrays.items(), option, strict=True)
                yield {name: Slot(shape, slot_dtype(array, integer)) for (name, array), shape in pairs}, arrays, where
            if not any(array.dtype.kind in "iu" for array in arrays.values()):
                break


def slot_dtype(array: Array, integer: str = "int64") -> str:
    """What a model is given for such an array. uint8 is pixels."""
    if array.dtype == bool:
        return "bool"
    return integer if array.dtype.kind in "iu" and array.dtype != np.uint8 else "float32"
