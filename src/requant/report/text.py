"""The report in words, for the terminal and for the head of the page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence

from requant.budget import duration
from requant.quantize.sqnr import EXACT_DB
from requant.recover.tally import OutputAccuracy
from requant.report.data import Facts, Layer, short_name
from requant.report.layers import waits

_EDGES = ("Convert", "Edge", "Pin", "Sensor")  # These only change how a tensor is encoded.
_NOTABLE_DB = 6.0
_LISTED = 5
_BYTES = {
    "flash_bytes": "Context binary",
    "read_total_bytes": "Read from DRAM",
    "write_total_bytes": "Written to DRAM",
    "spill_bytes": "Spilled from VTCM",
    "fill_bytes": "Read back into VTCM",
}


def db(sqnr: float | None) -> str:
    return "" if sqnr is None else "exact" if sqnr >= EXACT_DB else f"{sqnr:.1f} dB"


def percent(share: float | None) -> str:
    """Never rounded to all or to nothing."""
    if share is None:
        return ""
    return "<0.1%" if 0 < share < 0.001 else ">99.9%" if 0.999 < share < 1 else f"{share:.1%}"


def size(count: int) -> str:
    if count < 2**10:
        return f"{count} B"
    return f"{count / 2**20:.2f} MiB" if count >= 2**20 else f"{count / 2**10:.1f} KiB"


def bits(layer: Layer) -> str:
    activations = f"a{layer.activation_bits}" if layer.activation_bits else ""
    return activations + (f"w{layer.weight_bits}" if layer.weight_bits else "")


def score(output: OutputAccuracy) -> str:
    measures = {
        "SQNR {}": db(output.sqnr),
        "{} of decisions as in float": percent(output.agreement),
        "{} equal to float": percent(output.exact),
    }
    return ", ".join(words.format(figure) for words, figure in measures.items() if figure) or "not scored"


def weakest(output: OutputAccuracy) -> list[str]:
    return [f"{db(sqnr)} on {words}" for words, sqnr in output.weakest.items()]


def basis(facts: Facts) -> str:
    if facts.measured_on == "example":
        return "the example"
    kind = "held-out calibration" if facts.measured_on == "held-out" and not facts.cuts else facts.measured_on
    return f"{facts.samples:,} {kind} sample{'s' * (facts.samples != 1)}"


def verdict(facts: Facts) -> list[tuple[str, str, str]]:
    """Each headline figure: its name, its value and how it was found."""
    rows = []
    if facts.sqnr is not None:
        which = "worst output's " * (len(facts.outputs) > 1)
        rows.append(("Accuracy", db(facts.sqnr), f"{which}SQNR against {facts.reference}, on {basis(facts)}"))
    elif equal := [output.exact for output in facts.outputs if output.exact is not None]:
        rows.append(("Accuracy", percent(min(equal)), f"equal to {facts.reference}, on {basis(facts)}"))
    for output in (x for x in facts.outputs if facts.cuts and x.agreement is not None):
        how = f"with float in {output.title}, where a constant answer gets {percent(output.constant_agreement)}"
        rows.append(("Agreement", percent(output.agreement), how))
    figures = [(sqnr, f"{x.title}, on {words}") for x in facts.outputs for words, sqnr in x.weakest.items()]
    if figures and facts.sqnr is not None and min(figures)[0] < facts.sqnr - _NOTABLE_DB:
        rows.append(("Weakest", db(min(figures)[0]), min(figures)[1]))
    if (emulator := facts.emulator) is not None:
        how = f"on {emulator.samples} of them, where {facts.engine} has {db(emulator.default_sqnr)}"
        rows.append(("Emulator", db(emulator.sqnr), how))
    if facts.min_sqnr is not None:
        rows.append(("Budget", db(facts.min_sqnr), "min_sqnr"))
    if (metric := facts.metric) is not None:
        how = f"{facts.reference} has {metric.float_model:.6g}, and max_drop is {metric.max_drop:g}"
        rows.append(("Metric", f"{metric.program:.6g}", how))
    for layer in facts.worst_layers[:1]:
        why = "by its own error" + ", and it holds an outlier" * bool(layer.outlier)
        rows.append(("Worst layer", db(layer.own_sqnr), f"{layer.title} ({layer.kind}, {bits(layer)}), {why}"))
    if facts.cycles is not None:
        several = len({graph.entry for graph in facts.graphs}) > 1
        rows.append(("Cycles", f"{facts.cycles:,}", "Vela's estimate" + ", for the slowest entry" * several))
    if time := duration(facts.cycles, facts.milliseconds):
        rows.append(("Time", time, "from those cycles, with memories that keep pace with that clock"))
    if shares := [f"{name} {percent(share)}" for name, share in waiting(facts).items()]:
        rows.append(("Waits for", next(iter(waiting(facts))), f"of the cycles: {', '.join(shares)}"))
    memory = [
        ("SRAM", facts.sram_bytes, "all that lies there, at its peak"),
        ("DRAM", facts.dram_bytes, "working memory outside SRAM"),
        ("Flash", facts.flash_bytes, "weights and commands"),
    ]
    return rows + [(name, size(count), meaning) for name, count, meaning in memory if count]


def program(facts: Facts) -> list[tuple[str, str]]:
    rows = [("Arguments", ", ".join(facts.arguments)), ("Engine", f"{facts.engine}: {facts.engine_description}")]
    if facts.precision == "auto" and (
        counts := Counter(bits(x) or "not quantized" for x in facts.layers if x.kind not in _EDGES)
    ):
        rows.append(("Layers", ", ".join(f"{count} {name}" for name, count in counts.most_common())))
    if facts.stream_check:
        rows.append(("Command stream", str(facts.stream_check)))
    if (state := facts.state) is not None:
        if state.delay_lines:
            kept = f"{state.delay_lines}, which hold {state.history_bytes:,} bytes"
            rows.append(("Delay lines", f"{kept}. The C keeps rings; in tflite and pte the CPU shifts them whole."))
        parts = {"frames read": state.read_bytes, "new frames": state.new_bytes, "other state": state.other_bytes}
        copies = ", ".join(f"{count:,} of {name}" for name, count in parts.items() if count)
        rows.append(("CPU copies", f"{state.copied_bytes:,} bytes in a call, beside Vela's cycles: {copies}"))
    if facts.techniques:
        rows.append(("Techniques", ", ".join(facts.techniques)))
    for graph in facts.graphs if len(facts.graphs) > 1 else ():
        cycles = [f"{graph.cycles:,} cycles"] if graph.cycles else []
        memory = {"SRAM": graph.sram_bytes, "flash": graph.flash_bytes}
        sizes = [f"{size(count)} of {name}" for name, count in memory.items() if count]
        rows.append((graph.file, ", ".join([graph.device, *cycles, *sizes])))
    if macs := facts.figures.get("nn_macs"):
        rows.append(("MACs", f"{macs:,}"))
    own = facts.figures | ({"flash_bytes": facts.flash_bytes or 0} if facts.wide_figures else {})
    for name in (name for name in _BYTES if name in own):
        wide = f", and {facts.wide_figures[name]:,} at a16w8" if name in facts.wide_figures else ""
        rows.append((_BYTES[name], f"{own[name]:,} bytes{' in a call' * (name != 'flash_bytes')}{wide}"))
    return rows


def waiting(facts: Facts) -> dict[str, float]:
    cycles = waits(facts.steps)
    return {limit: count / sum(cycles.values()) for limit, count in cycles.items()}


def slowest(facts: Facts) -> list[tuple[str, ...]]:
    layers = sorted((x for x in facts.layers if x.cycles and x.waits_for), key=lambda x: -(x.cycles or 0))
    return [
        (
            x.title,
            x.kind,
            f"{x.cycles:,} cycles",
            f"waits for {x.waits_for}",
            f"{percent(x.mac_use)} MAC use" if x.mac_use else "",
            f"{size(x.sram_bytes)} SRAM" if x.sram_bytes else "",
            f"{size(x.flash_bytes)} flash" if x.flash_bytes else "",
            x.line,
        )
        for x in layers[:_LISTED]
    ]


def peak(facts: Facts) -> list[tuple[str, str]]:
    """It adds up to the program's SRAM."""
    sizes = list(facts.peak.items())
    rest = {
        "other tensors": sum(count for _, count in sizes[_LISTED:]),
        "gaps between tensors, and any state or weights kept there": (facts.sram_bytes or 0) - sum(facts.peak.values()),
    }
    return [(size(count), title) for title, count in (*sizes[:_LISTED], *rest.items()) if sizes and count > 0]


