"""Put a compile's findings together, with a warning and advice where they call for it."""

from __future__ import annotations

import glob
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from requant.budget import POOR_DB, QUANTIZED_FILE_DB, Budget, floor, least_sqnr
from requant.data.samples import Model
from requant.ir import Convert, Graph, Node, Role
from requant.ir.program import FLOAT_MODEL
from requant.options import Options
from requant.quantize.outputs import output_notes
from requant.quantize.sqnr import EXACT_DB
from requant.recover.splits import Splits
from requant.recover.tally import OutputAccuracy
from requant.report.data import Facts, Layer
from requant.report.layers import layers_of, outliers, steps_of, worst_of
from requant.report.report import Report
from requant.report.state import state_copies
from requant.report.text import basis, db
from requant.runtime.emulator import EmulatorCheck
from requant.runtime.tables import TablePlot
from requant.search.alternatives import Alternatives
from requant.search.pruning import point_of
from requant.search.result import Result
from requant.targets.base import Cost, StreamCheck, Target, peak_sram, tensor_titles

POOR_EXACT = 0.8
POOR_AGREEMENT, _MOST_OF_CONSTANT = 0.85, 0.7  # For a cut model. The second is a share of a constant answer's errors.
_WORTH_TRADING, _WORTH_SAYING = 0.9, 0.01  # Of the cycles.
_WORTH_TRYING_DB = 3.0


@dataclass(frozen=True)
class Diagnosis:
    """What is run once, on the final program, for the report alone."""

    emulator: EmulatorCheck
    noises: Mapping[Node, float]
    sqnrs_so_far: Mapping[str, float]
    tables: Sequence[TablePlot]
    warnings: Sequence[str]  # Of the calibration data.
    alternatives: Alternatives  # Each is run only if it is asked for.


def gather(result: Result, diagnosis: Diagnosis, model: Model, splits: Splits, options: Options) -> Report:
    artifact, target, emulator = result.artifact, result.artifact.target, diagnosis.emulator
    manifest, accuracy = result.measurement.runner.manifest, result.measurement.accuracy
    huge, cuts = outliers(model.graph), result.decision.cuts
    layers = layers_of(result, diagnosis.noises, diagnosis.sqnrs_so_far, huge)
    as_given = splits.calibration is None and model.reference_name != FLOAT_MODEL  # Every rounding is the file's own.
    notes = (
        *model.notes,
        *result.decision.notes,
        *(f"One channel of {module} has a parameter {ratio:,.0f} times any other's." for module, ratio in huge.items()),
        *emulator.notes,
        *artifact.notes,
        *(output_notes(result.plan.graph, result.plan.statistics) if options.outputs else ()),
        *accuracy.notes,
    )
    engine, description = next(iter(target.engines.items()))
    report = Report.model_validate(
        {
            "target": target.name,
            "precision": options.precision,
            "engine": engine,
            "engine_description": description,
            "arguments": [
                f"{manifest.tagged(x.label, entry)}: {x.model_dtype}[{', '.join(map(str, x.shape))}]"
                for entry, view in manifest.views.items()
                for x in view.tensors
            ],
            "measured_on": "example" if splits.validation is None else splits.kind,
            "samples": accuracy.samples,
            "reference": model.reference_name,
            "sqnr": accuracy.sqnr,
            "outputs": accuracy.outputs,
            "min_sqnr": options.min_sqnr,
            "metric": result.measurement.metric,
            "emulator": emulator.result,
            "stream_check": StreamCheck.of(artifact.built),
            "techniques": result.decision.recipe.techniques,
            "search": (*result.curve, *point_of("The program", result)) if cuts else result.curve,
            "cuts": cuts,
            "wide_figures": _bytes(diagnosis.alternatives.costs_at_16_bits()),
            "dead_channels": result.dead,
            "steps": tuple(steps_of(artifact.slowest_call, layers)),
            "peak": tensor_titles(*artifact.peak),
            "notes": list(dict.fromkeys(notes)),
            "worst_layers": () if as_given else worst_of(layers),
            "layers": layers,
            "tables": diagnosis.tables,
            "state": state_copies(manifest) if target.keeps_delay_lines else None,
            "graphs": [
                {"file": built.file, "device": part.device, "entry": part.entry, **vars(built.cost)}
                for part, built in zip(artifact.parts, artifact.built, strict=True)
            ],
            **_cost(artifact.costs, artifact.slowest_call),
        }
    )
    shortfall = _shortfall(report, options, as_given)
    remedies = (
        list(_remedies(report, artifact.quantized, target, diagnosis.alternatives))
        if shortfall and not as_given
        else []
    )
    blamed = () if cuts else report.worst_layers[:3]  # Their rounding is not where a cut model's error lies.
    worst = ", ".join(f"{layer.title} ({layer.own_sqnr:.1f} dB)" for layer in blamed)
    warning = " ".join(filter(None, [shortfall, worst and f"The worst layers are {worst}.", *remedies]))
    advice = (*remedies, *_other_advice(report, Budget.of(options), artifact.slowest_call))
    doubt = None
    if splits.validation is not None and splits.confidence == "little":
        doubt = f"Accuracy on {basis(report)} says little about other inputs. Give a few dozen samples."
        advice = (doubt, *advice)
    # A budget that so few samples meet is not known to be met.
    unproven = doubt if options.min_sqnr is not None else None
    changed = result.decision.exact.warnings
    warnings = *diagnosis.warnings, *changed, emulator.warning, warning if shortfall else unproven
    return report.model_copy(update={"warning": " ".join(filter(None, warnings)) or None, "advice": advice})


