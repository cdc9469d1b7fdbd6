"""Random programs, run on an arena whose bytes say which tensor they belong to."""

from types import SimpleNamespace

import numpy as np

from requant.targets.ethos_u.deploy.arena import lay_out
from requant.targets.ethos_u.deploy.steps import Operation, Tensor
from requant.targets.ethos_u.stream.program import Placement, StreamProgram


def tensors(random, most):
    return [Tensor((int(size),), np.dtype(np.int8)) for size in random.integers(1, 70, random.integers(1, most + 1))]


def stream(random, inputs, outputs):
    """Its inputs and its outputs each lie apart, but one may take another's bytes."""
    sides = []
    for side in inputs, outputs:
        starts = np.cumsum([16 * (random.integers(3) + -(-x.nbytes // 16)) for x in side]).tolist()
        sides.append(
            {
                str(n): Placement(at - -(-x.nbytes // 16) * 16, x.shape, 1)
                for n, (x, at) in enumerate(zip(side, starts, strict=True))
            }
        )
    size = max(x.offset + x.shape[0] for side in sides for x in side.values()) + int(random.integers(40))
    ports = ([SimpleNamespace(name=name) for name in side] for side in sides)
    graph = SimpleNamespace(**dict(zip(("inputs", "outputs"), ports, strict=True)))
    return Operation("Stream", inputs, outputs, {"graph": graph, "program": StreamProgram(b"", b"", size, 0, *sides)})


def program(random, steps):
    known, operations = tensors(random, 3), []
    inputs = list(known)
    for _ in range(steps):
        reads, writes = [known[n] for n in random.integers(len(known), size=random.integers(1, 4))], tensors(random, 2)
        operations.append(stream(random, reads, writes) if random.random() < 0.6 else Operation("Add", reads, writes))
        known += writes
    return SimpleNamespace(
        inputs=inputs, outputs=[known[-1], known[random.integers(len(known))]], operations=operations
    )


def test_no_tensor_is_overwritten_before_its_last_reader():
    for seed in range(200):
        random = np.random.default_rng(seed)
        entry = program(random, random.integers(1, 6))
        layout, originals = lay_out(entry), iter(entry.operations)
        arena = np.full(layout.size, None)

        def at(x, arena=arena, layout=layout):
            assert layout.offset(x) % 16 == 0 and layout.offset(x) + x.nbytes <= layout.size
            return arena[layout.offset(x) : layout.offset(x) + x.nbytes]

        for x in entry.inputs:
            at(x)[:] = x
        for operation in layout.operations:
            if operation.kind != "Stream":
                assert not any(np.shares_memory(at(x), at(y)) for x in operation.inputs for y in operation.outputs)
            if operation.kind == "Copy":
                at(operation.outputs[0])[:] = at(operation.inputs[0])
                continue
            original = next(originals)
            assert [set(at(x)) for x in operation.inputs] == [{x} for x in original.inputs]
            if stream := operation.attributes.get("program"):
                slots = [x.offset for x in (*stream.inputs.values(), *stream.outputs.values())]
                assert [*map(layout.offset, (*operation.inputs, *operation.outputs))] == slots
                arena[: stream.arena_size] = None
            for x, value in zip(operation.outputs, original.outputs, strict=True):
                at(x)[:] = value
        assert [set(at(x)) for x in entry.outputs] == [{x} for x in entry.outputs]


def test_a_lookup_writes_into_the_stream_that_reads_it():
    random = np.random.default_rng(0)
    ids, rows, scores = ([Tensor((size,), np.dtype(np.int8))] for size in (8, 64, 4))
    operations = Operation("Gather", ids, rows), stream(random, rows, scores)
    layout = lay_out(SimpleNamespace(inputs=ids, outputs=scores, operations=operations))
    assert [x.kind for x in layout.operations] == ["Gather", "Stream"]
