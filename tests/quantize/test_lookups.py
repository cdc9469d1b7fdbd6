"""Large tables have 8 bits under wider activations, and a tied one is stored once."""

import pytest
import torch
from torch import nn

import requant
from requant.targets.htp import qnn

ROWS, WIDTH, HTP = 1024, 64, "htp-sm8650"
TOKENS = list(torch.randint(ROWS, (24, 1, 16), generator=torch.Generator().manual_seed(0)))


class Embedder(nn.Module):
    """The rows' sizes span 40 dB, which one scale would not hold."""

    def __init__(self, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.norm = nn.Embedding(ROWS, WIDTH), nn.LayerNorm(WIDTH)
        self.head = nn.Linear(WIDTH, ROWS if tied else 8, bias=False)
        self.requires_grad_(False).eval()
        self.table.weight *= torch.logspace(-1, 1, ROWS)[:, None]
        self.norm.weight.uniform_(0.02, 2)
        if tied:
            self.head.weight = self.table.weight

    def forward(self, tokens):
        return self.head(self.norm(self.table(tokens)) / 8)


def compiled(model, target, **options):
    return requant.compile(model, TOKENS[4:], target, **{"precision": "a16w8", "effort": "fast"} | options)


def sqnr(model, program, **options):
    expected, found = (torch.cat([f(x) for x in TOKENS[:4]]) for f in (model, lambda x: program.run(x, **options)))
    return float(10 * torch.log10(expected.square().sum() / (found - expected).square().sum()))


def bytes_for_each_element(program):
    files = program.runner.files
    return sum(len(x) for name, x in files.items() if name.endswith((".onnx", ".data", ".tosa"))) / (ROWS * WIDTH)


@pytest.mark.parametrize(
    ("target", "options"),
    [("ethos-u85-256", {}), ("ethos-u55-128", {"fallback": "host"}), ("cpu", {"precision": "dynamic"})],
)
def test_a_table_has_bytes_under_wider_activations(target, options):
    program = compiled(model := Embedder(), target, **options)
    assert bytes_for_each_element(program) < 1.4 and sqnr(model, program) > 33
    hosted = [note for note in program.report.notes if "runs on the host" in note]
    assert ["Mul" in note for note in hosted] == [False] * ("fallback" in options)


@pytest.mark.filterwarnings("ignore::requant.AccuracyWarning")  # The small rows' logits are quiet.
@pytest.mark.parametrize(
    ("target", "precision", "least"), [("cpu", "a8w8", 25), ("cpu", "dynamic", 30), (HTP, "a16w8", 30)]
)
def test_a_tied_table_is_stored_once(target, precision, least, tmp_path):
    compiled(model := Embedder(tied=True), target, precision=precision).save(tmp_path)
    program = requant.load(tmp_path)
    assert bytes_for_each_element(program) < 1.6 and sqnr(model, program) > least
    if target == HTP and qnn.installed():
        assert sqnr(model, program, engine="htp") > least


def test_a_layer_that_differs_in_one_row_is_not_tied():
    model = Embedder(tied=True)
    model.head.weight = nn.Parameter(model.table.weight.clone(), requires_grad=False)
    model.table.weight[int(TOKENS[0][0, 0])] *= -1
    assert sqnr(model, compiled(model, "cpu", precision="dynamic")) > 30


def test_columns_of_very_different_sizes_keep_16_bits():
    model = nn.Embedding(ROWS, WIDTH).requires_grad_(False).eval()
    model.weight[:, 0] *= 200
    expected, found = model(TOKENS[0]), compiled(model, "tosa")(TOKENS[0])
    assert (found - expected).abs().max() < 0.05


@pytest.mark.parametrize(("target", "precision"), [("tosa", "a16w16"), ("cpu", "float")])
def test_an_override_keeps_a_table_wide(target, precision):
    assert bytes_for_each_element(compiled(Embedder(), target, overrides={"table": precision})) > 2


def test_only_a_table_takes_16_bits_where_layers_cannot():
    with pytest.raises(requant.Error, match="a16w16 is only for tables"):
        compiled(Embedder(), "tosa", overrides={"head": "a16w16"})


def test_a_search_widens_a_table_that_its_budget_needs():
    program = compiled(model := Embedder(), "cpu", precision="auto", effort="normal", min_sqnr=60)
    assert sqnr(model, program) > 60
