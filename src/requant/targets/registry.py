"""Targets by name. Each family is imported only when it is asked for."""

from __future__ import annotations

from collections.abc import Iterator
from difflib import get_close_matches
from importlib import import_module

from requant.errors import Error
from requant.targets.base import Target

HOST = "cpu"
_FAMILIES = "tosa", "ethos_u", "cpu", "htp"  # Each is a package here, whose module `target` lists its TARGETS.


def _targets() -> Iterator[Target]:
    for family in _FAMILIES:
        yield from import_module(f"requant.targets.{family}.target").TARGETS


def target_names() -> list[str]:
    return [target.name for target in _targets()]


def find_target(name: str) -> Target:
    if found := next((target for target in _targets() if target.name == name), None):
        return found
    nearest = ", ".join(get_close_matches(str(name).lower(), target_names(), 3, 0.0))
    raise Error(f"There is no target {name!r}. The nearest are {nearest}; `requant targets` lists them all.")


def host_target() -> Target:
    """What runs the operators that an NPU lacks."""
    return find_target(HOST)