def _cost(costs: Sequence[Cost], call: Sequence[Cost]) -> dict[str, Any]:
    """The graphs of a `call` run one after another. All the weights add up, and working memory is used again."""
    sums, peaks = {"cycles": call, "milliseconds": call, "flash_bytes": costs}, {"dram_bytes": costs}
    total: dict[str, Any] = {"sram_bytes": peak_sram(costs)}
    for name, among in (sums | peaks).items():
        if given := [figure for cost in among if (figure := getattr(cost, name)) is not None]:
            total[name] = sum(given) if name in sums else max(given)
    names = dict.fromkeys(name for cost in costs for name in cost.figures)
    joined: dict[str, Callable[[list[int]], int]] = {
        name: max if name.endswith("_per_second") else sum for name in names
    }
    return total | {"figures": {name: joined[name]([x.figures.get(name, 0) for x in costs]) for name in names}}


def _bytes(costs: Sequence[Cost]) -> dict[str, int]:
    total = _cost(costs, costs)
    return {**total["figures"], "flash_bytes": total["flash_bytes"]} if costs else {}


def _shortfall(facts: Facts, options: Options, as_given: bool) -> str | None:
    asked = least_sqnr(options)
    least, weakest = (-EXACT_DB, -EXACT_DB) if asked is None else (asked, floor(options.min_sqnr))
    if facts.cuts and not Budget.of(options).binds_accuracy:
        least = POOR_DB
    if as_given and asked is not None and options.min_sqnr is None:
        least, weakest = QUANTIZED_FILE_DB, -EXACT_DB
    judged = [x for x in facts.outputs if facts.cuts and not Budget.of(options).binds_accuracy and _decides(x)]
    outputs = [output for output in facts.outputs if output not in judged]
    faults = [
        *filter(None, (_disagreement(output, basis(facts)) for output in judged)),
        *(
            f"{output.title} has an SQNR of {output.sqnr:.1f} dB, under {least:g}"
            for output in outputs
            if output.sqnr is not None and output.sqnr < least
        ),
        *(
            f"{output.title} has {sqnr:.1f} dB on {words}, under {weakest:g}"
            for output in outputs
            for words, sqnr in output.weakest.items()
            if sqnr < weakest and (output.sqnr or 0.0) >= least
        ),
        *(
            f"only {output.exact:.0%} of {output.title} is as in float"
            for output in outputs
            if output.exact is not None and output.exact < POOR_EXACT
        ),
    ]
    more = f", and {len(faults) - 3} more" if len(faults) > 3 else ""
    return f"The program is far from {facts.reference}: {'; '.join(faults[:3])}{more}." if faults else None


