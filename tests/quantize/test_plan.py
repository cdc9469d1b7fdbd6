import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F  # noqa: N812

import requant
from tests.support.compiling import assert_close_when_compiled, kinds, outcome_of
from tests.support.small_models import module, normal

IMAGE = (1, 4, 6, 6)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def test_an_encoding_passes_through_everything_that_only_moves_data():
    def forward(m, x):
        y = F.max_pool2d(m.conv(x), 2).permute(0, 2, 3, 1).flatten(1, 2).unsqueeze(0)
        left, right = y.repeat(1, 2, 1, 1).split(2, -1)
        return torch.cat((F.pad(right, (0, 1)), left), -1).expand(2, -1, -1, -1).squeeze()

    graph = outcome_of(module(forward, conv=nn.Conv2d(4, 4, 1)), normal(IMAGE)).quantized
    assert len({node.encoding for node in graph.operations}) == 1
    assert not kinds(graph)["Convert"]


def test_a_relu_spends_all_codes_on_what_it_keeps_and_costs_nothing():
    graph = outcome_of(nn.Sequential(nn.Conv2d(4, 4, 1), nn.ReLU()), normal(IMAGE)).quantized
    assert kinds(graph) == {"Conv": 1}
    assert graph.outputs["output"].encoding.zero_point == -128


def test_a_relu_stays_where_its_codes_go_below_zero():
    model = module(lambda m, x: torch.cat((m.conv(x).relu(), x), 1), conv=nn.Conv2d(4, 4, 1))
    assert_close_when_compiled(model, normal(IMAGE), 35)


def test_a_wide_concat_does_not_coarsen_a_tensor_that_others_read():
    model = module(lambda m, small, big: (torch.cat((small, big), 1).flip(1), small.tanh()))
    assert_close_when_compiled(model, lambda: (torch.randn(2, 16), 100 * torch.randn(2, 16)), 33)


def test_a_gain_is_left_to_the_encoding():
    (built,) = outcome_of(module(lambda m, x: x.softmax(-1).flip(0) * 3), normal((3, 5))).built
    (plain,) = outcome_of(module(lambda m, x: x.softmax(-1).flip(0)), normal((3, 5))).built
    assert built.operators == plain.operators


def test_a_layer_makes_its_result_as_wide_as_its_reader_wants():
    model = nn.Sequential(nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8), nn.ReLU(), nn.Linear(8, 8))
    graph = outcome_of(model, normal((4, 8)), overrides={"2": "a16w8"}).quantized
    assert [node.inputs[0].encoding.bits for node in graph.operations if node.op.kind == "Linear"] == [8, 16, 8]
    assert not kinds(graph)["Convert"]


def test_children_inherit_an_override_and_the_last_match_wins():
    model = nn.Sequential(nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)), nn.Tanh(), nn.Linear(8, 8))
    graph = outcome_of(model, normal((4, 8)), overrides={"0": "a8w4", "0.2*": "a8w6"}).quantized
    assert [np.abs(node.inputs[1].data).max() for node in graph.operations if node.op.kind == "Linear"] == [7, 31, 127]


def test_an_override_that_matches_nothing_is_refused():
    with pytest.raises(requant.Error, match=r"'hed' matches no module.*'head'"):
        outcome_of(module(lambda m, x: m.head(x), head=nn.Linear(8, 8)), normal((4, 8)), overrides={"hed": "a16w8"})


@pytest.mark.parametrize("precision", ["a8w8", "a16w8"])
@pytest.mark.parametrize("gain", [0.0, 1e-12])
def test_a_bias_survives_weights_too_small_for_it(precision, gain):
    layer = nn.Linear(8, 4)
    with torch.no_grad():
        layer.weight[:2] *= gain
        layer.bias[:2] = torch.tensor([4.0, -3.0])
    assert_close_when_compiled(layer, normal((4, 8)), 40, precision=precision)


@pytest.mark.parametrize("size", [1e-15, 1e15])
def test_a_scale_has_no_floor_or_ceiling(size):
    assert_close_when_compiled(nn.Linear(8, 4, bias=False), lambda: (size * torch.randn(4, 8),), 33)


@pytest.mark.filterwarnings("ignore::requant.AccuracyWarning")
@pytest.mark.parametrize("precision", ["a8w8", "a16w8"])
def test_a_tensor_that_is_always_zero_compiles(precision):
    model = module(lambda m, x: m.second((m.first(x) - 100).relu()), first=nn.Linear(8, 4), second=nn.Linear(4, 4))
    assert_close_when_compiled(model, normal((4, 8)), 40, precision=precision)


def test_rows_of_an_embedding_that_calibration_never_met_are_not_clipped():
    table = nn.Embedding(8, 4).eval()
    table.weight.data[7] = 6.0
    compiled = requant.compile(table, [torch.tensor([0, 1, 2])], target="tosa", precision="a8w8", effort="fast")
    torch.testing.assert_close(compiled(torch.tensor([7, 7, 7])), torch.full((3, 4), 6.0), rtol=0, atol=0.05)


@pytest.mark.parametrize("precision", ["a8w8", "a16w8"])
def test_integers_stay_whole_as_reals(precision):
    ids = torch.arange(-9, 10)
    compiled = requant.compile(module(lambda m, x: x.float() // 3), [ids], "tosa", precision=precision, effort="fast")
    torch.testing.assert_close(compiled(ids), ids.float() // 3, rtol=0, atol=0.02)


def test_the_products_of_a_cell_state_are_not_clipped_by_a_rare_sample():
    model = module(lambda _, keep, cell, admit, new: keep * cell + admit * new)
    corners = [torch.tensor(x) for x in ([1.0, 0.2], [0.2, 1.0], [1.0, 0.6], [0.6, 1.0])]
    samples = [tuple(x * torch.empty(2).uniform_(0.6, 1) for x in corners) for _ in range(16)]
    compiled = requant.compile(model, samples, "tosa", precision="a8w8", effort="fast")
    rare = [torch.full((2,), x) for x in (0.6, 0.6, 0.5, 0.5)]  # The first product is 1.8 times any so far.
    torch.testing.assert_close(compiled(*rare), model(*rare), atol=0.01, rtol=0)
    assert {port.dtype for graph in compiled.runner.manifest.graphs for port in graph.outputs} == {"int8"}


def test_equal_numbers_in_two_tensors_compare_equal():
    def draw():
        x = torch.randn(32)
        return x, torch.cat([x, 4 * torch.randn(32)])

    assert_close_when_compiled(module(lambda _, x, y: (x[:, None] == y).diagonal()), draw, 0, calibration=16)
