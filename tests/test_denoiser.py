"""The example, from its sound files to its C."""

import ctypes
import runpy
from pathlib import Path

import numpy as np
import soundfile

from tests.cli.test_commands import command
from tests.support.firmware import OK, BareMetal, _driver

EXAMPLES = Path(__file__).parents[1] / "examples"


def test_python_the_command_line_and_the_firmware_give_the_same_cleaner_sound(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(EXAMPLES / "denoiser.py"))
    monkeypatch.chdir(out := tmp_path / names["OUT"])
    clean, noisy, denoised = (soundfile.read(f"{x}.wav", dtype="int16")[0] for x in ("clean", "noisy", "denoised"))
    assert np.std(1.0 * denoised - clean) < 0.6 * np.std(1.0 * noisy - clean)

    for flag in ("", "--raw"):
        command(f"run program noisy.wav -o again.wav {flag}")
        assert (out / "again.wav").read_bytes() == (out / "denoised.wav").read_bytes()

    firmware = BareMetal(out / "program", out, (EXAMPLES / "denoiser.c").read_text("utf-8")).library
    frames = noisy[: 12 * names["FRAME"]].reshape(12, -1).copy()
    assert firmware.denoiser_start() == OK
    for frame in frames:
        assert firmware.denoiser_frame(ctypes.byref(_driver), frame.ctypes, frame.ctypes) == OK
    assert np.array_equal(frames.ravel(), denoised[: frames.size])
