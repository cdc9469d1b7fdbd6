"""Compile, save and load, and run a folder with the vendors' tools alone."""

import json

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_leaves

import requant
from requant.targets.onnx.runtime import onnxruntime
from tests.support.reference_model import run_reference
from tests.support.small_models import module, seeded


def saved(folder, model, samples, target, **options):
    """The loaded program and its manifest."""
    options = {"precision": "a8w8", "effort": "fast", **options}
    requant.compile(model, samples, target=target, **options).save(folder)
    return requant.load(folder), json.loads((folder / "manifest.json").read_text())


def results(function, samples):
    with torch.no_grad():
        return [leaf for x in samples for leaf in tree_leaves(function(*x) if isinstance(x, tuple) else function(x))]


def identical(first, second, samples):
    return all(torch.equal(*pair) for pair in zip(results(first, samples), results(second, samples), strict=True))


def run_files(folder, inputs):
    """Every graph's outputs by name, from Arm's reference model and onnxruntime."""
    values, options = dict(inputs), onnxruntime().SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # Without VNNI, products would saturate.
    for graph in json.loads((folder / "manifest.json").read_text())["graphs"]:
        feed = {port["name"]: np.asarray(values[port["name"]]).astype(port["dtype"]) for port in graph["inputs"]}
        data, names = (folder / graph["file"]).read_bytes(), [port["name"] for port in graph["outputs"]]
        if graph["file"].endswith(".tosa"):
            values |= run_reference(data, [feed])[0]
        else:
            values |= zip(names, onnxruntime().InferenceSession(data, options).run(names, feed), strict=True)
    return values


def residual_net(blocks=4):
    """Each block is four times as wide inside as at its ends."""

    def block():
        layers = {"up": nn.Conv2d(4, 16, 3, padding=1), "norm": nn.BatchNorm2d(16), "down": nn.Conv2d(16, 4, 1)}
        return module(lambda self, x: self.act(x + self.down(self.norm(self.up(x)).relu())), act=nn.ReLU(), **layers)

    return seeded(lambda: nn.Sequential(*(block() for _ in range(blocks))))


def encoder(layers=2):
    """It takes ids and a mask, and looks up two embeddings."""

    def attend(self, x, mask):
        scores = (self.q(x) @ self.k(x).mT / 4).masked_fill(mask[:, None] == 0, -torch.inf)
        return self.norm(x + scores.softmax(-1) @ self.v(x))

    def forward(self, ids, mask):
        x = self.words(ids) + self.kinds(mask)
        for layer in self.layers:
            x = layer(x, mask)
        return self.head(x)

    def make():
        stack = (module(attend, norm=nn.LayerNorm(16), **{n: nn.Linear(16, 16) for n in "qkv"}) for _ in range(layers))
        tables = {"words": nn.Embedding(40, 16), "kinds": nn.Embedding(2, 16)}
        return module(forward, layers=nn.ModuleList(stack), head=nn.Linear(16, 5), **tables)

    return seeded(make)


def sentences(count=12):
    ids = seeded(lambda: torch.randint(40, (count, 1, 6)))
    return [(row, (torch.arange(6) < 3 + index % 4).long()[None]) for index, row in enumerate(ids)]
