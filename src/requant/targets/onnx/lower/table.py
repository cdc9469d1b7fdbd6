"""The table of spellings. An operator that has no row, or whose row objects, is refused."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

from requant.ir import Node, Op
from requant.precision import Precision
from requant.targets.htp.chips import Chip
from requant.targets.onnx.writer import Tensor, Writer

Write = Callable[[Writer, Node, Any], Tensor]  # The last argument is the node's operator.
Objection = Callable[[Node, Precision, Chip | None], str | None]
_Write = TypeVar("_Write", bound=Write)

HTP_RANK = 5


@dataclass(frozen=True)
class Spelling:
    write: Write
    why_unsupported: Objection | None
    htp_rank: int  # The highest that the HTP takes, or gets right.


SPELLINGS: dict[type[Op], Spelling] = {}


def spells(
    *ops: type[Op], why_unsupported: Objection | None = None, htp_rank: int = HTP_RANK
) -> Callable[[_Write], _Write]:
    def register(write: _Write) -> _Write:
        SPELLINGS.update(dict.fromkeys(ops, Spelling(write, why_unsupported, htp_rank)))
        return write

    return register
