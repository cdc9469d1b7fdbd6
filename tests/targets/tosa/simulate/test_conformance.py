"""Arm's own test generator, through the reader and both simulators, against Arm's reference model.

Set REQUANT_CONFORMANCE=all to run every case that the generator makes, instead of a few for each operator.
"""

import json
import os
import random
import re
import subprocess
import sys
from collections import defaultdict
from dataclasses import replace
from importlib.resources import files

import numpy as np
import pytest
from tosa_tools import tosa_serializer as ts

from requant.errors import DataError
from requant.ir import Constant, Graph
from requant.targets.tosa.deserialize import deserialize
from requant.targets.tosa.schema import OPERATORS, Block, Operator, TensorField, main_block
from requant.targets.tosa.serialize import serialize
from requant.targets.tosa.simulate import Simulator, simulator
from tests.support.integer_graphs import assert_same, one_by_one
from tests.support.reference_model import run_reference

EVERY_CASE = os.environ.get("REQUANT_CONFORMANCE") == "all"
CASES_PER_OPERATOR = 6

# Why the reader may refuse a case: booleans, and shifts of fewer than 32 bits.
OUTSIDE_THE_DIALECT = ("is not integers", "SHIFT does not take int8", "SHIFT does not take int16")

FEW = ["--test-selection-criteria", "default", "--maximum-tests", "12", "--max-conv-padding", "1"]


@pytest.fixture(scope="module")
def generated(tmp_path_factory):
    folder = tmp_path_factory.mktemp("conformance")
    library = next(file for file in (files("tosa_tools") / "tosa_reference_model").iterdir() if "generate" in file.name)
    command = [
        *(sys.executable, "-m", "tosa_tools.generator.tosa_verif_build_tests", "-o", folder),
        *("--tosa-version", "1.0.0", "--profile", "tosa-pro-int", "--test-type", "positive", "--seed", "1"),
        *("--extension", "tosa-ext-int16", "tosa-ext-doubleround", "--tensor-dim-range", "1,12"),
        *("--filter", f"^({'|'.join(OPERATORS).lower()})$", "--generate-lib-path", library),
        *([] if EVERY_CASE else FEW),
    ]
    subprocess.run(command, check=True, capture_output=True, cwd=folder)
    cases = defaultdict(list)
    for description in sorted(folder.glob("*/*/desc.json")):
        cases[re.sub(r"_\dx\d$", "", description.parts[-3]).upper()].append(description)
    return cases


def without_weight_zero_point(tosa):
    """The generator draws one at random, and the dialect's is 0."""
    data = bytearray(tosa)
    block = main_block(data)
    tensors = {tensor.text(TensorField.NAME): tensor for tensor in block.children(Block.TENSORS)}
    for operator in block.children(Block.OPERATORS):
        if ts.Op(operator.number(Operator.OP)).name.endswith("CONV2D"):
            tensors[operator.texts(Operator.INPUTS)[4]].array(TensorField.DATA)[:] = 0
    return bytes(data)


def with_constant_operands(graph, sample):
    """Tuned kernels take weights and tables as constants, and the generator often makes them inputs."""
    (operation,) = graph.operations
    first = {name: node for name, node in graph.inputs.items() if node is operation.inputs[0]}
    made = {node: node for node in graph.nodes}
    for name, node in graph.inputs.items():
        if name not in first:
            made[node] = replace(node, op=Constant(sample[name].astype(node.dtype.numpy)))
    made[operation] = replace(operation, inputs=tuple(made[operand] for operand in operation.inputs))
    return Graph(graph.stage, tuple(made.values()), first, dict.fromkeys(graph.outputs, made[operation]))


@pytest.mark.parametrize("operator", OPERATORS)
def test_simulators_equal_the_reference_model(generated, operator, monkeypatch):
    monkeypatch.setattr(simulator, "COMPILE_AFTER_ELEMENTS", 0)
    cases = list(generated[operator])
    random.Random(0).shuffle(cases)
    checked = 0
    for path in cases:
        description = json.loads(path.read_text())
        tosa = without_weight_zero_point((path.parent / description["tosa_file"]).read_bytes())
        try:
            graph = deserialize(tosa)
        except DataError as error:
            assert any(reason in str(error) for reason in OUTSIDE_THE_DIALECT), path
            continue
        inputs = zip(description["ifm_name"], description["ifm_file"], strict=True)
        sample = {name: np.load(path.parent / file).reshape(graph.inputs[name].shape) for name, file in inputs}
        (expected,) = run_reference(tosa, [sample])

        batch = {name: array[None] for name, array in sample.items()}
        fixed = with_constant_operands(graph, sample)
        for engine in (Simulator(graph, plain=True), Simulator(graph), Simulator(fixed)):
            assert_same(one_by_one(engine(batch))[0], expected)
        assert_same(run_reference(serialize(graph), [sample])[0], expected)
        checked += 1
        if checked == CASES_PER_OPERATOR and not EVERY_CASE:
            break
    print(f"{operator}: {checked} of {len(cases)} cases")
    assert checked
