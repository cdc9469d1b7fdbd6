from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Complex:
    real: Any
    imag: Any
