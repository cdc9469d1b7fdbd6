"""`compile` on a device, and on several ranks."""

from contextlib import ExitStack

import numpy as np
import pytest
import torch

import requant
from requant import request
from tests.support.device import DEVICE, Accelerator
from tests.support.programs import encoder, sentences
from tests.support.ranks import on_two_ranks
from tests.support.small_models import cnn, detector_with_memory, draws

RANK = """
import sys, datetime, pytest, torch
from requant import ranks
from tests.quantize.test_executors import programs

def save(name, program):
    program.save(f"{sys.argv[1]}/{name}-{ranks.rank()}")

gather, shared = ranks.Ranks.gather, set()
ranks.Ranks.gather = lambda self, own: shared.add(self.count) or gather(self, own)
save("state", programs["state"]())
torch.distributed.init_process_group("gloo")  # From here on, the caller has a group.
save("cnn", programs["cnn"]())
assert shared == {2}

ranks._TIMEOUT = datetime.timedelta(seconds=0.2)
if ranks.rank() == 0:
    with pytest.warns(UserWarning, match="Rank 0 compiles alone"):
        save("lone", programs["cnn"]())
torch.distributed.barrier()
"""


def sequences():
    """Of unlike lengths and levels, so that a sequence which is cut or mixed with another gives other ranges."""
    frames = draws(18, 1, 6)
    return [*frames[:9], requant.RESET, *(3 * x for x in frames[9:13]), requant.RESET, *frames[13:]]


programs = {
    "cnn": lambda: requant.compile(cnn(), draws(16, 1, 3, 8, 8), "cpu", precision="a8w8", quantized_io=True),
    "state": lambda: requant.compile(detector_with_memory(), sequences(), "cpu", precision="a8w8", quantized_io=True),
}


def test_two_ranks_give_what_one_process_gives_and_a_lone_rank_does_not_hang(tmp_path):
    on_two_ranks(RANK, tmp_path)

    def program(name):
        return np.frombuffer((tmp_path / name / "model.onnx").read_bytes(), np.uint8)

    for name, make in programs.items():
        make().save(tmp_path / name)
        np.testing.assert_array_equal(program(f"{name}-0"), program(f"{name}-1"))
        ours, theirs = (requant.load(tmp_path / x)._runner.manifest for x in (name, f"{name}-0"))
        assert ours.graphs == theirs.graphs  # Ranges merge exactly.
        # Hessians are summed in another order, which may move a few codes and biases.
        assert (program(name) != program(f"{name}-0")).mean() < 0.01
    np.testing.assert_array_equal(program("lone-0"), program("cnn"))


@pytest.mark.parametrize(
    ("model", "samples"), [(cnn, draws(8, 1, 3, 8, 8)), (detector_with_memory, sequences()), (encoder, sentences()[:4])]
)
def test_compile_calibrates_and_rounds_on_the_device(model, samples, monkeypatch):
    on_host = requant.compile(model(), samples, "cpu", precision="a8w8")
    accelerator, capture = Accelerator(), request.Request.capture
    with ExitStack() as stack:
        # Tracing takes no other mode beside its own, so the device appears once the model is captured.
        monkeypatch.setattr(request, "checked_device", torch.device)
        monkeypatch.setattr(request.Request, "capture", lambda x: (capture(x), stack.enter_context(accelerator))[0])
        on_device = requant.compile(model(), samples, "cpu", precision="a8w8", device=DEVICE)
    assert {"amax", "linalg_cholesky_ex", "round_"} <= accelerator.kinds
    assert on_device._runner.files == on_host._runner.files
