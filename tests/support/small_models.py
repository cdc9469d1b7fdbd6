"""Small seeded models and samples for tests of the public interface."""

import torch
from torch import nn
from torch.utils import _pytree as pytree


def seeded(make, seed=0):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        made = make()
    return made.eval() if isinstance(made, nn.Module) else made


def draws(count, *shape, seed=1):
    return list(seeded(lambda: torch.randn(count, *shape), seed))


def normal(*shapes):
    """A function that draws one sample."""
    return lambda: tuple(map(torch.randn, shapes))


def module(forward, **parts):
    """A module with this `forward`. Plain tensors among the parts are buffers."""
    made = type("Model", (nn.Module,), {"forward": forward})()
    for name, part in parts.items():
        if isinstance(part, nn.Module | nn.Parameter):
            setattr(made, name, part)
        else:
            made.register_buffer(name, part)
    return made.eval()


def mlp():
    return seeded(lambda: nn.Sequential(nn.Linear(6, 16), nn.ReLU(), nn.Linear(16, 4)))


def linear(inputs=6, outputs=4, seed=0):
    return seeded(lambda: nn.Linear(inputs, outputs), seed)


def cnn():
    def layers():
        convolutions = [nn.Conv2d(3, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, 8, 3, 2), nn.SiLU()]
        return nn.Sequential(*convolutions, nn.Conv2d(8, 8, 1), nn.ReLU(), nn.Flatten(), nn.Linear(72, 5))

    return seeded(layers)


def detector_with_memory():
    """It mutates a buffer, and joins large boxes and small scores in one output."""

    def forward(self, x):
        self.memory.copy_(0.5 * self.memory + self.mix(x))
        return torch.cat([self.boxes(self.memory) * 300, self.scores(self.memory).sigmoid()], 1)

    memory = torch.linspace(-1, 1, 8)[None]
    return module(forward, mix=linear(6, 8), boxes=linear(8, 4, 1), scores=linear(8, 3, 2), memory=memory)


def sqnr(expected, actual):
    expected, actual = (
        torch.cat([x.detach().double().ravel() for x in pytree.tree_leaves(y)]) for y in (expected, actual)
    )
    return float(10 * torch.log10(expected.square().sum() / (expected - actual).square().sum()))


def contents(folder):
    return {path.name: path.read_bytes() for path in sorted(folder.iterdir())}
