"""`compile`, `sweep`, `prepare_qat` and `load`."""

from __future__ import annotations

import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn
from torch.export import ExportedProgram

from requant.compiled import Compiled
from requant.errors import Error
from requant.pipeline import compile_model, prepare_model
from requant.prepared import Prepared
from requant.report.report import Report
from requant.request import Request
from requant.runtime.folder import REPORT, parse, read_folder
from requant.runtime.runner import Runner
from requant.sensor import Input, Output
from requant.sweeps import Sweep, matching_targets, sweep_model


def compile(
    model: nn.Module | ExportedProgram | str | os.PathLike[str],
    calibration: Iterable[Any] | None = None,
    target: str | None = None,
    *,
    example: Any = None,
    entries: Mapping[str, Any] | None = None,
    evaluation: Iterable[Any] | None = None,
    training: Iterable[Any] | None = None,
    loss: Callable[[Any, Any], torch.Tensor] | None = None,
    precision: str | None = None,
    overrides: Mapping[str, str] | None = None,
    min_sqnr: float | None = None,
    metric: Callable[[Callable[..., Any]], float] | None = None,
    max_drop: float | None = None,
    effort: Literal["fast", "normal", "thorough"] | None = None,
    recipe: str | os.PathLike[str] | Mapping[str, Any] | None = None,
    state: Mapping[str, int] | None = None,
    channels_last: bool | Sequence[str] | None = None,
    quantized_io: bool | Sequence[str] | None = None,
    dynamic_shapes: Any = None,
    system_config: str | None = None,
    memory_mode: str | None = None,
    vela_config: str | os.PathLike[str] | None = None,
    clock_mhz: float | None = None,
    max_sram: int | None = None,
    max_flash: int | None = None,
    max_cycles: int | None = None,
    max_milliseconds: float | None = None,
    vtcm_mb: int | None = None,
    shards: int | None = None,
    inputs: Mapping[str, Input] | None = None,
    outputs: Mapping[int, Output] | None = None,
    fallback: Literal["host"] | None = None,
    tap: Sequence[str] | None = None,
    cut_at: Sequence[str] | None = None,
    debug: str | os.PathLike[str] | None = None,
    device: str | torch.device = "cpu",
) -> Compiled:
    """Compile a model to an integer program, and measure it against the float model.

    Args:
        model: A module, an exported program, or the path of a `.pt2`, `.onnx` or `.tflite` file. It is never modified.
            A module from `prepare_qat` keeps its weights and scales.
        calibration: Any iterable of samples. A sample is a tensor, a tuple of positional arguments or a dict of
            keyword arguments. `requant.RESET` between two samples starts a new sequence. A model that is quantized
            throughout needs none.
        target: The chip or runtime, such as "ethos-u55-128". `requant targets` lists them.
        example: One sample that fixes the arguments and their shapes. The default is the first calibration sample.
        entries: By name, an example of each shape or method that the program serves. They share weights and buffers.
            A plain sample calls `forward`, and `requant.Call(method, *args)` that method.
        evaluation: The samples on which accuracy is measured. The default is calibration samples, of which a search
            holds a quarter out.
        training: Samples for fine-tuning, in any form that `calibration` takes. They need no labels. Only with them
            may the compiler change what the model computes, by pruning or by larger strides, to meet a budget.
        loss: `loss(output, label)`, where each training sample has a label after the model's arguments.
        precision: "auto", the default, for the cheapest program that meets the budget. Or the widths of activations
            and weights, such as "a8w8" or "a16w8".
        overrides: A precision, or "float", for the modules that match each glob. The last match wins.
        min_sqnr: The budget in dB, for the worst output. With no budget, "auto" aims for 25 dB.
        metric: Takes something to call like the model, and returns a number. Higher is better.
        max_drop: The budget as the most by which `metric` may fall below the float model's.
        effort: "fast" rounds to nearest and searches nothing. "normal" is the default. "thorough" takes minutes.
        recipe: An earlier recipe.json, to replay with no search. Its budget binds, and an argument that is passed wins.
        state: For state that is passed as arguments, the index of the output that feeds each input, by its name.
        channels_last: True, or the names of the rank-4 inputs and outputs that are NHWC in the saved program.
        quantized_io: HTP and cpu. True, or the names of the tensors that cross the boundary as integers.
        dynamic_shapes: cpu only. The free axes, as torch.export takes them.
        system_config: Ethos-U. Vela's system configuration.
        memory_mode: Ethos-U. Vela's memory mode.
        vela_config: Ethos-U. The path of a Vela `.ini` file that defines those two.
        clock_mhz: Ethos-U. The NPU's clock, in place of the system configuration's. Memories keep their share of it,
            so it changes the time and no cycle.
        max_sram: Ethos-U. The most SRAM that the program may use, in bytes.
        max_flash: Ethos-U. The most flash that its weights and commands may take, in bytes.
        max_cycles: Ethos-U. The most cycles that one call may take, by Vela's estimate.
        max_milliseconds: Ethos-U. The same as a time, at that clock.
        vtcm_mb: HTP. The MB of VTCM to compile for. The default is the chip's own, or a generation's smallest.
        shards: Cut the program into this many graphs.
        inputs: By name, the inputs whose encoding is pinned, or that take a sensor's raw values.
        outputs: By index, the outputs whose encoding is pinned.
        fallback: "host" runs what the chip lacks on the host. The default refuses it.
        tap: Globs of modules whose results become extra outputs of the saved program, for `requant compare`.
        cut_at: ONNX and TFLite. The tensors that are the outputs, in place of the file's own.
        debug: A folder that receives the graph after every pass.
        device: Where to calibrate, round and train, such as "cuda". Under torchrun, the ranks share that work.

    Raises:
        requant.Error: For every refusal, with its cause and a way out.

    Warns:
        requant.AccuracyWarning: If the program is far from the float model, or the samples cannot set its ranges.
    """
    return compile_model(Request.checked(dict(locals())))


