import numpy as np
import pytest
import torch
from torch.nn import functional

import requant
from requant import ops
from requant.ir import Builder, DType, Stage, Type
from requant.numerics.encoding import Codes, Encoding
from requant.ops.pointwise import FUNCTIONS
from tests.support.lowered import CHIPS, WIDTHS, Lowered, covering, stepping

ARGUMENTS = {"pow": (3,), "remainder": (1.5,), "fmod": (0.7,), "polygamma": (1,)}
ARGUMENTS |= {name: (3,) for name in FUNCTIONS if "_polynomial_" in name}


def body(*links):
    builder = Builder(Stage.FLOAT)
    x = builder.input("x", Type(()))
    for link in links:
        x = builder.add(ops.Pointwise(link, ARGUMENTS.get(link, ())) if isinstance(link, str) else link, x)
    return builder.finish({"y": x})


def threshold():
    builder = Builder(Stage.FLOAT)
    x = builder.input("x", Type(()))
    above = builder.add(ops.Compare("gt"), x, builder.constant(0.5))
    return builder.finish({"y": builder.add(ops.Where(), above, x, builder.constant(-1.0))})


def at_every_code(function, given, to, domain=None):
    """And which codes count: those in the domain where the function is defined."""
    codes = np.arange(given.codes.low, given.codes.high + 1).reshape(16, -1)
    lowered = Lowered(ops.Table(function, domain), to, (codes, given))
    low, high = domain or given.range
    inputs = given.dequantize(codes)
    # Where the input's rounding to float32 crosses a jump, float64 is no oracle. NaN is close to nothing.
    single = ops.Table(function).evaluate(torch.from_numpy(inputs).double()).numpy()
    return lowered, (low <= inputs) & (inputs <= high) & np.isclose(single, lowered.real, 1e-4, to.scale)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_every_function_at_every_code(name):
    """Scales of a power of two put codes on each pole and tie."""
    for before, after in WIDTHS:
        given, to = stepping(before, 2.0 ** (3 - before)), covering(after, -5, 6)
        lowered, counts = at_every_code(body(name), given, to)
        jumps = FUNCTIONS[name].jumps
        tolerance = 0.5 if before == 8 else 1 if after == 8 else 1.5 if jumps else 32
        # TOSA's largest step between entries is one short of taking a pole from the lowest code to the highest.
        saturated = (before, after) == (8, 16) and (np.abs(lowered.wanted) >= 32767)
        assert (lowered.errors <= tolerance + 0.5 * saturated)[counts].all(), (before, after)


@pytest.mark.parametrize(
    ("function", "low", "high", "steps"),
    [
        (torch.sigmoid, -8, 8, 1.5),
        (torch.tanh, -8, 8, 3),
        (functional.gelu, -64, 64, 3),
        (torch.exp, -16, 0, 6),
        (torch.rsqrt, 0.1, 10, 8),
        (torch.reciprocal, 1, 16, 8),
        (torch.floor, -8, 8, 0.51),
    ],
)
def test_largest_error_of_a_compiled_function(function, low, high, steps):
    class Model(torch.nn.Module):
        def forward(self, x):
            return function(x)

    compiled = requant.compile(Model().eval(), [torch.linspace(low, high, 2**16 - 1)], target="tosa", precision="a16w8")
    x = (torch.arange(-32767, 32768).double() * float(np.float32(max(-low, high) / 32767))).float()
    inside = (low <= x) & (x <= high)
    wanted = function(x.double())[inside]
    assert (compiled(x)[inside] - wanted).abs().max() <= steps * wanted.abs().max() / 32767


