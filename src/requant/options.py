"""The one frozen object behind `compile`, the command line and recipe.json."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict, Field, PositiveInt, ValidationError

from requant.errors import Error
from requant.sensor import Input, Output

Effort = Literal["fast", "normal", "thorough"]

# A target refuses those of these that are not in its `own_options`.
TARGET_SPECIFIC = (
    *("quantized_io", "shards", "vtcm_mb"),
    *("system_config", "memory_mode", "vela_config", "clock_mhz"),
    *("max_sram", "max_flash", "max_cycles", "max_milliseconds"),
)


class Options(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    target: str
    precision: str = "auto"
    overrides: dict[str, str] = {}
    min_sqnr: float | None = Field(default=None, allow_inf_nan=False)
    max_drop: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    effort: Effort = "normal"
    state: dict[str, int] = {}
    channels_last: bool | tuple[str, ...] = False
    quantized_io: bool | tuple[str, ...] = False
    system_config: str | None = None
    memory_mode: str | None = None
    vela_config: Path | None = None
    clock_mhz: float | None = Field(default=None, ge=0.01, le=10_000, allow_inf_nan=False)  # Hertz are refused.
    max_sram: PositiveInt | None = None
    max_flash: PositiveInt | None = None
    max_cycles: PositiveInt | None = None
    max_milliseconds: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    vtcm_mb: PositiveInt | None = None
    shards: PositiveInt = 1
    inputs: dict[str, Input] = {}
    outputs: dict[int, Output] = {}
    fallback: Literal["host"] | None = None
    tap: tuple[str, ...] = ()
    cut_at: tuple[str, ...] = ()

    @classmethod
    def checked(cls, **values: Any) -> Options:
        try:
            return cls(**values)
        except ValidationError as error:
            problems = {problem["loc"][0]: problem["msg"] for problem in error.errors()}
            raise Error(
                " ".join(f"{name}={values.get(str(name))!r}: {why}." for name, why in problems.items())
            ) from None

    @property
    def searches(self) -> bool:
        return self.precision == "auto" and self.effort != "fast"

    def saved(self) -> dict[str, Any]:
        """As a recipe holds them. Of a path it keeps the last name, so that no file depends on the machine."""
        names = {name: value.name for name, value in self if isinstance(value, Path)}
        given = {"target", "precision", "effort"} | self.model_dump(exclude_defaults=True).keys()
        return self.model_dump(mode="json", include=given) | names


def chosen(option: bool | tuple[str, ...], name: str) -> bool:
    """Whether an option that is `True` or a list of names applies to the tensor `name`."""
    return option if isinstance(option, bool) else name in option
