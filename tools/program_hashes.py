"""Print the hash of every program file of small models, on each target and at each effort.

A change that should alter no program leaves this output as it is: `python -m tools.program_hashes > before`, and
afterwards `python -m tools.program_hashes --against before`. PATTERNS are globs of the cases' names.
"""

import fnmatch
import hashlib
import json
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any, TextIO

import click
import torch

import requant
from tests.support import decoders
from tests.support.programs import encoder, residual_net, sentences
from tests.support.small_models import cnn, detector_with_memory, draws

U55, U85, HTP = "ethos-u55-128", "ethos-u85-256", "htp-sm8650"
_PROSE = ("report.json", "report.html")


def cases() -> Iterator[tuple[str, Callable[[], Any]]]:
    def case(make: Callable[[], Any], samples: list[Any], target: str, **options: Any) -> Callable[[], Any]:
        return lambda: requant.compile(make(), samples, target, **options)

    pictures, maps, frames = draws(16, 1, 3, 8, 8), draws(16, 1, 4, 6, 6), draws(16, 1, 6)
    for target, effort in product(("tosa", U55, U85, HTP, "cpu"), ("fast", "normal", "thorough")):
        yield f"cnn/{target}/{effort}", case(cnn, pictures, target, effort=effort)
    for target in (U85, HTP, "cpu"):
        yield f"encoder/{target}/budget", case(encoder, sentences(), target, min_sqnr=33)
        yield f"state/{target}/a8w8", case(detector_with_memory, frames, target, precision="a8w8")
        yield f"decoder/{target}/default", partial(decoders.compiled, target)
    yield f"decoder/{HTP}/a16w4", partial(decoders.compiled, HTP, precision="a16w4", shards=2)
    yield f"encoder/{U55}/host", case(encoder, sentences(), U55, precision="a16w8", fallback="host", effort="fast")
    yield "residual/tosa/shards", case(residual_net, maps, "tosa", precision="a8w4", shards=2, tap=["1"])
    yield f"residual/{HTP}/edges", case(residual_net, maps, HTP, effort="fast", channels_last=True, quantized_io=True)
    pixels = {"input": requant.Input(torch.uint8, mean=(120.0, 125.0, 130.0), std=(30.0, 31.0, 32.0))}
    yield f"cnn/{U55}/sensor", case(cnn, pictures, U55, precision="a8w8", channels_last=True, inputs=pixels)


def hashes(patterns: tuple[str, ...]) -> Iterator[str]:
    for name, make in cases():
        if any(fnmatch.fnmatch(name, pattern) for pattern in patterns or ("*",)):
            with tempfile.TemporaryDirectory() as scratch:
                make().save(folder := Path(scratch) / "program")
                for file in sorted(folder.iterdir()):
                    data = file.read_bytes()
                    if file.name == "manifest.json":  # It holds the checksums of the reports.
                        data = json.dumps(json.loads(data) | {"files": None}).encode()
                    if file.name not in _PROSE:
                        yield f"{hashlib.sha256(data).hexdigest()[:16]}  {name}/{file.name}"


@click.command(help=__doc__)
@click.argument("patterns", nargs=-1)
@click.option("--against", type=click.File(), help="An earlier output. Print only what differs, and then exit with 1.")
def main(patterns: tuple[str, ...], against: TextIO | None) -> None:
    warnings.simplefilter("ignore")
    known, changed = set(against.read().splitlines()) if against else set(), False
    for line in hashes(patterns):
        if line not in known:
            click.echo(line)
            changed = True
    sys.exit(int(changed and against is not None))


if __name__ == "__main__":
    main()
