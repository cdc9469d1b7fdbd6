"""The ONNX targets by name."""

from __future__ import annotations

from collections.abc import Mapping

from requant.targets.base import Target
from requant.targets.cpu.target import CpuTarget
from requant.targets.htp.chips import CHIPS
from requant.targets.htp.target import HtpTarget

TARGETS: Mapping[str, Target] = {
    target.name: target for target in (CpuTarget(), *(HtpTarget(f"htp-{name}", chip) for name, chip in CHIPS.items()))
}
