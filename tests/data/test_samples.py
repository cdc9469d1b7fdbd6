import gc
import weakref
from collections import UserDict

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import requant
from requant.data.example import example_for
from requant.data.samples import Feeder, Source
from requant.frontends.torch import capture
from tests.support.small_models import draws, linear, mlp, module, seeded

ROWS = torch.cat(draws(10, 1, 6))
LABELS = torch.arange(10)


def feeder_for(model, example, state=None):
    call = example_for(model, example, explicit=True)
    captured = capture(model, call.args, call.kwargs, state=state or {}, dynamic_shapes=None)
    return Feeder(captured.graph, captured.signature, call)


@pytest.fixture(scope="module")
def single():
    return feeder_for(mlp(), ROWS[:1])


def feeds(feeder, samples):
    return list(feeder.dataset(Source(samples, "calibration")))


def overwritten():
    buffer = torch.empty(1, 6)
    for row in ROWS:
        yield buffer.copy_(row)


FORMS = {
    "tensors": lambda: list(ROWS.split(1)),
    "tuples": lambda: [(row,) for row in ROWS.split(1)],
    "dicts": lambda: [UserDict(input=row, label=3) for row in ROWS.split(1)],
    "float64 arrays": lambda: [row.double().numpy() for row in ROWS.split(1)],
    "big-endian arrays": lambda: [row.numpy().astype(">f4") for row in ROWS.split(1)],
    "gradients": lambda: list((ROWS.clone().requires_grad_() * 1).split(1)),
    "a generator that reuses its tensor": overwritten,
    "a ragged loader with labels": lambda: DataLoader(TensorDataset(ROWS, LABELS), batch_size=4),
    "a data set": lambda: TensorDataset(ROWS, LABELS),
    "one stacked tensor": lambda: ROWS,
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_the_same_data_gives_the_same_feeds(single, form):
    made = feeds(single, FORMS[form]())
    assert all(feed["input"].shape == (1, 6) and feed["input"].dtype is torch.float32 for feed in made)
    assert torch.equal(torch.cat([feed["input"] for feed in made]), ROWS)


def test_rows_are_regrouped_and_the_last_are_repeated():
    made = feeds(feeder_for(mlp(), ROWS[:4]), list(ROWS.split(3)))
    assert torch.equal(torch.stack([feed["input"] for feed in made]), ROWS[[*range(10), 8, 9]].view(3, 4, 6))


def test_a_shuffling_loader_repeats_its_first_order_even_after_a_partial_pass(single):
    samples = single.dataset(Source(DataLoader(TensorDataset(ROWS), shuffle=True), "calibration"))
    opening = next(iter(samples))["input"]
    first, second = (torch.cat([feed["input"] for feed in samples]) for _ in range(2))
    assert torch.equal(first, second) and torch.equal(first[:1], opening)
    assert torch.equal(first.sort(0).values, ROWS.sort(0).values)


def test_a_stream_is_read_lazily_and_not_held_in_memory(single):
    made = []

    def stream():
        for row in ROWS.split(1):
            made.append(weakref.ref(sample := row.clone()))
            yield sample
            yield requant.RESET

    samples = single.dataset(Source(stream(), "calibration"))
    assert len(made) == 1
    kept = [weakref.ref(feed["input"]) for feed in samples if feed is not requant.RESET]
    gc.collect()
    assert sum(ref() is not None for ref in made + kept) <= 1
    assert [feed is requant.RESET for feed in samples] == [False, True] * 10


@pytest.mark.parametrize(
    ("forward", "count"),
    [
        (lambda self, x: x, 1),
        (lambda self, x, mask=None: x, 1),
        (lambda self, x, y: x, 2),
        (lambda self, *x: x, 2),
        (lambda self, x, *, k=1: x, 1),
    ],
)
def test_a_label_is_dropped_unless_forward_needs_it(forward, count):
    call = example_for(module(forward), (ROWS, LABELS), explicit=False)
    assert len(call.args) == count
    assert bool(call.notes) == (count == 1)


@pytest.mark.parametrize(
    ("forward", "last", "count"),
    [
        (lambda self, x, mask=None: x, ROWS > 0, 2),
        (lambda self, x, mask=None: x, torch.zeros(10, 6).masked_fill(ROWS > 0, -torch.inf), 2),
        (lambda self, x, h=None: x, ROWS[:, :4], 2),
        (lambda self, x, k=1: x, 3, 2),
        (lambda self, x, mask=None: x, 3, 1),
        (lambda self, x, mask=None: x if mask is None else x * mask, LABELS % 2, 1),  # It cannot run with them.
        (lambda self, x, mask=None: x, LABELS % 2, None),
        (lambda self, x, mask=None: x, ROWS[:, :3], None),
        (lambda self, x, mask=None: x, torch.eye(4)[LABELS % 4], None),
        (lambda self, x, lengths=None: x, LABELS, None),
        (lambda self, x, gain=None: x, ROWS[:, :1].numpy(), None),
    ],
)
def test_an_optional_parameter_gets_nothing_that_could_be_a_label(forward, last, count):
    if count is None:
        with pytest.raises(requant.Error, match=r"could be a label.*example="):
            example_for(module(forward), (ROWS, last), explicit=False)
    else:
        assert len(example_for(module(forward), (ROWS, last), explicit=False).args) == count
    assert len(example_for(module(forward), (ROWS, last), explicit=True).args) == 2


def test_an_example_keeps_a_label_out_of_an_optional_parameter():
    feeder = feeder_for(module(lambda self, x, gain=None: self.fc(x), fc=linear()), ROWS[:1])
    assert [list(feed) for feed in feeds(feeder, [(ROWS[:1], LABELS[:1])])] == [["x"]]


def test_bytes_become_floats_only_for_a_model_that_needs_floats():
    pixels = np.arange(6, dtype=np.uint8)[None]
    assert example_for(mlp(), pixels, explicit=False).args[0].dtype is torch.float32
    assert example_for(module(lambda self, x: x.float() / 255), pixels, explicit=False).args[0].dtype is torch.uint8
    assert example_for(mlp(), pixels.astype(int), explicit=False).args[0].dtype is torch.float32
    assert example_for(torch.nn.Embedding(6, 2), pixels.astype(int), explicit=False).args[0].dtype is torch.int64
    wraps = module(lambda self, x: (x - 128) / 128)
    with pytest.raises(requant.Error, match="example="):
        example_for(wraps, pixels, explicit=False)


def test_samples_may_leave_out_state_that_the_example_starts():
    model = module(lambda self, x, h: (self.fc(x) + h).tanh(), fc=linear())
    feeder = feeder_for(model, (ROWS[:1], torch.ones(1, 4)), {"h": 0})
    made = feeds(feeder, [ROWS[:3]])
    assert len(made) == 3 and all(torch.equal(feed["h"], torch.ones(1, 4)) for feed in made)


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (torch.zeros(1, 7), r"sample 2 .*\[1, 7\].*\[1, 6\]"),
        (torch.zeros(0, 6), r"sample 2 .*\[0, 6\]"),
        (torch.full((3, 6), torch.nan), "sample 2 .*NaN"),
        (np.full((1, 6), 1e300), "sample 2 .*infinity"),
        ("text", "sample 2 .*str"),
        ((), "sample 2 .*lacks input"),
    ],
)
def test_a_bad_sample_is_named_by_the_users_own_index(single, bad, message):
    with pytest.raises(requant.Error, match=message):
        feeds(single, [ROWS[:4], ROWS[4:], bad])