def sweep(
    model: nn.Module | ExportedProgram | str | os.PathLike[str],
    calibration: Iterable[Any] | None = None,
    targets: str | Iterable[str] | None = None,
    **options: Any,
) -> Sweep:
    """Compile a model for several targets, given by name or by globs such as "ethos-u*".

    The options are those of `compile`, and so is each program. Work that does not depend on the chip is done once.

    Returns:
        A mapping from each target to its program, or to the `requant.Error` that refused it. It prints as a table, and
        its `smallest` names the smallest chip that meets the budgets.
    """
    if "target" in options:
        raise Error('sweep takes several targets. Pass targets=, such as ["ethos-u*"].')
    if isinstance(model, Prepared):
        raise Error("A prepared module rounds for one target. Sweep the float model, and then prepare it for a chip.")
    call = inspect.signature(compile).bind(model, calibration, **options)
    call.apply_defaults()
    return sweep_model(call.arguments, matching_targets(targets))


def prepare_qat(
    model: nn.Module | ExportedProgram | str | os.PathLike[str],
    calibration: Iterable[Any] | None = None,
    target: str | None = None,
    **options: Any,
) -> nn.Module:
    """A module for your own training loop, which rounds exactly where the program will.

    It is called like the model, on a batch of any size, and its parameters are float weights. Pass it to `compile`,
    which keeps its weights and scales. The arguments are those of `compile`, and `model` is never modified.
    """
    call = inspect.signature(compile).bind(model, calibration, target, **options)
    call.apply_defaults()
    if call.arguments["entries"] is not None:
        raise Error("prepare_qat takes a model with one entry. Leave out entries.")
    if isinstance(model, Prepared):
        raise Error("This module is prepared already. Train it, and pass it to requant.compile.")
    return prepare_model(Request.checked(call.arguments))


def load(folder: str | os.PathLike[str]) -> Compiled:
    """Open a folder that `Compiled.save` wrote. This runs no code from it, and reads nothing outside it."""
    manifest, files = read_folder(Path(folder))
    return Compiled(Runner(manifest, files), parse(Report, Path(folder, REPORT), files[REPORT]))
