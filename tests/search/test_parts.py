import math
import random
from collections import OrderedDict

import numpy as np
import pytest
from torch import nn

from requant.frontends.torch import capture
from requant.options import Options
from requant.precision import Precision
from requant.quantize.materialize import materialize
from requant.recover.evaluator import Evaluator, Score
from requant.search.layers import NARROW, WIDE, Layers
from requant.search.recipe import NamedPrecisions, names_of, written
from requant.search.sensitivity import sensitivity
from requant.targets.registry import find_target
from tests.support.compiling import calibrated
from tests.support.small_models import cnn, draws, seeded


def test_the_margin_grows_with_the_spread_and_shrinks_with_the_count():
    def of(spread, count):
        noise = np.exp(spread * np.resize([-1.0, 1.0], (count, 1)))
        return Score(np.ones_like(noise), noise).margin

    assert of(0, 8) == 0 < of(0.2, 64) < of(0.2, 8) < 0.5 < of(1, 8)


@pytest.mark.parametrize("precision", ["a8w8", "a16w8", "a16w5"])
@pytest.mark.parametrize(
    "make", [cnn, lambda: seeded(lambda: nn.Sequential(nn.Flatten(2), nn.TransformerEncoderLayer(64, 4, 32)))]
)
def test_one_backward_pass_predicts_the_emulated_noise(make, precision):
    samples, target = draws(16, 1, 3, 8, 8), find_target("tosa")
    graph = capture(make(), (samples[0],), {}).graph
    feeds = [dict.fromkeys(graph.inputs, x) for x in samples]
    options = Options(target="tosa", precision=precision)
    candidate, uniform = calibrated(graph, feeds, options), Layers(target, options)
    plan = candidate.plan(uniform, target.scheme)
    found = sensitivity(candidate.graph, plan, materialize(plan), feeds, probes=2)
    predicted = -10 * math.log10(sum(found.operands.values()) + sum(found.weights.values()))
    assert predicted == pytest.approx(Evaluator(graph, feeds, target.scheme).score(candidate, uniform).sqnr, abs=2)


@pytest.mark.parametrize("seed", range(4))
def test_a_recipe_names_repeated_blocks_once_and_reads_back(seed):
    def block():
        return nn.Sequential(OrderedDict(up=nn.Linear(4, 8), gate=nn.Tanh(), down=nn.Linear(8, 4), end=nn.Tanh()))

    model = nn.Sequential(OrderedDict(blocks=nn.Sequential(*(block() for _ in range(8)))))
    graph, target = capture(model.eval(), (draws(1, 2, 4)[0],), {}).graph, find_target("tosa")
    layers = Layers(target, Options(target="tosa"))
    nodes = layers.open(graph)

    regular = {x: WIDE if x.source.module.endswith("down") and "3" not in x.source.module else NARROW for x in nodes}
    assert written(nodes, regular) == {"*": "a8w8", "blocks.*.down": "a16w8", "blocks.3.down": "a8w8"}
    chooser = random.Random(seed)
    mixed = {node: chooser.choice([NARROW, WIDE, Precision(8, 5)]) for node in nodes}
    for precisions in (regular, mixed):
        assert NamedPrecisions(layers, written(nodes, precisions)).of(graph).items() >= precisions.items()


def test_a_star_may_stand_for_the_first_number_alone():
    assert {"blocks.*.mlp.*", "blocks.*.mlp.0", "blocks.3.mlp.0"} <= set(names_of("blocks.3.mlp.0"))
