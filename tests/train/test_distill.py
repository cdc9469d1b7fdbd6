"""Distillation, on graphs and through `compile`."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch import distributed, nn

import requant
from requant.data.dataset import Dataset
from requant.data.training import TrainingSet
from requant.frontends.torch import capture
from requant.ir import Role
from requant.ir.evaluate import Interpreter
from requant.ranks import Ranks
from requant.train import Distiller, distill
from requant.train.augment import augmentations
from requant.train.weights import Weights
from tests.support.device import DEVICE, Accelerator
from tests.support.small_models import contents, draws, linear, mlp, module, seeded, sqnr

pytestmark = pytest.mark.filterwarnings("ignore::requant.AccuracyWarning")
SHORT = 0.15


def halved(model):
    """A copy without the smaller half of each weight."""
    student = copy.deepcopy(model)
    for weight in (x.data for x in student.parameters() if x.ndim > 1):
        weight[weight.abs() < weight.abs().median()] = 0
    return student


def lesson(model, samples):
    """A distiller for `model`, and the graph of its pruned copy."""
    teacher, student = (capture(x, (samples[0],), {}) for x in (model, halved(model)))
    name = teacher.signature.inputs[0].name
    feeds = Dataset(lambda: (x if x is requant.RESET else {name: x} for x in samples), bool(teacher.graph.state))
    return Distiller(teacher.graph, TrainingSet.of(feeds, None, None, 1), teacher.signature, "fast"), student.graph


def closeness(graph, distiller):
    ours, theirs = (list(Interpreter(x).stream(distiller.training.held)) for x in (graph, distiller.teacher))
    return sqnr([x["output"] for x in theirs], [x["output"] for x in ours])


def weights_of(graph):
    return np.concatenate([node.inputs[1].data.ravel() for node in graph.operations if node.op.role is Role.WEIGHTED])


@pytest.fixture(scope="module")
def pruned():
    distiller, student = lesson(mlp(), draws(96, 1, 6))
    return distiller, student, distiller.run(student, share=SHORT)


def test_a_pruned_student_recovers_and_keeps_its_zeros(pruned):
    distiller, student, trained = pruned
    assert closeness(trained, distiller) > closeness(student, distiller) + 3
    np.testing.assert_array_equal(weights_of(trained) == 0, weights_of(student) == 0)


def test_a_sigmoid_is_also_compared_by_its_logits():
    distiller, student = lesson(nn.Sequential(mlp(), nn.Sigmoid()).eval(), draws(48, 1, 6))
    assert [term.binary for term in distill.Lesson(distiller, Weights(student)).imitation.terms] == [False, True]
    assert closeness(distiller.run(student, share=SHORT), distiller) > closeness(student, distiller) + 2


def test_a_run_that_loses_on_held_out_samples_is_dropped(pruned, monkeypatch):
    distiller, student, _ = pruned
    monkeypatch.setattr(distill, "_RATE", 1e3)
    monkeypatch.setattr(distill, "_HIGHEST_RATE", 1e3)
    assert distiller.run(student, share=0) is student
    assert distiller.run(distiller.teacher) is distiller.teacher


def test_two_ranks_train_what_one_does(pruned, monkeypatch):
    distiller, student, alone = pruned
    store, own = distributed.HashStore(), threading.local()
    monkeypatch.setattr(Ranks, "join", lambda _: own.ranks)

    def rank(index):
        options = distributed.ProcessGroupGloo._Options()
        options._devices = [distributed.ProcessGroupGloo.create_device(hostname="127.0.0.1")]
        options._timeout = timedelta(seconds=60)
        own.ranks = Ranks(index, 2, distributed.ProcessGroupGloo(store, index, 2, options))
        return weights_of(distiller.run(student, share=SHORT))

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(rank, range(2))
    np.testing.assert_array_equal(first, second)
    np.testing.assert_allclose(first, weights_of(alone), atol=1e-3)


def test_training_stays_on_the_device(monkeypatch):
    monkeypatch.setattr(distill, "_FEWEST_STEPS", 4)
    layers = seeded(lambda: nn.Sequential(nn.Conv1d(2, 4, 3), nn.GELU(), nn.Flatten(), nn.Linear(24, 3), nn.Softmax(1)))
    distiller, student = lesson(layers, draws(16, 1, 2, 8))
    with Accelerator() as accelerator:
        trained = replace(distiller, device=DEVICE).run(student, share=0)
    assert {"convolution_backward", "gelu_backward"} <= accelerator.kinds
    assert trained is not student
    np.testing.assert_allclose(weights_of(trained), weights_of(distiller.run(student, share=0)), atol=1e-5)


def test_gradients_go_back_through_state():
    def forward(self, x):
        before = self.memory.clone()
        self.memory.copy_((0.5 * self.memory + self.mix(x)).tanh())
        return self.head(before)

    model = module(forward, mix=linear(6, 8), head=linear(8, 4, 1), memory=torch.zeros(1, 8))
    distiller, student = lesson(model, [*draws(40, 1, 6), requant.RESET, *draws(40, 1, 6, seed=2)])
    trained = distiller.run(student, share=0)
    assert closeness(trained, distiller) > closeness(student, distiller) + 0.5
    assert (weights_of(trained) != weights_of(student))[weights_of(student) != 0].all()


def test_augmentation_keeps_ids_valid_and_masks_whole():
    model = module(lambda self, ids, mask, x: self.table(ids).sum(2) * mask + x, table=nn.Embedding(50, 2))
    masks = (torch.arange(12) < torch.arange(4, 12).repeat(4)[:, None])[:, None]
    batch = {"ids": seeded(lambda: torch.randint(1, 50, (32, 1, 12))) * masks, "mask": masks}
    batch["x"] = seeded(lambda: torch.rand(32, 1, 12))
    feeds = [{name: x[index] for name, x in batch.items()} for index in range(32)]
    kinds = augmentations(capture(model, tuple(feeds[0].values()), {}).graph, feeds)
    assert list(kinds) == ["mixing", "shifts", "distortions"]
    other = {name: x.roll(3, 0) for name, x in batch.items()}
    for augment in kinds.values():
        new = augment(batch, other, other, torch.Generator().manual_seed(0))
        assert torch.equal(new["mask"], masks) and torch.equal(new["ids"] > 0, masks)
        assert not torch.equal(new["ids"], batch["ids"]) and not torch.equal(new["x"], batch["x"])
        assert new["x"].min() >= 0 and new["x"].max() <= 1


def compiled(samples, **options):
    return requant.compile(mlp(), samples, "tosa", precision="a8w4", effort="fast", **options)


def test_training_through_the_rounding_gains_and_repeats(tmp_path):
    samples, unseen = draws(128, 1, 6), torch.cat(draws(256, 1, 6, seed=2))
    state = torch.get_rng_state()
    with torch.inference_mode():
        plain, trained = compiled(samples), compiled(samples, training=samples)
    assert torch.equal(state, torch.get_rng_state())
    assert sqnr(mlp()(unseen), trained(unseen)) > sqnr(mlp()(unseen), plain(unseen)) + 1
    trained.save(tmp_path / "first")
    compiled(samples, training=samples, recipe=tmp_path / "first").save(tmp_path / "again")
    assert contents(tmp_path / "first")["model.tosa"] == contents(tmp_path / "again")["model.tosa"]
    with pytest.raises(requant.Error, match="made with training samples"):
        compiled(samples, recipe=tmp_path / "first")


def test_a_loss_follows_the_labels():
    samples, unseen = draws(128, 1, 6), torch.cat(draws(256, 1, 6, seed=2))
    labelled = [(x, int(x[0, :4].argmax())) for x in samples]
    programs = compiled(samples), compiled(samples, training=labelled, loss=nn.functional.cross_entropy)
    before, after = ((program(unseen).argmax(1) == unseen[:, :4].argmax(1)).float().mean() for program in programs)
    assert after > before + 0.2
    with pytest.raises(requant.Error, match="loss raised ZeroDivisionError"):
        compiled(samples, training=labelled, loss=lambda output, label: 1 / 0)
    with pytest.raises(requant.Error, match="no tensor with a gradient"):
        compiled(samples, training=labelled, loss=lambda output, label: (output.argmax(1) != label).float())
