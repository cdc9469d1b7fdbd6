"""The marker that ends one sequence of samples and starts the next."""

from enum import Enum
from typing import Final


class Reset(Enum):
    RESET = "reset"

    def __repr__(self) -> str:
        return "requant.RESET"


RESET: Final = Reset.RESET
