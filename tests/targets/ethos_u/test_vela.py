import errno
import io
import json
from dataclasses import replace
from importlib.resources import files
from pathlib import Path

import numpy as np
import pytest

from requant.errors import Error, TooLargeError, ToolError
from requant.ir import Builder, Stage, Type
from requant.ops import Linear
from requant.options import Options
from requant.targets.ethos_u import vela
from requant.targets.ethos_u.devices import DEVICES
from requant.targets.ethos_u.vela import run_vela, settings_of
from requant.targets.ethos_u.vela_settings import Settings
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I32
from requant.targets.tosa.serialize import serialize
from tests.support.integer_graphs import Net, awkward_boundary, small_cnn

U55, U85 = "ethos-u55-128", "ethos-u85-256"

BOARD = """\
; A board.
[System_Config.Board]
core_clock = 100e6  ; Hz
axi0_port = Sram
axi1_port = OffChipFlash
Sram_clock_scale = 1.0
OffChipFlash_clock_scale = 0.25

[Memory_Mode.Base]
const_mem_area = Axi1
arena_mem_area = Axi0
cache_mem_area = Axi0

[Memory_Mode.Small]
inherit = Memory_Mode.Base
arena_cache_size = 20000
"""


def settings(target=U55, **options):
    return Settings.of(DEVICES[target], Options(target=target, **options))


def wide_net():
    net = Net()
    x = net.tensor("x", (1, 48, 48, 4))
    for channels in (32, 32, 4):
        x = net.conv(x, channels)
    return serialize(net.finish({"y": x}))


@pytest.mark.parametrize("target", DEVICES)
def test_every_device(target):
    cost = run_vela(serialize(small_cnn()), settings(target)).cost
    assert cost.cycles == sum(layer.cycles for layer in cost.layers) > 0
    assert cost.flash_bytes > 0
    assert (cost.dram_bytes > 0) == (DEVICES[target].family != "u55")


def test_the_result_is_reproducible_from_its_own_record():
    data = serialize(small_cnn())
    first = run_vela(data, replace(settings(U85), disabled=("cascading",), tensor_allocator="LinearAlloc"))
    assert first.tools["arena_cache_size"] == 376 * 1024
    assert run_vela(data, settings_of(json.loads(json.dumps(first.tools)))).npz == first.npz
    assert dict(np.load(io.BytesIO(first.npz), allow_pickle=False))["cmd_data"].tobytes().startswith(b"COP1")


def test_cycles_are_counted_toward_the_graphs_nodes():
    net = Net()
    x = net.add(tosa.Reshape((1, 8, 8, 4)), net.tensor("x", (256,)))
    first = net.conv(x, 8, depthwise=True)  # Vela splits this into several passes.
    second = net.conv(first, 16, kernel=1)
    layers = run_vela(serialize(net.finish({"y": second})), settings()).cost.layers
    macs = {layer.node: layer.macs for layer in layers if layer.macs}
    assert macs == {first.inputs[0].name: 64 * 9 * 8, second.inputs[0].name: 64 * 8 * 16}
    assert {layer.node for layer in layers} <= {x.name, *macs}


@pytest.mark.parametrize("target", [U55, U85])
def test_every_output_has_its_own_place(target):
    graph = awkward_boundary()
    npz = np.load(io.BytesIO(run_vela(serialize(graph), settings(target)).npz))
    assert npz["input_name"].tolist() == ["x", "a"]
    assert npz["output_name"].tolist() == list(graph.outputs)
    assert npz["output_shape"].prod(1).tolist() == [node.type.size for node in graph.outputs.values()]
    assert len(set(npz["output_offset"].tolist())) == len(graph.outputs)


