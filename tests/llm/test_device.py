"""`device=`, on a make-believe device that is as strict as a GPU about where tensors are."""

import numpy as np
import pytest
import torch

from requant import ranks
from requant.ir.trace import Trace
from requant.llm import quantize
from requant.llm.export import export
from requant.llm.source import open_decoder
from requant.ops import Linear
from tests.support.decoders import CONTEXT, decoder, settings, tokens
from tests.support.device import DEVICE, Accelerator


@pytest.fixture
def quantized(monkeypatch):
    def run(layers, device):
        model = open_decoder(decoder(num_hidden_layers=layers, hidden_size=32, head_dim=8), False)
        exported = export(model, CONTEXT, CONTEXT // 2)  # Tracing takes no other mode beside its own.
        monkeypatch.setattr(quantize, "export", lambda *_: exported)
        with Accelerator() as accelerator:
            asked = settings("htp-sm8650", precision="a16w4", device=device)
            return quantize.quantize(model, [tokens(), tokens()[::-1]], asked, Trace()), accelerator

    return run


def test_the_work_moves_to_the_device_one_block_at_a_time(quantized):
    (on_host, unused), (on_device, shallow), (_, deep) = quantized(1, "cpu"), quantized(1, DEVICE), quantized(2, DEVICE)

    assert not unused.kinds
    assert {"_softmax", "_softmax_backward_data", "linalg_cholesky_ex", "round_"} <= shallow.kinds
    assert 0 < deep.peak < 1.1 * shallow.peak
    assert on_device.kept == on_host.kept
    for ours, theirs in zip(on_device.graph.operations, on_host.graph.operations, strict=True):
        assert ours.type == theirs.type
        if isinstance(ours.op, Linear):
            np.testing.assert_array_equal(ours.inputs[1].data, theirs.inputs[1].data)


def test_each_rank_takes_its_own_gpu(monkeypatch):
    assert ranks.own_device(torch.device("cuda")) == torch.device("cuda")
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "0")
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    found = [str(ranks.own_device(torch.device(name))) for name in ("cuda", "cuda:0", "cpu")]
    assert found == ["cuda:1", "cuda:0", "cpu"]
