"""A simulated device that is as strict as a GPU about where tensors are."""

import weakref

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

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
