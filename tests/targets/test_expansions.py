"""Scatters, pool indices, scans and ranks: each target's form against PyTorch, and the integer programs."""

import pytest
import torch
from torch.nn import functional as F  # noqa: N812

import requant
from requant import ops
from requant.codegen.checks import unsupported
from requant.errors import DataError, UnsupportedError
from requant.frontends.torch import capture
from requant.ir.evaluate import Interpreter
from requant.ir.verify import verify
from requant.precision import Precision
from requant.simplify import simplify
from requant.targets.registry import find_target
from tests.support.capturing import feed, operators
from tests.support.compiling import assert_close_when_compiled
from tests.support.small_models import module, seeded

REDUCTIONS = "sum", "prod", "amax", "amin", "mean"
FIXED = torch.tensor([4, 0, 4, 4, 2, 0, 4])


def apart(*shape):
    """Rounding cannot change their order."""
    count = torch.Size(shape).numel()
    return torch.linspace(-1, 2, count)[torch.randperm(count)].view(shape)


def draw_writes():
    return torch.randn(6, 8), torch.randn(7, 8), torch.randint(6, (7,)), torch.randint(6, (7, 8))


def writes(_, x, update, rows, each):
    spread = rows[:, None].expand(-1, 8)
    return [
        [x.scatter_reduce(0, at, update, kind, include_self=own) for at in (spread, each) for own in (True, False)]
        + [x.index_reduce(0, FIXED, update, kind) for _ in [0] if kind != "sum"]
        + [x.T.scatter_reduce(1, spread.T, update.T, kind), x.scatter_reduce(1, each[:4, :5], update, kind)]
        for kind in REDUCTIONS
    ] + [
        x.scatter(0, each, update),
        x.scatter(0, each[:, :3], 2.5),
        x.scatter(0, each, 0.5, reduce="multiply"),
        x.index_copy(0, rows, update),
        x.index_add(0, FIXED, update, alpha=2),
        x.new_zeros(6, 8).index_add(0, rows, update),
        x.index_put((rows, each[:, 0]), update[:, 0], accumulate=True),
        (x > 0).scatter(0, each, update > 0),
        x.long().scatter_add(0, each, each),
    ]


def pools(_, x):
    results = []
    for options in [(2, 2, 0), (3, 2, 1), (2, 3, 0), ((3, 2), 1, (1, 0))]:
        pooled, where = F.max_pool2d(x, *options, ceil_mode=True, return_indices=True)
        results += [where, torch.ops.aten.max_unpool2d(pooled.cumsum(3), where, x.shape[2:])]
    line, where = F.max_pool1d(x[0], 3, 2, 1, dilation=2, return_indices=True)
    results += [where, torch.zeros_like(x[0]).scatter(2, where, line)]
    volume, where = F.max_pool3d(x, 2, return_indices=True)
    return [*results, where, F.max_unpool3d(volume, where, 2, output_size=x.shape[1:])]


def scans_and_ranks(_, x):
    return [
        [x.cumprod(1), x.logcumsumexp(-1), x.cummax(0), x.cummin(2), (x * 3).long().cumprod(2)],
        [x.median(), x.median(1), x.median(2, keepdim=True), x.kthvalue(1, 0)[0], x.kthvalue(6, 1)[0]],
        [x.sort(dim=1, descending=True, stable=True)[1][:, 2], x.quantile(torch.tensor([0.3, 1.0]), 1)],
    ]


@pytest.mark.parametrize(
    ("forward", "draw"),
    [
        (writes, draw_writes),
        (pools, lambda: (torch.randn(2, 3, 7, 6).relu(),)),  # With ties.
        (scans_and_ranks, lambda: (torch.randn(3, 7, 4).relu(),)),
    ],
)
def test_every_form_is_pytorchs_and_runs_on_the_chip(forward, draw):
    args, model = seeded(draw), module(forward)
    captured = capture(model, args, {})
    simplified, expected = simplify(captured.graph), torch.utils._pytree.tree_leaves(model(*args))
    for target in map(find_target, ("ethos-u55-128", "ethos-u85-256", "htp-v75", "cpu")):
        verify(graph := target.legalize(simplified))
        assert unsupported(graph, dict.fromkeys(graph.nodes, Precision(16, 8)), target) == {}
        found = Interpreter(graph)(feed(captured, args))
        torch.testing.assert_close(list(found.values()), expected)


def test_unpooling_compares_only_within_windows():
    def forward(_, x):
        pooled, where = F.max_pool2d(x, 2, return_indices=True)
        return F.max_unpool2d(pooled * 2, where, 2)

    x = torch.ones(1, 4, 64, 64)
    graph = find_target("tosa").legalize(simplify(capture(module(forward), (x,), {}).graph))
    assert max(node.type.size for node in graph.nodes) == x.numel()