def test_channels_are_not_taken_for_a_batch():
    feeder = feeder_for(torch.nn.Conv1d(3, 5, 1).eval(), torch.zeros(3, 8))
    with pytest.raises(requant.Error, match=r"sample 0 .*\[6, 8\]"):
        feeds(feeder, [torch.zeros(6, 8)])


@pytest.mark.parametrize("samples", [[], iter(()), [requant.RESET]])
def test_empty_data_is_refused(samples):
    with pytest.raises(requant.Error, match="calibration data is empty"):
        Source(samples, "calibration")


@pytest.mark.parametrize("samples", [{"x": ROWS}, "data.npy", 3])
def test_what_is_no_iterable_of_samples_is_refused(samples):
    with pytest.raises(requant.Error, match="iterable of samples"):
        Source(samples, "calibration")


def normalized_cnn():
    return seeded(lambda: torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4)))


@pytest.mark.parametrize("form", [lambda x: x, lambda x: x.double().numpy(), lambda x: TensorDataset(x, x[:, 0, 0, 0])])
def test_a_stack_or_a_data_set_gets_the_batch_axis_that_the_model_needs(form):
    stack = torch.stack(draws(6, 3, 5, 6))
    clean, given = (
        requant.compile(normalized_cnn(), data, "tosa", effort="fast") for data in (stack.split(1), form(stack))
    )
    assert torch.equal(given(stack), clean(stack))


@pytest.mark.parametrize("shape", [(1, 5, 6, 3), (5, 6, 3)])
def test_samples_with_their_channels_last_are_named(shape):
    with pytest.raises(requant.Error, match=r"NHWC.*movedim"):
        requant.compile(normalized_cnn(), draws(2, *shape), "tosa")


class Masked(torch.nn.Module):
    def forward(self, x, attention_mask=None, labels=None):
        return x if attention_mask is None else x * attention_mask


class MaskedWithOptions(Masked):
    def forward(self, x, attention_mask=None, **options):
        return super().forward(x, attention_mask)


@pytest.mark.parametrize("model", [Masked(), MaskedWithOptions()])
@pytest.mark.parametrize("key", ["attention_masks", "Attention_Mask", "attention-mask"])
def test_a_key_that_nearly_names_a_missing_parameter_is_refused(model, key):
    with pytest.raises(requant.Error, match=f"has {key}, .* lacks attention_mask,"):
        requant.compile(model, [{"x": ROWS, key: ROWS}], target="cpu")


def test_other_keys_are_dropped():
    unrelated = dict.fromkeys(("x", "label", "idx", "special_tokens_mask"), ROWS)
    assert list(example_for(Masked(), unrelated, explicit=False).kwargs) == ["x"]
    both = dict.fromkeys(("x", "attention_mask", "attention_masks"), ROWS)
    assert list(example_for(Masked(), both, explicit=False).kwargs) == ["x", "attention_mask"]


def test_an_example_may_pass_any_key_to_kwargs():
    sample = dict.fromkeys(("x", "attention_masks"), ROWS)
    assert example_for(MaskedWithOptions(), sample, explicit=True).kwargs.keys() == sample.keys()
