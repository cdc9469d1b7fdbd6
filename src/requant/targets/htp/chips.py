"""Qualcomm's chips that have an HTP.

The provider compiles for the oldest generation, without a word, when it does not know a chip's name, and it knows few
names. So a chip is always given to it by number. Given only a generation, it assumes 4 MB of VTCM, and a chip that has
less refuses the binary. The sizes here are those that the compiler of QAIRT 2.51 logs for each number.
"""

from __future__ import annotations

import re
from dataclasses import dataclass

# The first generation that multiplies 16 bits by 16.
WIDE_PRODUCTS = 73


@dataclass(frozen=True)
class Chip:
    generation: int
    number: int | None  # The SDK's `Qnn_SocModel_t`. None stands for any chip of the generation.
    vtcm_mb: int  # What a program is compiled for, unless the user says otherwise.
    largest_vtcm_mb: int

    @property
    def has_wide_products(self) -> bool:
        return self.generation >= WIDE_PRODUCTS

    def provider_options(self, vtcm_mb: int | None = None) -> dict[str, str]:
        chip = {"soc_model": str(self.number)} if self.number else {"htp_arch": str(self.generation)}
        return chip | {"vtcm_mb": str(vtcm_mb or self.vtcm_mb)}


# By generation and MB of VTCM.
_NUMBERS = {
    (68, 2): "sm7350=32 sm7325=35 sm7315=38 qcs6490=93 qcm6490=93",
    (68, 4): "sm8350=30 sm8325=34 sc8280x=37",
    (68, 8): "sa8295=39 sa8540=62",
    (69, 2): "sm7450=41",
    (69, 4): "sm7475=54",
    (69, 8): "sm8450=36 sm8475=42 sxr2230p=53",
    (73, 2): "sxr1230p=45 ssg2115p=46 sar2130p=46 sm6450=50 ssg2125p=58 sm7435=61 sm7550=64 sm7635=73 sm6650=74 "
    "sm6475=76 qcm6690=78 qcs6690=78",
    (73, 4): "sm8635=68 sm7675=70 sm7750=86",
    (73, 8): "sm8550=43 sa8255=52 sc8380xp=60 qcs8550=66 qcm8550=66 qcs9100=77 qcs9075=77 sm8735=85",
    (75, 8): "sm8650=57 sa8620p=67 qcs8300=82 qcs8275=82 qcs8625=90",
    (79, 8): "sm8750=69 sxr2330p=75",
    (81, 4): "sar2230p=95 sw6100=96",
    (81, 8): "sm8850=87 sc8480xp=88 sm8845=97",
    (81, 16): "sa8797=72",
    (85, 8): "sm8950=113",
    (85, 12): "sm8975=103",
}

# The smallest and largest VTCM, among chips without a name here too. The provider takes no later generation by itself.
_GENERATIONS = {68: (2, 8), 69: (2, 8), 73: (2, 8), 75: (8, 8), 79: (8, 8), 81: (2, 16)}

# Chips whose generation is published, but not their number.
_UNNUMBERED = {"sm7425": 69, "sxr2250p": 69}

CHIPS = {
    **{
        name: Chip(generation, int(number), vtcm_mb, vtcm_mb)
        for (generation, vtcm_mb), entries in _NUMBERS.items()
        for name, number in re.findall(r"(\w+)=(\d+)", entries)
    },
    **{name: Chip(generation, None, *_GENERATIONS[generation]) for name, generation in _UNNUMBERED.items()},
    **{f"v{generation}": Chip(generation, None, *sizes) for generation, sizes in _GENERATIONS.items()},
}