def removed(facts: Facts) -> str:
    if not (dead := facts.dead_channels):
        return ""
    channels, weights = sum(x.channels[0] - x.channels[1] for x in dead), sum(x.weights[0] - x.weights[1] for x in dead)
    return (
        f"Channels that are constant or never read were removed, which changes no result: {channels:,} of them, and "
        f"{weights:,} weights. Training or noise can revive them, and the program then needs more flash and time."
    )


def dead_channels(facts: Facts) -> list[tuple[str, str, str]]:
    """The layers that lost the most weights first."""
    return [
        (
            short_name(x.module) or f"{x.node} in forward",
            "{:,} to {:,} channels".format(*x.channels) if x.channels[1] < x.channels[0] else "fewer inputs",
            "{:,} to {:,} weights".format(*x.weights),
        )
        for x in sorted(facts.dead_channels, key=lambda x: x.weights[1] - x.weights[0])
    ]


def cuts(facts: Facts) -> list[tuple[str, str]]:
    rows = []
    for cut in facts.cuts:
        pairs = {"inputs": cut.inputs, "outputs": cut.outputs, "heads": cut.heads, "stride": cut.stride}
        changes = [f"{name} {pair[0]} to {pair[1]}" for name, pair in pairs.items() if pair]
        changes += [f"{cut.zeros} zeros"] * bool(cut.zeros) + [f"rank {cut.rank}"] * bool(cut.rank)
        rows.append((short_name(cut.module) or f"{cut.node} in forward", ", ".join(changes)))
    return rows


