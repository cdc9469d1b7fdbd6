"""`prepare_qat`'s module, and the program that is compiled from it."""

import copy

import pytest
import torch
from torch import nn

import requant
from tests.support.device import DEVICE, Accelerator
from tests.support.small_models import cnn, detector_with_memory, draws, module, seeded, sqnr

pytestmark = pytest.mark.filterwarnings("ignore::requant.AccuracyWarning")
SAMPLES, UNSEEN = draws(32, 1, 3, 8, 8), torch.cat(draws(24, 1, 3, 8, 8, seed=2))


@pytest.fixture(scope="module")
def prepared():
    return requant.prepare_qat(cnn(), SAMPLES, "tosa", precision="a8w4", effort="fast")


def scales(compiled):
    manifest = compiled.runner.manifest
    return [(port.scale, port.zero_point) for port in (*manifest.inputs, *manifest.outputs)]


def test_the_program_is_the_trained_module(prepared):
    trained, x = copy.deepcopy(prepared), torch.cat(SAMPLES)
    optimizer, wanted, losses = torch.optim.Adam(trained.parameters(), 1e-3), cnn()(x).detach().flip(1), []
    for _ in range(30):
        optimizer.zero_grad()
        losses.append(nn.functional.mse_loss(trained(x), wanted))
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < losses[0] / 2
    assert all(parameter.grad.any() for parameter in trained.parameters())

    plain = requant.compile(cnn(), SAMPLES, "tosa", precision="a8w4", effort="fast")
    before, after = requant.compile(prepared), requant.compile(trained, [3 * x for x in SAMPLES], "tosa")
    assert torch.equal(before(UNSEEN), plain(UNSEEN))
    assert sqnr(trained(UNSEEN), after(UNSEEN)) > 40 > 10 > sqnr(before(UNSEEN), after(UNSEEN))
    assert scales(after) == scales(plain)
    assert "against the prepared module" in str(after.report)


def test_it_runs_on_a_device(prepared):
    with Accelerator() as accelerator:
        moved = {name: x.detach().to(DEVICE) for name, x in (*prepared.named_parameters(), *prepared.named_buffers())}
        found = torch.func.functional_call(copy.deepcopy(prepared), moved, UNSEEN.to(DEVICE)).cpu()
    prepared._frame.networks.pop(DEVICE)
    assert "convolution" in accelerator.kinds
    torch.testing.assert_close(found, prepared(UNSEEN))


def test_what_would_change_its_rounding_is_refused(prepared):
    for options in {"target": "cpu"}, {"precision": "a8w8"}:
        with pytest.raises(requant.Error, match="was prepared with"):
            requant.compile(prepared, SAMPLES, **options)
    with pytest.raises(requant.Error, match="Pass training= to prepare_qat"):
        requant.compile(prepared, training=SAMPLES)
    with pytest.raises(requant.Error, match=r"has the shape \[24, 3, 8, 7\]"):
        prepared(UNSEEN[..., :7])
    other = requant.prepare_qat(cnn(), SAMPLES[:8], "tosa", precision="a8w4", effort="fast")
    with pytest.raises(requant.Error, match="other scales"):
        other.load_state_dict(prepared.state_dict())
    next(other.parameters()).data.fill_(torch.nan)
    with pytest.raises(requant.Error, match="holds NaN"):
        requant.compile(other)


def test_each_row_is_a_stream_with_buffers_of_its_own():
    samples = draws(24, 1, 6)
    prepared = requant.prepare_qat(detector_with_memory(), samples, "tosa", precision="a8w8", effort="fast")
    compiled = requant.compile(prepared, samples)
    with torch.inference_mode():
        together = torch.stack([prepared(torch.cat([x, -x])) for x in samples[:6]])
    prepared(torch.cat(samples[:2])).sum().backward()
    assert sqnr(together[:, :1], torch.stack([compiled(x) for x in samples[:6]])) > 40
    with pytest.raises(requant.Error, match="until reset"):
        prepared(samples[0])
    prepared.reset()
    torch.testing.assert_close(prepared(-samples[0]), together[0, 1:])


def test_a_batch_may_differ_from_the_example_s_and_state_has_its_own_batch_axis():
    def forward(self, ids, state):
        return self.gru(self.table(ids), state)

    model = seeded(lambda: module(forward, table=nn.Embedding(9, 4), gru=nn.GRU(4, 5, batch_first=True)))
    ids, state = seeded(lambda: torch.randint(9, (16, 2))), torch.zeros(1, 16, 5)
    samples = [(row[None], state[:, :1]) for row in ids]
    prepared = requant.prepare_qat(model, samples, "tosa", precision="a16w8", effort="fast", state={"state": 1})
    found = prepared(ids, state=state)
    assert [x.shape for x in found] == [(16, 2, 5), (1, 16, 5)]
    assert sqnr(model(ids, state), found) > 30
    found[0].sum().backward()
    assert any(name.endswith("table") and x.grad.any() for name, x in prepared.named_parameters())
