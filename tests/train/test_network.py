"""The batched executor gives what the interpreter gives for each sample, and gradients pass its rounding."""

import pytest
import torch
from torch import nn

from requant.frontends.torch import capture
from requant.ir.evaluate import Interpreter
from requant.options import Options
from requant.quantize.materialize import materialize
from requant.simplify import simplify
from requant.train.network import Network
from requant.train.weights import Weights
from tests.support.compiling import plan_of
from tests.support.small_models import module, seeded, sqnr


def forward(self, picture, ids, keep):
    maps = nn.functional.max_pool2d(self.conv(picture).relu(), 2).flatten(2).transpose(1, 2)
    tokens = self.norm(torch.cat([maps, self.embedding(ids)], 1))
    attended = nn.functional.scaled_dot_product_attention(self.query(tokens), tokens, tokens, keep[:, None])
    return self.head(nn.functional.gelu(attended).mean(1)), attended.relu().sqrt()


@pytest.fixture(scope="module")
def case():
    def parts():
        conv, embedding, norm = nn.Conv2d(2, 8, 3, padding=1), nn.Embedding(10, 8), nn.LayerNorm(8)
        return module(forward, conv=conv, embedding=embedding, norm=norm, query=nn.Linear(8, 8), head=nn.Linear(8, 3))

    model = seeded(parts)
    model.norm.weight.data, model.norm.bias.data = torch.linspace(0.5, 2, 8), torch.linspace(-1, 1, 8)
    samples = seeded(
        lambda: [(torch.randn(1, 2, 4, 4), torch.randint(10, (1, 3)), torch.rand(1, 7) < 0.8) for _ in range(6)]
    )
    graph = capture(model, samples[0], {}).graph
    feeds = [dict(zip(graph.inputs, sample, strict=True)) for sample in samples]
    plan = plan_of(graph, feeds, Options(target="tosa", precision="a8w4"))
    return plan, feeds, {name: torch.stack([feed[name] for feed in feeds]) for name in graph.inputs}


@pytest.mark.parametrize("rounds", [False, True])
def test_a_batch_gives_each_sample_s_outputs(case, rounds):
    plan, feeds, batch = case
    weights = Weights(plan.graph, plan if rounds else None, tables=True)
    values = Network(weights.running)(batch, weights.bound({slot: weights.start(slot) for slot in weights.slots}))
    expected = list(Interpreter(materialize(plan) if rounds else plan.graph).stream(feeds))
    for name, node in weights.running.outputs.items():
        assert sqnr(torch.stack([outputs[name] for outputs in expected]), values[node]) > 60


def test_finite_gradients_reach_every_weight_through_the_rounding(case):
    plan, _, batch = case
    weights = Weights(plan.graph, plan, tables=True)
    parameters = {slot: weights.start(slot).requires_grad_() for slot in weights.slots}
    values = Network(weights.running)(batch, weights.bound(parameters))
    sum(values[node].sum() for node in weights.running.results).backward()
    assert {slot.index for slot in parameters} == {0, 1, 2}
    assert all(x.grad.isfinite().all() and x.grad.any() for x in parameters.values())


def test_using_memory_again_changes_no_value_and_no_gradient():
    def forward(self, x):
        y = self.first(x).relu()
        return self.last((self.second(y).clamp(-0.2, 0.3) + y).relu().mean((2, 3)))

    layers = seeded(lambda: {"first": nn.Conv2d(3, 4, 3), "second": nn.Conv2d(4, 4, 1), "last": nn.Linear(4, 2)})
    x = seeded(lambda: torch.randn(5, 1, 3, 6, 6))
    graph = simplify(capture(module(forward, **layers), (x[0],), {}).graph)
    (output,), (name,), first = graph.outputs.values(), graph.inputs, graph.operations[0]
    found = []
    for kept in None, ():
        weight = torch.tensor(first.inputs[1].data, requires_grad=True)
        values = Network(graph)({name: x}, {(first.name, 1): weight}, kept)
        found.append((values[output], *torch.autograd.grad(values[output].square().sum(), weight)))
    assert list(values) == [output] and all(map(torch.equal, *found))
