"""Decompress a weight stream. Vela's own decoder ends the process on a damaged one, and is several times slower."""

from __future__ import annotations

import numpy as np

from requant.numerics.encoding import Array
from requant.targets.ethos_u.stream.commands import StreamError
from requant.targets.tosa.jit import compiled

_END, _NO_ZERO_RUNS, _UNCOMPRESSED = 7, 6, 7
_LONGEST_SLICE = 1 << 15
_OVERRUN = 128  # Bytes: more than a slice's header or one chunk takes, so that the end is checked once for each.
_FAST_HEADER = 32  # Bytes.


def decode_standard(data: Array, count: int) -> Array:
    """`count` weights, as int16. A stream that holds another number does not belong to its operation."""
    weights = np.zeros(count, np.int16)
    padded = np.concatenate([data.view(np.uint8), np.zeros(_OVERRUN + -len(data) % 4, np.uint8)])
    if (found := _decode(padded.view("<u4"), 8 * len(data), weights)) != count:
        held = "is damaged" if found < 0 else f"holds {found:,}"
        raise StreamError(f"it needs {count:,} weights, and their stream {held}")
    return weights


def decode_fast(data: Array, count: int) -> Array:
    """Ethos-U85's other format: a header with a palette, then 8 bits for each weight, or an index of 4 or 2."""
    header, body = int.from_bytes(data[:_FAST_HEADER].tobytes(), "little"), data[_FAST_HEADER:].view(np.uint8)
    width = 8 if header & 1 else 2 if header & 2 else 4
    if len(body) != -(-count * width // 256) * 32:
        raise StreamError(f"it needs {count:,} weights of {width} bits, and their stream has {len(body):,} bytes")
    if width == 8:
        return np.subtract(body[:count].view(np.int8), data[13], dtype=np.int16)
    folded = np.array([header >> 112 + 9 * index & 511 for index in range(16)], np.int16)
    indices = body[:, None] >> np.arange(0, 8, width, dtype=np.uint8) & (1 << width) - 1
    return np.asarray(np.where(folded & 1, -(folded >> 1), folded >> 1)[indices.ravel()[:count]])


@compiled
def _take(words: Array, at: int, count: int) -> tuple[int, int]:
    """`count` bits, least significant first, and the position after them."""
    pair = np.int64(words[at >> 5]) | np.int64(words[(at >> 5) + 1]) << 32
    return int(pair >> (at & 31) & (1 << count) - 1), at + count


@compiled
def _decode(words: Array, end: int, weights: Array) -> int:
    """How many weights the stream holds, or -1. Those that fit are put into `weights`, which is all zeros.

    A stream is a run of slices. Each has indices into a palette, and may have a run of zeros after each of them.
    Both are Golomb-Rice coded in chunks, with a chunk's remainders after the next chunk's quotients.
    """
    palette, palette_size, palette_bits, direct_offset = np.zeros(32, np.int64), 0, 0, 0
    indices, runs = np.empty(_LONGEST_SLICE + 16, np.int64), np.empty(_LONGEST_SLICE + 16, np.int64)
    at = total = 0
    while at + 3 <= end:
        run_shift, at = _take(words, at, 3)
        if run_shift == _END:
            at += -at % 8
            continue
        header, at = _take(words, at, 20)
        length, shift, truncated, new_palette = (header & 32767) + 1, header >> 15 & 7, header >> 18 & 1, header >> 19
        if new_palette:
            header, at = _take(words, at, 13)
            direct_offset, palette_size, palette_bits = header & 31, header >> 5 & 31, (header >> 10) + 2
            palette_size += palette_size > 0
            for index in range(palette_size):
                palette[index], at = _take(words, at, palette_bits)
        uncompressed = shift == _UNCOMPRESSED
        if uncompressed:
            shift = 0 if palette_size else palette_bits
            while 1 << shift < palette_size:
                shift += 1
        run_count = 0 if run_shift == _NO_ZERO_RUNS else length + new_palette
        chunk, run_chunk = 8 if uncompressed and shift > 5 else 12, 12 if run_shift < 3 else 8

        # Of indices and of runs: how many have their quotient, how many their remainder, and the quotient so far.
        begun = done = quotient = runs_begun = runs_done = run_quotient = 0
        while done < length or runs_done < run_count:
            if at > end:
                return -1
            due, runs_due = begun, min(runs_begun, run_count)
            more = begun < length and (run_count == 0 or begun - runs_begun < 8)
            ones = 0
            if more and not uncompressed:
                ones, at = _take(words, at, 12)
            if runs_begun < run_count and runs_begun <= begun:
                unary, at = _take(words, at, run_chunk)
                for place in range(run_chunk):
                    bit, runs[runs_begun] = unary >> place & 1, run_quotient
                    runs_begun, run_quotient = runs_begun + 1 - bit, (run_quotient + 1) * bit
            if more:
                twos, _ = _take(words, at, 12)
                for place in range(chunk):
                    one = ones >> place & 1
                    two, twos, at = one & twos, twos >> one, at + one
                    indices[begun] = quotient = quotient + one + two
                    unfinished = two & ~truncated
                    begun, quotient = begun + 1 - unfinished, quotient * unfinished
                begun = min(begun, length)
            for index in range(done, due):
                remainder, at = _take(words, at, shift)
                indices[index] = (indices[index] << shift) + remainder
            for index in range(runs_done, runs_due):
                remainder, at = _take(words, at, run_shift)
                runs[index] = (runs[index] << run_shift) + remainder
            done, runs_done = due, runs_due

        total += runs[0] if run_count > length else 0
        for place in range(length):
            index = indices[place]
            folded = palette[index] if index < palette_size else index - palette_size + direct_offset
            if total < len(weights):
                weights[total] = (folded >> 1) * (1 - 2 * (folded & 1))
            total += 1 + (runs[place + new_palette] if run_count else 0)
    return total if at <= end else -1
