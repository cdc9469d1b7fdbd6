"""`device=`, on a make-believe device that is as strict as a GPU about where tensors are."""

import weakref

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from requant.llm import quantize, ranks
from requant.llm.settings import Settings
from requant.llm.source import open_decoder
from requant.ops import Linear
from tests.support.decoders import CONTEXT, decoder, tokens

DEVICE = torch.device("meta")


class Remote(torch.Tensor):
    """It says that it is on the device, and hides a tensor of the host's."""

    def __new__(cls, held):
        self = cls._make_wrapper_subclass(cls, held.shape, held.stride(), dtype=held.dtype, device=DEVICE)
        self.held = held
        return self

    @classmethod
    def __torch_dispatch__(cls, *_):
        raise AssertionError("a tensor outlived its device")

    __torch_function__ = torch._C._disabled_torch_function_impl

    def new_tensor(self, data):
        return torch.tensor(data, dtype=self.dtype).to(DEVICE)


class Accelerator(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.kinds, self.peak, self._storages = set(), 0, weakref.WeakSet()

    def __torch_dispatch__(self, operator, _, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)]
        remote = {id(x.held): x for x in tensors if isinstance(x, Remote)}
        stays = kwargs["device"] == DEVICE if kwargs.get("device") else bool(remote)
        assert not remote or all(isinstance(x, Remote) or not x.ndim for x in tensors), f"{operator} mixes devices"
        kwargs |= {"device": torch.device("cpu")} if kwargs.get("device") else {}
        args, kwargs = tree_map_only(Remote, lambda x: x.held, (args, kwargs))
        result = operator(*args, **kwargs)
        if not stays:
            return result
        self.kinds.add(operator.overloadpacket.__name__)
        self._storages.update(x.untyped_storage() for x in tree_leaves(result) if isinstance(x, torch.Tensor))
        self.peak = max(self.peak, sum(x.nbytes() for x in self._storages)) if "mm" in str(operator) else self.peak
        return tree_map_only(torch.Tensor, lambda x: remote[id(x)] if id(x) in remote else Remote(x), result)


@pytest.fixture
def quantized(monkeypatch):
    def run(layers, device):
        model = open_decoder(decoder(num_hidden_layers=layers, hidden_size=32, head_dim=8), False)
        exported = float_graph(model, CONTEXT, CONTEXT // 2)  # Tracing takes no other mode beside its own.
        monkeypatch.setattr(quantize, "float_graph", lambda *_: exported)
        with Accelerator() as accelerator:
            settings = Settings.checked("htp-sm8650", "a16w4", CONTEXT, None, None, device)
            return quantize.quantize(model, [tokens(), tokens()[::-1]], settings), accelerator

    float_graph = quantize.float_graph
    return run


def test_the_work_moves_to_the_device_one_block_at_a_time(quantized):
    (on_host, unused), (on_device, shallow), (_, deep) = quantized(1, "cpu"), quantized(1, DEVICE), quantized(2, DEVICE)

    assert not unused.kinds
    assert {"_softmax", "_softmax_backward_data", "linalg_cholesky_ex", "round_"} <= shallow.kinds
    assert 0 < deep.peak < 1.1 * shallow.peak
    assert on_device.spared == on_host.spared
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
