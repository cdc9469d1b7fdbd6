"""Decode a command stream: the driver's header, register writes and operations."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from requant.errors import Error


class StreamError(Error):
    """The stream is not one that a chip is known to run correctly."""

    offset: int | None = None  # In bytes from the first command, of the operation at fault.


class Opcode(IntEnum):
    STOP = 0
    CONV = 2
    DEPTHWISE = 3
    POOL = 5
    ELEMENTWISE = 6
    RESIZE = 7
    DMA_START = 16
    DMA_WAIT = 17
    KERNEL_WAIT = 18


_PAYLOAD = 1 << 14  # A 32-bit word follows the command.
_CONFIGURATION, _COMMANDS, _NO_OPERATION = 1, 2, 5  # The driver's actions.
_FAMILIES = ("u55", "u65", "u85")
# The registers that hold an address to read from. The group begins the name of the register that holds its region.
_READ_ADDRESS = re.compile(r"(IFM2?)_BASE\d|(WEIGHT|SCALE)\d_BASE|(DMA_SRC|DMA_IDX)")
_REGION_BITS = 0x107  # The number, and the bit for internal memory.


def _numbered(first: int, prefix: str, names: str) -> dict[int, str]:
    """Consecutive registers. A dash is an unused number."""
    return {first + index: prefix + name for index, name in enumerate(names.split()) if name != "-"}


_TILES = "BASE0 BASE1 BASE2 BASE3 STRIDE_X STRIDE_Y STRIDE_C"
_SHARED = {
    **_numbered(256, "IFM_", "PAD_TOP PAD_LEFT PAD_RIGHT PAD_BOTTOM DEPTH PRECISION - UPSCALE - ZERO_POINT"),
    **_numbered(266, "IFM_", "WIDTH0 HEIGHT0 HEIGHT1 - - REGION"),
    **_numbered(273, "OFM_", "WIDTH HEIGHT DEPTH PRECISION BLK_WIDTH BLK_HEIGHT BLK_DEPTH ZERO_POINT"),
    **_numbered(282, "OFM_", "WIDTH0 HEIGHT0 HEIGHT1 - - REGION"),
    **_numbered(288, "", "KERNEL_WIDTH KERNEL_HEIGHT KERNEL_STRIDE - ACC_FORMAT"),
    **_numbered(293, "", "ACTIVATION ACTIVATION_MIN ACTIVATION_MAX WEIGHT_REGION SCALE_REGION"),
    **_numbered(303, "", "BLOCKDEP DMA_SRC_REGION DMA_DST_REGION DMA_SIZE0 DMA_SIZE1"),
    **_numbered(384, "IFM2_", "BROADCAST - - - - PRECISION - - - ZERO_POINT WIDTH0 HEIGHT0 HEIGHT1 - - REGION"),
    **_numbered(_PAYLOAD, "IFM_", _TILES),
    **_numbered(_PAYLOAD + 16, "OFM_", _TILES),
    **_numbered(_PAYLOAD + 32, "", "WEIGHT0_BASE WEIGHT0_LENGTH SCALE0_BASE SCALE0_LENGTH OFM_SCALE"),
    **_numbered(_PAYLOAD + 48, "DMA_", "SRC DST LEN"),
    **_numbered(_PAYLOAD + 128, "IFM2_", _TILES),
    **_numbered(_PAYLOAD + 144, "", "WEIGHT1_BASE WEIGHT1_LENGTH"),
}
_U55 = {
    **_SHARED,
    269: "IFM_IB_END",
    291: "PARALLEL_MODE",
    301: "AB_START",
    385: "SCALAR",
    397: "IFM2_IB_START",
    **_numbered(_PAYLOAD + 37, "", "OPA_SCALE OPB_SCALE"),
    **_numbered(_PAYLOAD + 51, "DMA_", "SKIP0 SKIP1"),
    **_numbered(_PAYLOAD + 146, "", "SCALE1_BASE SCALE1_LENGTH"),
}
_U85 = {
    **_SHARED,
    264: "IFM_BROADCAST",
    302: "WEIGHT_FORMAT",
    308: "DMA_IDX_REGION",
    **_numbered(298, "RESIZE_", "X_NUMERATOR Y_NUMERATOR X_OFFSET Y_OFFSET"),
    **_numbered(_PAYLOAD + 37, "", "IFM_SCALE IFM2_SCALE SCALAR"),
    **_numbered(_PAYLOAD + 51, "DMA_", "SRC_STRIDE0 SRC_STRIDE1 DST_STRIDE0 DST_STRIDE1 IDX IDX_MAX IDX_SKIP1"),
    **_numbered(_PAYLOAD + 146, "", "WEIGHT2_BASE WEIGHT2_LENGTH WEIGHT3_BASE WEIGHT3_LENGTH"),
    **_numbered(_PAYLOAD + 150, "RESIZE_", "X_STEP Y_STEP"),
}


@dataclass(frozen=True)
class Hardware:
    family: str
    macs: int

    @property
    def u85(self) -> bool:
        return self.family == "u85"

    @property
    def weight_streams(self) -> int:
        """Ethos-U85's weight decoders, or Ethos-U65's cores."""
        return min(max(self.macs // 256, 1), 4)

    @property
    def internal_bytes(self) -> int:
        """The memory that a DMA can write tables to. They lie in its last 2 KiB."""
        return 1024 * (2 if self.u85 else {32: 16, 64: 16, 128: 24}.get(self.macs, 48))

    @property
    def transfers_in_flight(self) -> int:
        return 1 << _FAMILIES.index(self.family)


class Registers(dict[str, int]):
    """By name. One with a payload holds it in the low 32 bits, under the command's own 16."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware = hardware

    def __missing__(self, name: str) -> int:
        raise StreamError(f"it reads the register {name}, which no command has set")

    def bits(self, name: str, first: int, count: int = 1) -> int:
        return self[name] >> first & (1 << count) - 1

    def signed(self, name: str, count: int) -> int:
        return self.bits(name, 0, count) - (self.bits(name, count - 1) << count)

    def size(self, name: str) -> int:
        """Sizes are stored less one."""
        return self[name] + 1

    def address(self, name: str) -> int:
        """An address or a stride."""
        return self.signed(name, 32 if self.hardware.family == "u55" else 40)


