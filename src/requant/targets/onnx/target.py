"""The ONNX targets by name."""

from __future__ import annotations

from collections.abc import Mapping

from requant.targets.base import Target
from requant.targets.onnx.chips import CHIPS
from requant.targets.onnx.cpu import CpuTarget
from requant.targets.onnx.htp import HtpTarget

TARGETS: Mapping[str, Target] = {
    target.name: target for target in (CpuTarget(), *(HtpTarget(f"htp-{name}", chip) for name, chip in CHIPS.items()))
}
