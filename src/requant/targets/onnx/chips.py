"""Qualcomm's chips that have an HTP.

The provider compiles for the oldest generation, without a word, when it does not know a chip's name, and it knows few
names. So a chip is always given to it by number.
"""

from __future__ import annotations

from dataclasses import dataclass

# The first generation that multiplies 16 bits by 16.
WIDE_PRODUCTS = 73


@dataclass(frozen=True)
class Chip:
    generation: int
    number: int | None = None  # The SDK's `Qnn_SocModel_t`. None stands for any chip of the generation.

    @property
    def has_wide_products(self) -> bool:
        return self.generation >= WIDE_PRODUCTS

    @property
    def provider_options(self) -> dict[str, str]:
        return {"soc_model": str(self.number)} if self.number else {"htp_arch": str(self.generation)}


_NUMBERS = {
    68: "sm8350=30 sm7350=32 sm8325=34 sm7325=35 sc8280x=37 sm7315=38 sa8295=39 sa8540=62 qcs6490=93 qcm6490=93",
    69: "sm8450=36 sm7450=41 sm8475=42 sxr2230p=53 sm7475=54",
    73: "sm8550=43 sxr1230p=45 ssg2115p=46 sm6450=50 sa8255=52 ssg2125p=58 sc8380xp=60 sm7435=61 sm7550=64 qcs8550=66 "
    "sm8635=68 sm7675=70 sm7635=73 sm6650=74 sm6475=76 qcs9100=77 qcm6690=78 sm8735=85 sm7750=86",
    75: "sm8650=57 sa8620p=67 qcs8300=82",
    79: "sm8750=69 sxr2330p=75",
    81: "sa8797=72 sm8850=87 sc8480xp=88 sar2230p=95 sw6100=96 sm8845=97",
}

# Chips whose generation is published, but not their number.
_UNNUMBERED = {69: "sm7425 sxr2250p", 73: "qcm8550 qcs6690 qcs9075 sar2130p", 75: "qcs8275 qcs8625"}

CHIPS = {
    **{
        name: Chip(generation, int(number))
        for generation, entries in _NUMBERS.items()
        for name, number in (entry.split("=") for entry in entries.split())
    },
    **{name: Chip(generation) for generation, names in _UNNUMBERED.items() for name in names.split()},
    **{f"v{generation}": Chip(generation) for generation in _NUMBERS},
}
