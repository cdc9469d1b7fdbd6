"""Targets by name. Each family is imported only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from difflib import get_close_matches

from requant.errors import Error
from requant.targets.base import Target

HOST = "cpu"


def _families() -> Iterator[Mapping[str, Target]]:
    from requant.targets.tosa.target import TARGETS as TOSA_TARGETS

    yield TOSA_TARGETS

    from requant.targets.onnx.target import TARGETS as ONNX_TARGETS

    yield ONNX_TARGETS


def target_names() -> list[str]:
    return [name for family in _families() for name in family]


def find_target(name: str) -> Target:
    for family in _families():
        if name in family:
            return family[name]
    nearest = ", ".join(get_close_matches(str(name).lower(), target_names(), 3, 0.0))
    raise Error(f"There is no target {name!r}. The nearest are {nearest}; `requant targets` lists them all.")


def host_target() -> Target:
    """What runs the operators that an NPU lacks."""
    return find_target(HOST)