@pytest.mark.parametrize(
    ("function", "domain", "peak", "steps", "tables"),
    [
        (body("floor"), (-8.3, 8.3), 9, 0.5, 1),
        (body("floor"), (-1000.3, 1000.3), 1001, 1.5, 4),
        (body("round"), (-20.2, 20.2), 20, 0.5, 1),
        (body("ceil"), (0, 99.5), 100, 0.5, 1),
        (body("trunc"), (-8.3, 8.3), 8, 0.5, 2),
        (body(ops.Cast(DType.INT32), ops.Cast(DType.FLOAT)), (-8.3, 8.3), 8, 0.5, 2),
        (body("sign"), (-8, 8), 1, 0.5, 1),
        (body("remainder"), (-8, 8), 1.5, 1.01, 1),
        (body("fmod"), (-8, 8), 0.7, 1.5, 2),
        (body(ops.Scale(-3.3, 0.4), "floor", "sigmoid"), (-8, 8), 1, 0.5, 1),
        (body("exp", "floor"), (-2.1, 2.1), 8, 0.5, 8),
        (threshold(), (-4, 4), 4, 1, 2),
        (body(ops.Scale(1, 1e-6), "log"), (0, 100), 14, 8, 3),
        (body("sqrt"), (0, 9), 3, 8, 2),
        (body("sin"), (-300, 300), 1, 3, 1),
    ],
)
def test_jumps_octaves_and_periods(function, domain, peak, steps, tables):
    lowered, counts = at_every_code(function, covering(16, *domain), covering(16, -peak, peak), domain)
    assert lowered.errors[counts].max() <= steps + 1e-6
    assert lowered.count("TABLE") <= tables


def test_an_encoding_far_wider_than_the_domain_is_stretched():
    lowered, counts = at_every_code(body("tanh"), covering(16, -200, 200), covering(16, -1, 1), (-2, 2))
    assert lowered.errors[counts].max() <= 1.5
    assert lowered.count("TABLE") == 1


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize(("name", "end"), [("log", "low"), ("rsqrt", "high")])
def test_poles_and_undefined_regions_saturate(name, end, bits):
    to = covering(bits, -3, 3)
    lowered, _ = at_every_code(body(name), stepping(bits, 2.0 ** (5 - bits)), to, (0.05, 16))
    assert (lowered.codes[lowered.feed["a"] <= 0] == getattr(to.codes, end)).all()


@pytest.mark.parametrize(("before", "after"), WIDTHS)
@pytest.mark.parametrize("name", ["sinh", "tan"])
def test_a_narrow_range_of_codes(name, before, after):
    peak = 2 ** (after - 2)
    to = Encoding.per_tensor(Codes.symmetric(after, peak), 4 / peak)
    lowered, _ = at_every_code(body(name), covering(before, -4, 4), to)
    assert lowered.codes.min() == -peak
    assert peak - 1 <= lowered.codes.max() <= peak  # No index reaches a table's last entry.


@pytest.mark.parametrize("bits", [8, 16])
@pytest.mark.parametrize("scale", [2.0**-20, 2.0**-31])
def test_a_result_of_32_bits(bits, scale):
    lowered, _ = at_every_code(body("tanh"), covering(bits, -4, 4), stepping(32, scale))
    assert lowered.errors.max() * scale <= 2**-14


@pytest.mark.parametrize("scale", [1e-30, 1e-9, 3.0, 1e30])
@pytest.mark.parametrize("name", ["exp", "reciprocal", "floor"])
def test_any_scale_is_defined(name, scale):
    for to in (stepping(16, scale), stepping(16, 1 / scale)):
        lowered, counts = at_every_code(body(name), stepping(16, scale), to)
        assert lowered.errors[counts].max() <= 32


@pytest.mark.parametrize(
    ("name", "before", "after"), [("gelu", 8, 8), ("reciprocal", 8, 16), ("log", 16, 8), ("fmod", 16, 16)]
)
def test_arms_tools_take_it(name, before, after):
    lowered, _ = at_every_code(body(name), covering(before, -7, 8), covering(after, -2, 3))
    lowered.check_reference()
    assert all(lowered.cost(chip).cycles for chip in CHIPS)
