"""Integer graphs written by hand, and random integers to run them on."""

import numpy as np

from requant.ir import Builder, Stage, Type
from requant.targets.tosa import dialect as tosa
from requant.targets.tosa.dialect import I8, I16, I32, I48


def integers(random, shape, dtype):
    """Any values of the type, with its two ends common."""
    low, high = dtype.bounds
    spread = (high - low) // 8
    return random.integers(low - spread, high + spread, shape, endpoint=True).clip(low, high).astype(dtype.numpy)


def samples(graph, count, seed=0):
    random = np.random.default_rng(seed)
    return {name: integers(random, (count, *node.shape), node.dtype) for name, node in graph.inputs.items()}


def one_by_one(batch):
    return [dict(zip(batch, arrays, strict=True)) for arrays in zip(*batch.values(), strict=True)]


def assert_same(actual, expected):
    assert list(actual) == list(expected)
    for name in expected:
        np.testing.assert_array_equal(actual[name], expected[name], name, strict=True)


class Net(Builder):
    """Layers with random weights, scaled so that results neither vanish nor all saturate."""

    def __init__(self, seed=0):
        super().__init__(Stage.INTEGER)
        self.random = np.random.default_rng(seed)

    def tensor(self, name, shape, dtype=I8):
        return self.input(name, Type(shape, dtype))

    def conv(self, x, channels, kernel=3, stride=1, dilation=1, depthwise=False):
        narrow, inputs = x.dtype is I8, x.shape[3]
        reach = (kernel - 1) * dilation
        bottom, right = (reach // 2 + -(size + reach // 2 * 2 - reach - 1) % stride for size in x.shape[1:3])
        op = (tosa.DepthwiseConv2d if depthwise else tosa.Conv2d)(
            (reach // 2, bottom, reach // 2, right), (stride, stride), (dilation, dilation), -7 if narrow else 0
        )
        shape = (kernel, kernel, inputs, channels // inputs) if depthwise else (channels, kernel, kernel, inputs)
        weight = self.constant(self.random.integers(-127, 128, shape, np.int8))
        bias = self.constant(self.random.integers(-5000, 5000, channels), dtype=I32 if narrow else I48)
        bits = 30 if narrow else 14
        shift = bits + 7 + (kernel * kernel * (1 if depthwise else inputs)).bit_length() // 2
        multipliers = tuple(self.random.integers(2**bits, 2 ** (bits + 1), channels).tolist())
        rescale = tosa.Rescale(x.dtype, multipliers, (shift,) * channels, 0, 3 if narrow else 0, scale32=narrow)
        return self.add(rescale, self.add(op, x, weight, bias))

    def sum(self, a, b):
        """The larger factor is the chip's own, 2^19 or 2^14: Vela miscompiles other unequal ones."""
        shift = 11 if a.dtype is I8 else 16
        wide = [self.add(tosa.Rescale(I32, (2**30,), (shift + index,)), x) for index, x in enumerate((a, b))]
        return self.add(tosa.Rescale(a.dtype, (2**30 + 12345,), (61 - shift,)), self.add(tosa.Binary("ADD"), *wide))

    def table(self, x):
        if x.dtype is I8:
            return self.add(tosa.Table(), x, self.constant(integers(self.random, 256, I8)))
        entries = self.constant(np.round(32000 * np.sin(np.arange(513) / 40)), dtype=I16)
        return self.add(tosa.Rescale(I16, (2**30,), (37,)), self.add(tosa.Table(), x, entries))


def small_cnn(dtype=I8):
    """Two inputs and two outputs, all of different sizes."""
    net = Net()
    image, offset = net.tensor("image", (1, 12, 12, 3), dtype), net.tensor("offset", (1, 1, 1, 8), dtype)
    net.at("stem", image.source)
    x = net.add(tosa.Clamp(0, 100), net.conv(image, 8, stride=2))
    net.at("block", image.source)
    x = net.sum(x, net.table(net.conv(net.conv(x, 16, depthwise=True), 8, kernel=1)))
    net.at("head", image.source)
    x = net.sum(x, offset)
    return net.finish({"pooled": net.add(tosa.MaxPool2d((3, 3), (2, 2)), x), "features": x})


def awkward_boundary():
    """Outputs that are inputs, constants, views and each other, under names that need quoting."""
    net = Net()
    net.tensor("unread", (3,))
    x, a = net.tensor("x", (1, 4, 4, 8)), net.tensor("a", (1,), I16)
    y = net.conv(x, 16)
    outputs = {
        "z": y,
        "again": y,
        'flat, "quoted" ]]>\n*/ é??/': net.add(tosa.Reshape((256,)), y),
        "constant": net.constant(np.arange(5), dtype=I32),
        "input": x,
        "scalar": net.add(tosa.Reshape(()), a),
    }
    return net.finish(outputs)
