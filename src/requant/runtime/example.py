"""The input that a board is tested with. It is random, so that a saved folder holds none of the user's samples."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np
import safetensors.numpy

from requant.errors import Error
from requant.ir.evaluate import Feed
from requant.manifest import Manifest, Port, Tensor
from requant.numerics.encoding import Array
from requant.runtime.convert import file_inputs, from_file, to_file
from requant.runtime.runner import Runner
from requant.runtime.saturation import encoded_range

Inputs = Mapping[str, Array]  # As the file takes them, by name, with a leading axis of one sample.

_MASK = -1e9
_KEPT = 0.75  # Of a mask.
_GAINS = (1 / 4, 1 / 16, 1 / 256, 0)
_MOST_SATURATED = 0.1  # Of an output.
_ENOUGH_LEVELS = 16


def drawn(manifest: Manifest, like: Inputs) -> dict[str, Array]:
    """Of `like`, only the shapes count, and the powers of two that its integers reach."""
    random = np.random.default_rng(0)
    return {
        entry.name: to_file(entry, _draw(entry, from_file(entry, like[entry.name]), random))
        for entry in manifest.tensors
        if entry.name is not None
    }


def drawn_like(manifest: Manifest, feeds: Mapping[str, Feed]) -> bytes:
    """The file of examples, from a sample of each entry."""
    views = manifest.views.items()
    return examples_file(manifest, {entry: drawn(view, file_inputs(view, [feeds[entry]])) for entry, view in views})


def tried(runner: Runner, inputs: Inputs) -> Inputs:
    """`inputs`, or a weaker form of them where they saturate the outputs or hold an id that the program refuses."""
    best, most = inputs, -math.inf
    for candidate in _candidates(runner.manifest, inputs):
        try:
            values = runner.from_reset()(candidate)
        except Error:
            continue
        outputs = [(port, values[port.name]) for port in runner.manifest.results]
        input_bits = sum(map(_bits_used, candidate.values()))
        if (candidate is inputs or 2**input_bits > _ENOUGH_LEVELS) and all(_is_varied(*output) for output in outputs):
            return candidate
        # The bits that the outputs show count for more than those of the inputs, of which a weaker form has fewer.
        if (score := input_bits + 2 * sum(_bits_shown(*output) for output in outputs)) > most:
            best, most = candidate, score
    return best


def to_bytes(inputs: Inputs) -> bytes:
    return safetensors.numpy.save({name: array[0, ...] for name, array in inputs.items()})


def from_bytes(data: bytes) -> Inputs:
    return {name: array[None] for name, array in safetensors.numpy.load(data).items()}


def examples_file(manifest: Manifest, examples: Mapping[str, Inputs]) -> bytes:
    """`examples` has the inputs of each view. With entries, their names are tagged in the file."""
    return to_bytes(
        {manifest.tagged(name, entry): x for entry, inputs in examples.items() for name, x in inputs.items()}
    )


def examples_in(manifest: Manifest, data: bytes) -> dict[str, Inputs]:
    arrays = from_bytes(data)
    return {
        entry: {x.name: arrays[manifest.tagged(x.name, entry)] for x in view.tensors if x.name is not None}
        for entry, view in manifest.views.items()
    }


def _draw(entry: Tensor, like: Array, random: np.random.Generator) -> Array:
    shape: tuple[int, ...] = like.shape
    seen = entry.calibrated
    if not entry.is_real:
        low, high = int(like.min(initial=1)), int(like.max(initial=0))
        if entry.model_dtype == "bool" or (low >= 0 and high == 1):
            return _mask(shape, random)
        # Towards zero, so that an id stays inside its table. A size or a divisor stays above 0.
        low, high = (int(math.copysign(1 << abs(end).bit_length() >> 1, end)) for end in (low, high))
        return random.integers(low, high, shape, endpoint=True)
    if seen is None:
        least, most = encoded_range(entry) or (-3.0, 3.0)
        return random.normal((least + most) / 2, (most - least) / 6, shape)
    if (seen.low, seen.high) == (None, 0):
        return np.where(_mask(shape, random), 0, _MASK)
    if (seen.low, seen.high) == (0, 1) and math.isclose(seen.std**2, seen.mean * (1 - seen.mean), rel_tol=0.05):
        return _mask(shape, random).astype(np.float32)  # Only zeros and ones have so wide a spread.
    values: Array = random.normal(seen.mean, seen.std, shape)
    return values.clip(-math.inf if seen.low is None else seen.low, seen.high)


def _mask(shape: tuple[int, ...], random: np.random.Generator) -> Array:
    """A mask that keeps the first of each row. Rows of tokens are padded at their end."""
    bits = random.random(shape) < _KEPT
    bits[..., -1:], bits[..., :1] = False, True
    return np.sort(bits)[..., ::-1] if len(shape) <= 3 else bits


def _candidates(manifest: Manifest, inputs: Inputs) -> Iterator[Inputs]:
    yield inputs
    for gain in _GAINS:
        for centred in (True, False):
            yield {x.name: _weaker(x, inputs[x.name], gain, centred) for x in manifest.tensors if x.name is not None}


def _weaker(entry: Tensor, array: Array, gain: float, centred: bool) -> Array:
    """Nearer to its mean, or to zero; integers in a smaller range from 1, or from 0. A mask stays as it is."""
    if array.dtype == np.bool_ or not array.any() or len(np.unique(array)) == 2 < array.size:
        return array
    if not entry.is_real:
        return np.asarray(array % max(int(gain * array.max()), 2) + centred, array.dtype)
    centre = array.mean(dtype=np.float64) if centred or entry.mean else entry.zero_point or 0
    values = centre + gain * (array.astype(np.float64) - centre)
    return np.asarray(values if entry.scale is None else np.rint(values), array.dtype)


def _unsaturated(port: Port, output: Array) -> Array:
    """A real zero is no saturation, though after a ReLU it is the lowest code."""
    if output.dtype.kind not in "iu":
        return output.ravel()
    limits = np.iinfo(output.dtype)
    inner: Array = output[((output > limits.min) & (output < limits.max)) | (output == port.zero_point)]
    return inner


def _is_varied(port: Port, output: Array) -> bool:
    inner = _unsaturated(port, output)
    is_real = port.scale is not None or output.dtype.kind == "f"
    enough = min(math.ceil(output.size / 2), _ENOUGH_LEVELS if is_real else 2)
    return inner.size >= (1 - _MOST_SATURATED) * output.size and len(np.unique(inner)) >= enough


def _bits_shown(port: Port, output: Array) -> float:
    inner = _unsaturated(port, output)
    return _bits_used(inner) * inner.size / max(output.size, 1)


def _bits_used(array: Array) -> float:
    return math.log2(1 + len(np.unique(array)))