def curve(facts: Facts) -> list[tuple[str, str, str, str]]:
    """A cut model's accuracy against its cost, the dearest first."""
    points = sorted(facts.search if facts.cuts else (), key=lambda point: -point.cost)
    return [
        (f"{x.cost:,.0f}", db(x.sqnr), (x.agreement and f"{percent(x.agreement)} agree") or "", x.label) for x in points
    ]


def text(facts: Facts) -> str:
    worst = [(layer.title, layer.kind, bits(layer), db(layer.own_sqnr), layer.line) for layer in facts.worst_layers]
    sections = {
        f"{facts.target}, precision {facts.precision}": _columns(verdict(facts)),
        "WARNING": [facts.warning] if facts.warning else [],
        "What to try next": [advice for advice in facts.advice if advice not in (facts.warning or "")],
        "Outputs": _columns(
            row for x in facts.outputs for row in [(x.title, score(x)), *(("", y) for y in weakest(x))]
        ),
        "Worst layers, by an estimate of their own error": _columns(worst),
        "Slowest layers": _columns(slowest(facts)),
        "SRAM at its peak": _columns(peak(facts)),
        "Dead channels": [removed(facts), *_columns(dead_channels(facts)[:_LISTED])] if facts.dead_channels else [],
        "Cuts": _columns(cuts(facts)),
        f"Accuracy against {'cycles' if facts.cycles else 'estimated cost'}": _columns(curve(facts)),
        "Program": _columns(program(facts)),
        "Notes": facts.notes,
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items() if lines)


def _columns(rows: Iterable[Sequence[str]]) -> list[str]:
    rows = list(rows)
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
