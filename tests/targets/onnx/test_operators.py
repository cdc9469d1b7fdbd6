"""Every lowering against PyTorch: on the CPU's kernels, and on Qualcomm's emulator. One model holds many at once."""

import pytest
import torch
from torch import nn
from torch.nn import functional

import requant
from requant.ops.pointwise import FUNCTIONS
from tests.support.onnx_programs import HTP, Program, needs_qnn, normal_samples, samples
from tests.support.small_models import module, seeded


@torch.library.custom_op("requant_onnx_tests::ripple", mutates_args=())
def ripple(x: torch.Tensor) -> torch.Tensor:
    return x + (3 * x).sin()


ripple.register_fake(torch.empty_like)
requant.register_pointwise(torch.ops.requant_onnx_tests.ripple)

ARGUMENTS = {"pow": (1.7,), "fmod": (0.5,), "remainder": (-0.5,), "softplus": (2.0,), "celu": (0.7,)}
ARGUMENTS |= {"polygamma": (1,)} | {name: (3,) for name in FUNCTIONS if "_polynomial_" in name}
BUILT_IN = [name for name, function in FUNCTIONS.items() if name.isidentifier() and "ripple" not in name]


def functions():
    def forward(self, x):
        operands = {"acosh": 1 + x, "log": 0.7 + x / 3, "exp": 8 * x - 6, "gelu": 8 * x - 4, "silu": 8 * x - 4}
        operands |= dict.fromkeys(("ceil", "floor", "round", "trunc", "sign", "elu", "celu", "selu"), 7.3 * x - 3.3)
        results = {name: FUNCTIONS[name].apply(operands.get(name, x), *ARGUMENTS.get(name, ())) for name in BUILT_IN}
        tails = {"tiny sigmoid": (x - 9).sigmoid(), "gelu's tail": functional.gelu(x - 4), "cube": (x - 0.5) ** 3}
        return results | tails | {"own": ripple(x), "negative reciprocal": 1 / (x - 2), "rank 0": x.mean().erf()}

    # Clear of the jumps, where the least rounding moves a result by a whole step.
    levels = torch.tensor([0.1, 0.2, 0.29, 0.36, 0.56, 0.69, 0.83, 0.9])
    return module(forward), samples(lambda: (levels[torch.randint(8, (2, 3, 2, 4))],))


def movement():
    def forward(self, x, index):
        return {
            "flip": x.flip(1, 3),
            "pad": functional.pad(x, (1, 2, 0, 1), value=-1.5),
            "slice": x[:, 1:, ::2],
            "expand": x[:, :1].expand(-1, 3, -1, -1),
            "select": x.index_select(2, index),
            "gather": x.gather(3, index.expand(1, 4, 6, -1)),
            "dilated pool": functional.max_pool2d(x, 2, 1, 1, 2),
            "average": functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
            "nearest": functional.interpolate(x, size=(13, 5)),
            "doubled": functional.interpolate(x, scale_factor=2.0),
            "bilinear": functional.interpolate(x, size=(9, 11), mode="bilinear"),
            "corners": functional.interpolate(x, size=(9, 11), mode="bilinear", align_corners=True),
            "rank 6": x.reshape(2, 2, 2, 3, 2, 3).permute(5, 3, 1, 4, 2, 0).reshape(9, 16),
            "rank 6 sum": (x.reshape(2, 2, 2, 3, 2, 3) * x.reshape(2, 2, 2, 3, 2, 3)[:, :, :1]).sum(3).flatten(),
        }

    return module(forward), samples(lambda: (torch.randn(1, 4, 6, 6), torch.randint(6, (3,))))


def integers():
    def forward(self, ids, keep):
        return {
            "floor": (ids * 7 - 3) // 4,
            "running": ids.cumsum(0),
            "extremes": ids.amax(1) - ids.sum(1),
            "truth": ids.bool(),
            "logic": (keep & (ids > 0)) | (keep == (ids < -2000)),
            "any": keep.any(1),
            "choice": torch.where(keep, ids >= 5, ~keep),
            "padded": functional.pad(ids, (1, 2), value=3),
            "real": ids.float() * 0.5,
            "mask": keep.float(),
            "whole": (keep.float() * 5 - 2.5).long(),
            "through": ids,
        }

    return module(forward), samples(lambda: (torch.randint(-5000, 5000, (3, 5)), torch.rand(3, 5) > 0.7))


