"""Nodes that cannot be converted are carried as values, so that all of them are refused at once."""

from __future__ import annotations

from collections.abc import Iterable

from requant.frontends.file_refusal import Cause


class RefusedError(Exception):
    """It also stands for each tensor that depends on its causes."""

    def __init__(self, causes: Iterable[Cause]) -> None:
        self.causes = dict.fromkeys(causes)


def causes_in(values: Iterable[object]) -> list[Cause]:
    refused = {id(value): value for value in values if isinstance(value, RefusedError)}
    return [cause for value in refused.values() for cause in value.causes]
