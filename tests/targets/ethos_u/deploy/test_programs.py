"""Programs of several graphs in each format, against the simulator's integers."""

import ctypes
import re
import subprocess

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import requant
from requant import RESET, Call
from requant.runtime.convert import to_file
from tests.support.firmware import BAD_INPUT, CALLBACK_FAILED, OK, STRICT, BareMetal, Micro, tool
from tests.support.onnx_files import model_of

pytestmark = pytest.mark.filterwarnings("ignore::requant.AccuracyWarning")


class Classifier(nn.Module):
    """The ids are read by the host and by the NPU, and the embedding is needed again after the first shard."""

    def __init__(self):
        super().__init__()
        self.embed, self.mix, self.head = nn.Embedding(50, 16), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, ids):
        words = self.embed(ids)
        scores = (self.head(self.mix(words).relu()) + words).mean(1) * (ids[:, :1] > 3)
        return scores, *scores.topk(3)


class Tracker(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(3, 8, 3)
        self.register_buffer("template", torch.ones(1, 8, 2, 2))

    def remember(self, patch):
        self.template.copy_(self.embed(patch))

    def find(self, frame):
        return self.embed(frame) * self.template


class Selections(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("table", torch.randn(2, 12, 3))

    def forward(self, x, ids):
        best, places = x.topk(3, dim=1)
        return (
            best.transpose(1, 2).flip(2),
            places,
            x.sort(dim=-1).indices[:, 1::2],
            x.gather(1, ids[:, :, None].expand(2, 4, 3) // 3),
            self.table[:, ids[0]],
            torch.where((ids > 5) & (ids != 7), ids * 2 - 1, ids.clamp(2, 4)).T,
            nn.functional.pad(torch.cat([x.relu() * x, x / 3 - ids[..., :1, None]], 1), (1, 0), value=2.0),
            x.argmax(2),
            x.amax(1),
            (ids // 4 + 2**25).argmax(1) + ids[:, 1:].sum(1),
        )


def compiled(model, samples, target="ethos-u55-128", **options):
    return requant.compile(model.eval(), samples, target, effort="fast", fallback="host", **options)


def ids(seed, samples=8):
    return list(torch.randint(50, (samples, 1, 6), generator=torch.Generator().manual_seed(seed)))


def check(program, run, calls, *, keeps_state=False):
    """`calls` pairs an entry with its tensors. Unless `run` keeps the buffers, they are passed last."""
    runner = program.runner.from_reset()
    views, state = runner.views, {}
    for entry, tensors in calls:
        view = views[entry or "main"]
        manifest = view.manifest
        feed = {x.name: to_file(x, y.numpy()[None]) for x, y in zip(manifest.tensors, tensors, strict=True)}
        buffers = [] if keeps_state else manifest.buffers
        passed = [state.get(x.input, x.start()) for x in buffers if x.name]
        expected, found = view(feed), run(entry, [*(x[0] for x in feed.values()), *passed])
        names = [*(x.name for x in manifest.results), *(x.output for x in buffers if x.output)]
        for name, array in zip(names, found, strict=True):
            np.testing.assert_array_equal(array, expected[name][0], name)
        state |= {x.input: found[names.index(x.output)] for x in buffers if x.output}


def check_cortex_m(folder, build):
    for flags in ["-std=c99"], ["-xc++", "-DMODEL_NO_SELF_TEST"]:
        command = [tool("arm-none-eabi-gcc"), "-mcpu=cortex-m55", "-mfloat-abi=hard", *STRICT, *flags]
        subprocess.run([*command, "-c", folder / "model.c", "-o", build / "model.o"], check=True)


def on_executorch(folder):
    """Its runtime has no Ethos-U backend here, so only a program that is all on the host runs."""
    runtime = pytest.importorskip("executorch.runtime").Runtime.get()
    program = runtime.load_program(folder / "model.pte")
    return lambda _, inputs: [y.numpy() for y in program.load_method("forward").execute([*map(torch.tensor, inputs)])]


def methods(folder):
    reader = pytest.importorskip("executorch.exir._serialize._program")
    plans = reader.deserialize_pte_binary((folder / "model.pte").read_bytes()).program.execution_plan
    return {plan.name: plan for plan in plans}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(("shards", "precision"), [(1, "a16w8"), (2, "a8w8")])
def test_a_text_classifier_is_one_file_in_each_format(shards, precision, tmp_path):
    folder = tmp_path / "out"
    compiled(Classifier(), ids(0), shards=shards, precision=precision).save(folder)
    program = requant.load(folder)
    program.save(folder, formats=["c", "tflite"])
    devices = [graph.device for graph in program.runner.manifest.graphs]
    assert devices == ["host", *["npu"] * shards, "host"]
    assert sorted(x.name for x in folder.iterdir() if x.suffix in (".c", ".tflite")) == ["model.c", "model_vela.tflite"]
    calls = [(None, [x]) for x in ids(1, 4)]
    board, micro = BareMetal(folder, tmp_path), Micro(folder)
    assert board.call("model_self_test") == OK
    check(program, board, calls)
    check(program, micro, calls)
    for wrong in -1, 50:
        assert board.status(None, [[[0, 1, wrong, 3, 4, 5]]]) == BAD_INPUT
        with pytest.raises(RuntimeError):
            micro(None, [[[0, 1, wrong, 3, 4, 5]]])
    assert board.status(None, [[[0, 1, 2**32, 3, 4, 5]]]) == BAD_INPUT


def test_each_entry_has_a_function_a_file_and_a_method(tmp_path):
    pictures = torch.randn(12, 1, 3, 4, 4)
    samples = [x for a, b in pictures.unflatten(0, (6, 2)) for x in (Call("remember", a), Call("find", b), RESET)]
    entries = {"remember": samples[0], "find": samples[1]}
    program = compiled(Tracker(), samples, "ethos-u85-256", entries=entries, precision="a8w8", channels_last=True)
    program.save(folder := tmp_path / "out", formats=["c", "tflite", "pte"])
    calls = [(entry, [x]) for entry, x in zip(["find", "remember", "find", "find"], pictures, strict=False)]
    board = BareMetal(folder, tmp_path)
    assert board.call("model_self_test") == OK
    check(program, board, calls, keeps_state=True)
    check(program, Micro(folder), calls)
    found = {name: (len(x.inputs), len(x.outputs), len(x.delegates)) for name, x in methods(folder).items()}
    assert found == {"remember": (1, 1, 1), "find": (2, 1, 1)}


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256"])
def test_entries_share_their_tables_and_what_vela_encodes_alike(target, tmp_path):
    model = nn.Sequential(nn.Embedding(50, 32), nn.Linear(32, 32), nn.SiLU(), nn.Flatten(0, 1), nn.Linear(32, 8))
    long, short = ids(0), [x[:, :3] for x in ids(1)]
    model.register_forward_hook(lambda _, inputs, y: y + torch.linspace(0, 1, len(y))[:, None])
    program = compiled(model, long + short, target, entries={"long": long[0], "short": short[0]}, precision="a8w8")
    program.save(folder := tmp_path / "out", formats=["c"])
    check(program, BareMetal(folder, tmp_path), [("long", long[:1]), ("short", short[:1])])
    apart = [np.load(next(folder.glob(f"{name}*.npz")))["weight_data"].nbytes for name in ("long", "short")]
    assert int(re.search(r"WEIGHTS_SIZE (\d+)", (folder / "model.h").read_text())[1]) < 1.2 * max(apart) < sum(apart)
    tables = re.findall(r"tables\[\].*?\{(.*?)\}", (folder / "model.c").read_text(), re.DOTALL)
    assert [table.count(",") for table in tables] == [50 * 32] * ("u55" in target)


def test_a_files_names_and_unsigned_outputs_pass_through_the_host(tmp_path):
    text = """(int64[1,6] a) => (uint16[1,6,4] b, uint8[1,6,2] c, int64[1,6,2] d) {
        e = Gather(table, a)
        y = MatMul(e, weights)
        b = QuantizeLinear(y, fine, wide)
        best, d = TopK(y, two)
        c = QuantizeLinear(best, coarse, narrow)
    }"""
    scales = {"fine": 0.001, "wide": np.uint16(30000), "coarse": 0.02, "narrow": np.uint8(100)}
    model = model_of(text, table=(50, 8), weights=(8, 4), two=np.int64([2]), **scales)
    names = {"a": 'in:0/*/ "é', "b": "out/a:0??/", "c": "cut_0", "d": "%s\\n"}
    for value in (*model.graph.input, *model.graph.output):
        value.name = names[value.name]
    for edges in (edges for node in model.graph.node for edges in (node.input, node.output)):
        edges[:] = [names.get(name, name) for name in edges]
    onnx.save(model, tmp_path / "odd.onnx")
    samples = [x.numpy() for x in ids(0)]
    program = requant.compile(tmp_path / "odd.onnx", samples, "ethos-u55-128", effort="fast", fallback="host")
    table, weights = (onnx.numpy_helper.to_array(x) for x in model.graph.initializer[:2])
    assert np.abs(program(samples[0])[0].numpy() - 30000.0 - 1000 * table[samples[0]] @ weights).max() < 60
    program.save(folder := tmp_path / "out", formats=["c", "tflite", "pte"])
    for run in BareMetal(folder, tmp_path), Micro(folder):
        check(program, run, [(None, [x]) for x in ids(1, 2)])
        assert [x.dtype for x in run(None, samples[:1])[:2]] == [np.uint16, np.uint8]
    assert len(methods(folder)["forward"].outputs) == 3


def test_the_hosts_operators_give_onnxruntimes_bits(tmp_path):
    """Few distinct values, so that there are ties."""
    samples = [(torch.randn(2, 5, 3).mul(2).round() / 3, torch.randint(12, (2, 4))) for _ in range(4)]
    program = compiled(Selections(), samples, overrides={"*": "float"}, precision="a8w8")
    program.save(folder := tmp_path / "out", formats=["c", "tflite", "pte"])
    calls = [(None, sample) for sample in samples]
    check(program, on_executorch(folder), calls)
    check(program, BareMetal(folder, tmp_path), calls)
    check(program, Micro(folder), calls)
    check_cortex_m(folder, tmp_path)


def test_what_has_no_c_is_a_callback(tmp_path):
    model = nn.Sequential(nn.Linear(4, 2), nn.ReLU(), nn.Linear(2, 1, bias=False), nn.Linear(1, 3))
    samples = list(torch.randn(16, 1, 4))
    program = compiled(model, samples, overrides={"2": "float"}, precision="a8w8")
    program.save(folder := tmp_path / "out", formats=["c"])
    a, b = model[2].weight[0].tolist()
    own = f"""int fails = 0;
    int model_host_0(const struct model_memory *memory, const struct model_tensor *inputs,
                     const struct model_tensor *outputs)
    {{
        float x[2], y;
        model_dequantize(memory, inputs, x);
        y = {a}f * x[0] + {b}f * x[1];
        model_quantize(memory, outputs, &y);
        return fails;
    }}"""
    board = BareMetal(folder, tmp_path, own)
    check(program, board, [(None, [x]) for x in samples[:4]])
    ctypes.c_int.in_dll(board.library, "fails").value = 1
    assert (board.call("model_invoke"), board.call("model_self_test")) == (CALLBACK_FAILED, OK)
    check_cortex_m(folder, tmp_path)
    for format in "tflite", "pte":
        with pytest.raises(requant.Error, match=r'Gemm, which the host runs in model_1.onnx.*format "c"'):
            program.save(folder, formats=[format])


class Many(nn.Module):
    def forward(self, x):
        return x.topk(2).values, *(x + shift for shift in range(16))


def test_limits_that_only_the_formats_meet_are_warned_of():
    options = {"system_config": "Ethos_U65_Embedded", "memory_mode": "Shared_Sram", "max_sram": 1024}
    runner = compiled(Many(), list(torch.randn(4, 1, 4)), "ethos-u65-256", precision="a8w8", **options).runner
    with pytest.warns(UserWarning, match="17 inputs or outputs.*Linux driver") as caught:
        runner.target.export("tflite", runner.manifest, runner.files, "model")
    assert (len(caught), runner.manifest.tools["max_sram"]) == (1, 1024)
    tight = runner.manifest.model_copy(update={"tools": runner.manifest.tools | {"max_sram": 100}})
    with pytest.warns(UserWarning, match=r"model.c needs \d+ bytes of SRAM, and max_sram was 100"):
        runner.target.export("c", tight, runner.files, "model")