def test_max_sram_is_kept_or_refused_with_a_figure_that_can_be():
    data = wide_net()
    free = run_vela(data, settings()).cost.sram_bytes
    assert run_vela(data, settings(max_sram=free // 2)).cost.sram_bytes <= free // 2
    with pytest.raises(Error, match=r"needs [\d,]+ bytes of SRAM .* allows 1,000") as refusal:
        run_vela(data, settings(max_sram=1000))
    least = int(str(refusal.value).split()[3].replace(",", ""))
    assert run_vela(data, settings(max_sram=least)).cost.sram_bytes <= least


@pytest.mark.parametrize("limit", [100, 5000])
def test_a_dedicated_sram_too_small_for_the_first_schedule(limit):
    result = run_vela(wide_net(), settings(U85, max_sram=limit))
    assert result.cost.sram_bytes <= result.tools["arena_cache_size"] <= limit


def test_velas_own_overflow_is_retried_with_a_smaller_arena(monkeypatch):
    """It comes of fragmentation, in networks too large for a test."""
    real = vela._compile

    def overflowing(data, aim):
        if aim.arena_cache_size > 380_000:
            raise ToolError(
                "RuntimeError: Compilation failed: Failed to allocate tensors. Memory used 389000, limit 385024)"
            )
        return real(data, aim)

    monkeypatch.setattr(vela, "_compile", overflowing)
    assert run_vela(serialize(small_cnn()), settings(U85)).tools["arena_cache_size"] == 368 * 1024
    with pytest.raises(TooLargeError):
        run_vela(serialize(small_cnn()), settings(U85), persist=False)


def test_a_full_disk_is_named(monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(Path, "write_bytes", full)
    with pytest.raises(ToolError, match=r"No space left.*TMPDIR"):
        run_vela(serialize(small_cnn()), settings())


@pytest.mark.parametrize(
    ("target", "rows", "outputs", "buffers"),
    [(U85, 32, 8192, False), (U85, 33, 8192, True), (U85, 32, 64, True), (U55, 32, 8192, True)],
)
def test_large_layers_that_read_their_weights_once_get_no_buffers(target, rows, outputs, buffers):
    builder = Builder(Stage.FLOAT)
    weight, bias = (builder.constant(np.zeros(shape, np.float32)) for shape in ((outputs, 4096), outputs))
    graph = builder.finish({"y": builder.add(Linear(), builder.input("x", Type((rows, 4096))), weight, bias)})
    assert settings(target).suited_to(graph).disabled == (() if buffers else ("buffering",))


def test_a_failure_carries_the_log():
    net = Net()
    rows = net.add(tosa.Gather(), net.tensor("x", (1, 5, 2)), net.tensor("ids", (1, 2), I32))
    with pytest.raises(ToolError, match=r"(?si)Vela failed for ethos-u55-128.*gather") as failure:
        run_vela(serialize(net.finish({"y": rows})), settings())
    assert "Traceback" not in str(failure.value)


def test_a_users_configuration_as_an_editor_saves_it(tmp_path):
    clean, saved = tmp_path / "clean.ini", tmp_path / "My board.INI"
    clean.write_text(BOARD)
    saved.write_text(BOARD, encoding="utf-8-sig", newline="\r\n")
    both = [settings(vela_config=path, system_config="Board", memory_mode="Small") for path in (clean, saved)]
    assert both[0] == both[1]
    assert both[0].sram_limit == 20000
    cost = run_vela(serialize(small_cnn()), both[1]).cost
    assert cost.milliseconds == pytest.approx(cost.cycles / 100e3)


def test_arms_own_file_gives_the_same_program_however_it_is_named():
    data = serialize(small_cnn())
    paths = None, "Arm/vela.ini", str(files("ethosu") / "config_files/Arm/vela.ini")
    assert len({run_vela(data, settings(U85, vela_config=path)).npz for path in paths}) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_mode": "shared_sram"}, "nearest: Shared_Sram"),
        ({"system_config": "Ethos_U55_HighEnd_Embedded"}, "nearest: Ethos_U55_High_End_Embedded"),
        ({"memory_mode": "Dedicated_Sram"}, "working memory in OffChipFlash"),
        ({"vela_config": "absent.ini"}, "'absent.ini' cannot be read: No such file"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(Error, match=message):
        settings(**options)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("core_clock=1", "no section headers"),
        (BOARD.replace("System_Config.Board", "System_Config.Other"), "nearest: Other"),
        (BOARD.replace("= Memory_Mode.Base", "= Memory_Mode.Gone"), "which the file lacks"),
        (BOARD.replace("= Memory_Mode.Base", "= Memory_Mode.Small"), "which inherits from it"),
        (BOARD.replace("20000", "20k"), "whole number of bytes"),
        (BOARD.replace("arena_cache_size", "ARENA_CACHE_SIZE"), "which Vela ignores. Spell it arena_cache_size"),
        (BOARD.replace("arena_mem_area", "arena_memarea"), "Spell it arena_mem_area"),
        (BOARD.replace("= Sram", "= SRAM"), "axi0_port=SRAM. Spell it as one of Sram"),
    ],
)
def test_bad_configuration_files(tmp_path, text, message):
    (tmp_path / "board.ini").write_text(text)
    with pytest.raises(Error, match=message):
        settings(vela_config=tmp_path / "board.ini", system_config="Board", memory_mode="Small")


def test_a_dedicated_sram_of_no_stated_size_is_bounded():
    assert settings(U85, memory_mode="Dedicated_Sram").sram_limit == 384 * 1024
    assert settings(U85, memory_mode="Dedicated_Sram", max_sram=2**20).sram_limit == 2**20
