"""Graphs that nobody tuned to. REQUANT_FUZZ_EXAMPLES and REQUANT_FUZZ_SEED make a longer or another run."""

import os
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from hypothesis import strategies as st

from requant import ops
from requant.frontends.torch import capture
from requant.ir import Role
from requant.ir.evaluate import Interpreter
from requant.ir.graph import tensor_of
from requant.ir.program import Part
from requant.ir.trace import Trace
from requant.options import Options
from requant.targets.ethos_u.devices import DEVICES
from requant.targets.ethos_u.schedule import lower_scheduled
from requant.targets.registry import find_target
from requant.targets.tosa.layout import assign_layout
from requant.targets.tosa.serialize import serialize
from requant.targets.tosa.target import built_file, to_tosa
from tests.support.compiling import artifact_of, plan_of
from tests.support.integer_graphs import assert_same
from tests.support.random_cnns import random_cnn
from tests.support.random_models import cases
from tests.support.reference_model import run_reference

EXAMPLES = int(os.environ.get("REQUANT_FUZZ_EXAMPLES", "20"))
SEED = int(os.environ.get("REQUANT_FUZZ_SEED", "0"))

# These keep 15 bits inside, so at 16 bits they may be off by this share of the range.
APPROXIMATE = ops.Table | ops.Softmax | ops.LogSoftmax | ops.Normalize | ops.Div | ops.L2Norm
APPROXIMATION = 0.004


def check(case, target_name, channels_last):
    target, samples = find_target(target_name), case.samples(8)
    captured = capture(case.model, samples[0], {})
    feeds = [dict(zip(captured.graph.inputs, sample, strict=True)) for sample in samples]
    modules = {node.source.module for node in captured.graph.nodes}
    overrides = {glob: name for glob, name in case.overrides.items() if glob.rstrip("*") in modules}
    options = Options(
        target=target_name, effort="fast", precision=case.precision, overrides=overrides, channels_last=channels_last
    )
    plan = plan_of(captured.graph, feeds, options)
    outcome = artifact_of(plan, options)
    assert_float_agreement(case.model, plan.graph, feeds[0])
    assert_reference_agreement(target, outcome)
    assert_each_operator_rounds_well(target, outcome.parts[0].graph, feeds[0])


def assert_float_agreement(model, graph, feed):
    with torch.no_grad():
        for expected, found in zip(model(*feed.values()), Interpreter(graph)(feed).values(), strict=True):
            torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3 * max(float(expected.abs().max()), 0.1))


def assert_reference_agreement(target, outcome):
    """On random codes and on the ends of the range, which are far from the calibration data."""
    (built,), generator = outcome.built, np.random.default_rng(0)
    inputs = {}
    for name, node in outcome.quantized.inputs.items():
        if name not in built.unread:
            port, codes = built.inputs[name], node.encoding.codes
            shape = [node.shape[axis] for axis in port.permutation or range(node.rank)]
            ends = [codes.low, codes.high]
            drawn = generator.integers(*ends, shape, endpoint=True), generator.choice(ends, shape)
            inputs[name] = np.stack([*drawn, *(np.full(shape, end) for end in ends)]).astype(port.dtype)
    if inputs:
        expected = run_reference(built.files[built.file], [{n: x[i] for n, x in inputs.items()} for i in range(4)])
        for engine in ("simulator", "stream"):
            found = target.open(built.file, built.files, engine)(inputs)
            assert_same(found, {name: np.stack([outputs[name] for outputs in expected]) for name in built.outputs})


def assert_each_operator_rounds_well(target, graph, feed):
    """Each integer result against PyTorch's on the same integer operands, so that no error builds up."""
    tapped = replace(graph, outputs={f"tap_{index}": node for index, node in enumerate(graph.operations)})
    if not tapped.outputs:
        return
    laid_out = assign_layout(tapped, {})
    integer = (
        lower_scheduled(laid_out, target.chip) if target.name in DEVICES else to_tosa(laid_out, target.chip, Trace())
    )
    built = built_file(Part("model", tapped), integer, serialize(integer))
    codes = {node: node.encoding.quantize(feed[name].numpy()) for name, node in graph.inputs.items()}
    inputs = {name: codes[node][None] for name, node in graph.inputs.items() if name not in built.unread}
    results = target.open(built.file, built.files, "simulator")(inputs)
    codes |= {node: results[name][0, ...] for name, node in tapped.outputs.items()}

    def value(node):
        if node.is_constant:
            return tensor_of(node)
        return torch.tensor(
            node.encoding.dequantize(codes[node]) if node.is_real else codes[node].astype(node.dtype.numpy)
        )

    for node in graph.operations:
        operands = [value(operand) for operand in node.inputs]
        exact, found = node.op.evaluate(*operands), value(node)
        if isinstance(node.op, ops.Compare):
            decided = (operands[0] - operands[1]).abs() > max(x.encoding.scale for x in node.inputs)
            assert (exact == found)[decided].all(), node
        elif not node.is_real:
            assert torch.equal(exact, found), node
        else:
            low, high = node.encoding.range
            allowed = node.encoding.scale * (0.51 if node.op.role is Role.SELECTS else 1.1)
            if isinstance(node.op, APPROXIMATE) or node.encoding.bits > 8:
                allowed += (high - low) * (APPROXIMATION if isinstance(node.op, APPROXIMATE) else 2e-4)
            if isinstance(node.op, ops.AvgPool | ops.Resize | ops.Mean | ops.Sum):  # These may round twice.
                terms = operands[0].numel() // exact.numel() if isinstance(node.op, ops.Sum) else 1
                allowed += node.inputs[0].encoding.scale * 0.51 * terms
            if isinstance(node.op, ops.Normalize) and node.op.centred:  # The mean keeps a sixteenth of a step.
                spread = (operands[0].var(node.op.axis, correction=0, keepdim=True) + node.op.epsilon).sqrt()
                allowed = allowed + node.inputs[0].encoding.scale / 16 / spread * (1 + exact.abs())
            assert ((exact.clamp(low, high) - found).abs() <= allowed).all(), node


@pytest.mark.filterwarnings("ignore::UserWarning")
@seed(SEED)
@settings(
    max_examples=EXAMPLES,
    deadline=None,
    database=None,
    phases=[Phase.generate],
    suppress_health_check=list(HealthCheck),
)
@given(cases() | st.randoms(use_true_random=True).map(random_cnn), st.sampled_from(list(DEVICES)), st.booleans())
def test_a_random_graph_is_right_in_float_in_integers_and_in_its_command_stream(case, target_name, channels_last):
    check(case, target_name, channels_last)