class Commands:
    def __init__(self, data: bytes) -> None:
        if data[:4] != b"COP1" or len(data) % 4:
            raise StreamError("This is no Ethos-U command stream: it must be 32-bit words that start with COP1.")
        words, at, configuration = np.frombuffer(data, "<u4").tolist(), 1, None
        while at + 2 < len(words) and (action := words[at] & 0xFF) in (_CONFIGURATION, _NO_OPERATION):
            if action == _CONFIGURATION:
                configuration, at = words[at + 1], at + 2
            at += 1
        if configuration is None or configuration >> 28 >= len(_FAMILIES) or words[at] & 0xFF != _COMMANDS:
            raise StreamError("The command stream's header names no known Ethos-U, or has an unknown action.")
        self.hardware = Hardware(_FAMILIES[configuration >> 28], 1 << (configuration & 15))
        length = words[at] >> 16 | (words[at] & 0xFF00) << 8
        self.words: list[int] = words[at + 1 : at + 1 + length]
        self._header: list[int] = words[:at]

    def operations(self, registers: Registers) -> Iterator[tuple[int, Opcode, int]]:
        """Each operation's byte offset, code and parameter, with `registers` as the commands before it left them."""
        names, words = _U85 if self.hardware.u85 else _U55, enumerate(self.words)
        known = {code.value: code for code in Opcode if self.hardware.u85 or code is not Opcode.RESIZE}
        for index, word in words:
            code, parameter = word & 0xFFFF, word >> 16
            if code in names:
                registers[names[code]] = parameter << 32 | next(words, (0, 0))[1] if code & _PAYLOAD else parameter
            elif code not in known:
                raise StreamError(f"The command stream has the unknown command {code:#06x} at byte {4 * index:,}.")
            elif code == Opcode.STOP:
                return
            else:
                yield 4 * index, known[code], parameter
        raise StreamError("The command stream ends without a STOP.")

    def relocated(self, region: int, moved: Callable[[int], int]) -> bytes:
        """The stream with each address that it reads in `region` replaced by what `moved` gives.

        Vela sets a register only when its value changes, so one command may serve several regions. Here each such
        address is set just before the operation for which it differs.
        """
        names, registers = _U85 if self.hardware.u85 else _U55, Registers(self.hardware)
        found = {code: _READ_ADDRESS.fullmatch(name) for code, name in names.items()}
        regions = {code: f"{match[match.lastindex or 0]}_REGION" for code, match in found.items() if match}
        held: dict[int, int] = {}
        words: list[int] = []
        done = 0
        for offset, _, _ in self.operations(registers):
            while done < offset // 4:
                size = 2 if self.words[done] & _PAYLOAD else 1
                words += [] if self.words[done] & 0xFFFF in regions else self.words[done : done + size]
                done += size
            for code, selector in regions.items():
                if (address := registers.get(names[code])) is not None:
                    address = moved(address) if registers.get(selector, -1) & _REGION_BITS == region else address
                    words += [] if held.get(code) == address else [code | address >> 32 << 16, address & 0xFFFFFFFF]
                    held[code] = address
        words += self.words[done:]
        action = _COMMANDS | len(words) >> 16 << 8 | (len(words) & 0xFFFF) << 16
        return np.array([*self._header, action, *words], "<u4").tobytes()