def layers():
    def forward(self, x, keep):
        y = self.convolution(x)
        return {
            "clamped beside a wider tensor": torch.cat([y.clamp(0, 1), x], 1),
            "two affines": self.second(self.first(x).relu()),
            "affine on rows": x.relu() * self.gain - 1,
            "layer norm": self.layer_norm(x),
            "rms norm": self.rms_norm(x),
            "group norm": self.group_norm(x),
            "across channels": functional.normalize(x, dim=1),
            "length": torch.linalg.vector_norm(300 * x, dim=3),
            "running": x.cumsum(1),
            "flat softmax": (x * 1e-3).softmax(-1),
            "log softmax": x.log_softmax(1),
            "attention": functional.scaled_dot_product_attention(x - 3, 0.3 * x + 3, y, keep),
            "product": x @ self.matrices,
            "quotient": y / (x.abs() + 1),
            "scalars": (2 - x * -0.75) / 3 + 1.5 * x.tanh(),
            "tied": self.linear(self.linear(x).relu()),
        }

    def parts():
        norms = {"layer_norm": nn.LayerNorm(8), "rms_norm": nn.RMSNorm(8), "group_norm": nn.GroupNorm(2, 4)}
        norms |= {"first": nn.BatchNorm2d(4), "second": nn.BatchNorm2d(4)}
        for parameter in nn.ModuleDict(norms).parameters():
            nn.init.uniform_(parameter, 0.5, 1.5)
        constants = {"gain": torch.rand(8) + 0.5, "matrices": torch.randn(1, 4, 8, 3)}
        return module(forward, convolution=nn.Conv2d(4, 4, 1), linear=nn.Linear(8, 8), **norms, **constants)

    def mask():
        return (torch.rand(1, 1, 5, 5) > 0.4).index_fill(2, torch.tensor(3), False)

    return seeded(parts), samples(lambda: (torch.randn(1, 4, 5, 8), mask()))


def long_rows():
    def forward(self, x):
        return {"mean": x.mean(), "norm": functional.layer_norm(x, x.shape[1:]), "winner": x.argmax(1)}

    def make():
        return ((torch.rand(1, 70_000) + 2).index_fill(1, torch.randint(66_000, 70_000, ()), 4.0),)

    return module(forward), samples(make, 2)


def assert_close(make, target, precision, engine, least):
    model, data = make()
    program = Program(model, data, target, precision)
    names = list(model(*data[0]))
    scores = dict(zip(names, program.scores(engine), strict=True))
    assert {name: score for name, score in scores.items() if not score >= least} == {}
    assert "fp16" not in program.report
    assert ("no integer kernel" in program.report) == (target == "cpu" and precision == "a16w8" and make is layers)


@pytest.mark.parametrize("make", [functions, movement, integers, layers])
def test_cpu(make):
    assert_close(make, "cpu", "a8w8", None, 22)


def test_cpu_formulas_are_as_exact_as_float():
    model, data = functions()
    scores = Program(model, data, "cpu", "a8w8", overrides={"*": "float"}).scores()
    assert min(scores) > 55


@needs_qnn
@pytest.mark.parametrize("make", [functions, movement, integers, layers, long_rows])
def test_htp_at_16_bits(make):
    assert_close(make, HTP, "a16w8", "htp", 40)


@needs_qnn
@pytest.mark.parametrize("make", [functions, layers])
def test_htp_at_8_bits(make):
    assert_close(make, HTP, "a8w8", "htp", 16)


@needs_qnn
def test_the_oldest_htp():
    assert_close(layers, "htp-v68", "a16w8", "htp", 25)


def test_an_input_of_rank_6_is_refused_on_the_htp():
    with pytest.raises(requant.Error, match="rank 6"):
        Program(module(lambda self, x: x.tanh()), normal_samples((2,) * 6), HTP, "a8w8")
