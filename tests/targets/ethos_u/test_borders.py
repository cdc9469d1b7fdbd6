"""Constant columns beside a picture go into its layer's biases."""

import random

import numpy as np

from requant import ops
from requant.ir import Builder, Stage, Type
from requant.ops import Window
from requant.targets.ethos_u.borders import fold_borders
from requant.targets.tosa.lower import lower
from tests.support.layers import U55, assert_same_results, checked_cycles, convolution


def bordered(shape, sides, window):
    """With a clamp, which must stay with the layer."""
    batch, height, width, channels = shape
    layer = convolution((batch, height, width + sum(sides), channels), 4, window).outputs["y"]
    builder, encoding = Builder(Stage.QUANTIZED), layer.inputs[0].encoding
    codes = np.random.default_rng(0).integers(-128, 128, (sum(sides), channels))
    before, after = (
        [builder.constant(np.tile(side, (batch, height, 1, 1)), encoding)] if len(side) else []
        for side in np.split(codes, sides[:1])
    )
    x = builder.add(ops.Concat(2), *before, builder.input("x", Type(shape, encoding=encoding)), *after)
    y = builder.add(layer.op, x, *map(builder.copy, layer.inputs[1:]), encoding=layer.encoding)
    return builder.finish({"y": builder.add(ops.Clamp(low=-20 * y.encoding.scale), y, encoding=y.encoding)})


def test_any_border_keeps_its_integers():
    draw, folded = random.Random(0), 0
    for _ in range(40):
        window = Window((draw.randint(1, 3), draw.randint(1, 7)), (draw.randint(1, 2), draw.randint(1, 4)))
        sides = draw.choice([(0, 1), (1, 0), (1, 1), (2, 2), (3, 3), (2, 5)])
        graph = bordered((draw.randint(1, 2), 30, draw.choice([24, 36, 37]), 3), sides, window)
        pieces = fold_borders(graph)
        assert_same_results(lower(graph, U55.chip), lower(pieces, U55.chip))
        folded += pieces.outputs["y"].op == ops.Concat(2)
    assert folded >= 12


def test_the_picture_is_not_copied():
    graph = bordered((1, 64, 64, 3), (1, 1), Window((3, 3), (2, 2)))
    plain, folded = (checked_cycles(lower(each, U55.chip, 1), U55) for each in (graph, fold_borders(graph)))
    assert folded < 0.7 * plain