def _decides(output: OutputAccuracy) -> bool:
    """Whether its agreement says anything: not if the float model always gives one answer."""
    return output.constant_agreement is not None and output.constant_agreement < 1


def _disagreement(output: OutputAccuracy, samples: str) -> str | None:
    """A useful pruned classifier has 13 to 21 dB, so its decisions judge it."""
    ours, constant = output.agreement or 0.0, output.constant_agreement or 0.0
    if ours >= POOR_AGREEMENT and 1 - ours <= _MOST_OF_CONSTANT * (1 - constant):
        return None
    return f"{output.title} decides as it does on {ours:.0%} of {samples}, where a constant answer gets {constant:.0%}"


def _remedies(facts: Facts, graph: Graph, target: Target, alternatives: Alternatives) -> Iterator[str]:
    """Each is emulated, and left out unless it helps."""

    def gain(sqnr: float | None) -> str | None:
        before = alternatives.emulated
        helps = sqnr is not None and before is not None and sqnr >= before + _WORTH_TRYING_DB
        return f"the lowest emulated SQNR goes from {before:.1f} to {db(sqnr)}" if helps else None

    def widened(layer: Layer) -> str | None:
        """The narrowest precision that is wider than the layer's."""
        if (layer.weight_bits or 8) < 8:
            return f"a{layer.activation_bits or 8}w8"
        return "a16w8" if layer.activation_bits == 8 else "a16w16" if layer.weight_bits == 8 else None

    if facts.cuts:
        yield 'Loosen the budget so that less is cut, pass more training samples, or train longer: effort="thorough".'
        return
    modules = [layer for layer in facts.worst_layers if layer.module]
    if modules and (wider := widened(modules[0])) in target.precisions:
        # A precision is the width at which a layer reads, so a wider result needs wider readers.
        readers = _readers(graph, modules[0].node) if (modules[0].weight_bits or 8) >= 8 else []
        overrides = {glob.escape(module): wider for module in (modules[0].module, *readers) if module}
        if figures := gain(alternatives.with_overrides(overrides)):
            yield f"Try overrides={json.dumps(overrides, ensure_ascii=False)}: {figures}."
    narrow = "a16w8" in target.precisions and not facts.precision.startswith("a16") and not facts.search
    if narrow and (figures := gain(alternatives.at_16_bits())):
        yield f'Try precision="a16w8" for the whole model: {figures}.'
    if figures := gain(alternatives.on_calibration()):
        yield f"Check that the calibration samples are like real inputs, and prepared alike: on them {figures}."


def _readers(graph: Graph, name: str) -> list[str]:
    """The modules that compute with a node's result."""
    carriers, modules = {name}, []
    for node in graph.operations:
        if any(operand.name in carriers for operand in node.inputs):
            if node.op.role is Role.SELECTS or isinstance(node.op, Convert):
                carriers.add(node.name)
            else:
                modules.append(node.source.module)
    return modules


def _other_advice(facts: Facts, budget: Budget, call: Sequence[Cost]) -> Iterator[str]:
    if facts.cycles and not (budget.binds_accuracy or budget.binds_time or facts.cuts):
        cheaper = (x for x in facts.search if x.cost < _WORTH_TRADING * facts.cycles and x.sqnr >= POOR_DB)
        if point := min(cheaper, key=lambda x: (x.cost, -x.sqnr), default=None):
            yield (
                f"The search emulated {point.sqnr:.1f} dB at an estimated {point.cost:,.0f} cycles. "
                "Give min_sqnr, or metric and max_drop, to trade accuracy for cycles."
            )
    if facts.measured_on == "held-out":
        yield "The search chose by these few samples. Pass evaluation= for a surer figure."
    elif facts.measured_on == "example":
        yield "Pass evaluation= to measure accuracy on real samples."
    elif facts.measured_on != "evaluation":
        yield "Pass evaluation= to measure accuracy on samples that calibration did not see."
    if facts.cycles and (cycles := sum(cost.transposing_cycles for cost in call)) >= _WORTH_SAYING * facts.cycles:
        yield (
            f"Transposing inputs and outputs takes {cycles:,} cycles ({cycles / facts.cycles:.0%}). "
            "If your data is NHWC, channels_last=True saves up to that many."
        )