def mixed(_, x, update, rows, each, picture):
    pooled, where = F.max_pool2d(picture, 3, 2, 1, return_indices=True)
    return (
        x.scatter_reduce(0, rows[:, None].expand(-1, 8), update, "amax", include_self=False),
        x.scatter_reduce(0, each, update, "mean", include_self=False),
        x.index_copy(0, rows, update),
        where,
        F.max_unpool2d(-pooled, where, 3, 2, 1, output_size=(5, 6)),
        picture.median(2),
        picture.cummax(3),
        x.logcumsumexp(0),
        (each - 3) * 123_456_789 // 7,
    )


@pytest.mark.parametrize("target", ["ethos-u55-128", "ethos-u85-256", "cpu"])
def test_integer_programs(target):
    torch.manual_seed(0)
    assert_close_when_compiled(module(mixed), lambda: (*draw_writes(), apart(1, 2, 5, 6)), 50, target, "a16w8", 16)


def test_a_large_scatter_is_left_for_the_host():
    model = module(lambda _, at, update: update.new_zeros(1 << 16).index_add(0, at, update))
    samples = [(torch.randint(1 << 16, (2048,)), torch.randn(2048)) for _ in range(2)]
    with pytest.raises(UnsupportedError, match=r'(?s)Scatter: an NPU compares.*fallback="host"'):
        requant.compile(model, samples, "tosa")
    compiled = requant.compile(model, samples, "tosa", fallback="host", effort="fast")
    torch.testing.assert_close(compiled(*samples[0]), model(*samples[0]))
    with pytest.raises(DataError, match="An index of Scatter"):
        compiled(samples[0][0] - 1000, samples[0][1])


def test_inverses_run_on_the_host():
    def forward(_, a, b):
        return torch.linalg.inv(a) @ b, torch.linalg.solve(a, b[..., 0]), a.det(), torch.cholesky_solve(b, a)

    def draw():
        return torch.eye(3) + 0.1 * torch.randn(2, 3, 3), torch.randn(2, 3, 4)

    torch.manual_seed(0)
    assert operators(capture(module(forward), draw(), {}).graph, ops.Inverse)
    with pytest.raises(UnsupportedError, match="only a CPU inverts a matrix"):
        requant.compile(module(forward), [draw()], "tosa")
    assert_close_when_compiled(module(forward), draw, 50, "tosa", "a16w8", 16, fallback="host")


def test_each_row_has_its_own_indices():
    model = module(
        lambda _, x, at: (x.gather(1, at), x.gather(2, at.mT.reshape(2, 2, 2)), x.gather(0, at.flip(2) // 2))
    )

    def draw():
        return torch.randn(2, 3, 4), torch.randint(3, (2, 1, 4))

    torch.manual_seed(0)
    compiled = assert_close_when_compiled(model, draw, 70, "ethos-u85-256", "a16w8", 8)
    for outside in (-1, 3):
        with pytest.raises(DataError):
            compiled(draw()[0], torch.tensor([0, 1, outside, 0, 0, 0, 0, 0]).view(2, 1, 4))


def test_a_remainder_is_right_beside_a_tiny_divisor():
    x, y = torch.tensor([9.0, -0.01, 5.99, 7.0]), torch.tensor([0.004, 3.0, 2.0, -3.0])
    model = module(lambda _, x, y: ((x % y)[1:], x.fmod(y)[1:], x // y))
    compiled = requant.compile(model, [(x, y)], "tosa", precision="a16w8", effort="fast")
    for found, exact in zip(compiled(x, y), model(x, y), strict=True):
        torch.testing.assert_close(found[-3:], exact[-3:], atol=0.1, rtol=0)


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda _, x: x + torch.randn_like(x), "it draws random numbers"),
        (lambda _, x: F.gumbel_softmax(x), "it draws random numbers"),
        (lambda _, x: torch.linalg.matrix_norm(x, "nuc"), "it factorizes a matrix"),
    ],
)
def test_a_refusal_gives_the_reason_of_the_part_at_fault(forward, reason):
    with pytest.raises(UnsupportedError, match=reason):
        requant.compile(module(forward), [(torch.ones(3, 3),)], "tosa")


@pytest.mark.parametrize(("target", "options"), [("tosa", {"fallback": "host"}), ("cpu", {})])
def test_the_last_of_the_top_scores_is_not_below_itself(target, options):
    def forward(_, x):
        scores = x.tanh() * 3
        return (scores >= scores.topk(3)[0][:, -1:]).sum(1), scores == scores.sort()[0][:, 1:2]

    torch.manual_seed(0)
    assert_close_when_compiled(module(forward), lambda: (apart(2, 6),), 0, target, "a8w8", 16, **options)


def test_more_indices_than_one_transfer_counts():
    model = module(lambda _, x, at: (x.gather(1, at), x.T[at.flatten()]))
    sample = torch.randn(2, 50), torch.randint(50, (2, 33_000))
    compiled = requant.compile(model, [sample], "ethos-u85-256", precision="a8w8", effort="fast")
    torch.testing.assert_close(compiled.run(*sample, engine="stream"), model(*sample), atol=0.03, rtol=0)
