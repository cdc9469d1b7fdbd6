"""The commands. Each imports its work only when it runs, so that `--help` does not wait for torch."""

from __future__ import annotations

from collections.abc import Iterator
from inspect import signature
from pathlib import Path
from typing import Any

import click

import requant
from requant.cli import options
from requant.cli.options import FILE, PATH, Command, flag
from requant.cli.output import Result, prints
from requant.errors import Error

DATA_HELP = """DATA is .npy, .npz, .pt or .safetensors; a picture; sound; text as .txt, .csv, .tsv or .jsonl; or a
folder of any of those."""
RESULT_HELP = ".npy, .npz, .pt or .safetensors. For sound, also a sound file or a folder."
FORMAT_HELP = "Ethos-U: also write pte, tflite or c, or none. Repeatable. Default: those that OUT has."

folder_argument = click.argument("folder", metavar="OUT", type=PATH)
data_argument = click.argument("data", type=PATH)
engine_option = flag(
    "--engine", str, "NAME", "What runs the program, such as htp or stream. Default: the one in its report."
)
entry_option = flag("--entry", str, "NAME", "Which entry of a program that has several.")
format_option = click.option(
    "--format", "formats", type=options.formats, metavar="NAME", multiple=True, help=FORMAT_HELP
)
name_option = flag(
    "--name", str, "NAME", "Of the C files, and the prefix of their names. Default: the one in OUT, or model."
)


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120})
@click.version_option(package_name="requant")
def main() -> None:
    """Compile a PyTorch, ONNX or TFLite model to an integer program for an edge NPU."""


main.command_class = Command


@main.command("compile", epilog=DATA_HELP)
@click.argument("model")
@click.option("-o", "--output", type=PATH, metavar="OUT", required=True, help="The folder to save in.")
@format_option
@name_option
@options.together(*options.COMPILE.values())
@options.negations
@click.option("--llm", is_flag=True, help="MODEL generates text, and DATA is text or sound. See `requant generate`.")
@options.together(*options.LANGUAGE.values())
@options.model_and_data
@options.training
@options.entries
@prints
def compile_model(**arguments: Any) -> Result:
    """Compile a model, save it, and print the report.

    MODEL is a .pt2, .onnx or .tflite file, file.py:name, package.module:name, or a Hugging Face id or folder.
    A .pt2 file can run code, as a Python file does: give only one that you trust.
    """
    from requant.cli.compile import compile_and_save

    return compile_and_save(**arguments)


@main.command(epilog=DATA_HELP)
@click.argument("model")
@click.option(
    "--targets",
    "--target",
    type=options.names,
    metavar="GLOBS",
    multiple=True,
    required=True,
    help="Names or globs, such as 'ethos-u*'. Repeatable.",
)
@click.option("-o", "--output", type=PATH, metavar="OUT", help="Save each program in OUT/TARGET.")
@format_option
@name_option
@options.together(*(option for name, option in options.COMPILE.items() if name != "target"))
@options.negations
@options.model_and_data
@options.training
@options.entries
@prints
def sweep(**arguments: Any) -> Result:
    """Compile a model for several targets, and print one table. Exits with 1 if all refuse it.

    MODEL and the flags are those of `requant compile`.
    """
    from requant.cli.sweep import sweep_targets

    return sweep_targets(**arguments)


@main.command(epilog=DATA_HELP)
@folder_argument
@data_argument
@click.option("-o", "--output", type=PATH, metavar="RESULT", required=True, help=RESULT_HELP)
@click.option("--raw", is_flag=True, help="Read and write the file's own integers, in its own order of axes.")
@engine_option
@entry_option
@options.data
@prints
def run(**arguments: Any) -> Result:
    """Run a saved program and write its outputs."""
    from requant.cli.run import run_program

    return run_program(**arguments)


@main.command("eval", epilog=DATA_HELP)
@folder_argument
@data_argument
@flag("--model", str, "MODEL", "The float model to compare with, as `requant compile` takes it.")
@options.weights
@options.classes
@flag("--min-accuracy", options.percent, "PERCENT", "Exit with 1 if the top-1 accuracy is lower.")
@flag("--min-sqnr", options.decibels, "DB", "Exit with 1 if the worst output's SQNR against --model is lower.")
@engine_option
@entry_option
@options.data
@prints
def evaluate(**arguments: Any) -> Result:
    """Score a saved program against labels, or against the float model."""
    from requant.cli.score import score_program

    return score_program(**arguments)


@main.command()
@folder_argument
@prints
def inspect(folder: Path) -> Result:
    """Print a saved program's inputs, outputs, operators and encodings."""
    from requant.cli.describe import describe_program

    return describe_program(folder)


@main.command()
@folder_argument
@prints
def report(folder: Path) -> Result:
    """Print the saved report."""
    saved = requant.load(folder).report
    return Result(saved.to_dict(), str(saved))


@main.command()
@click.argument("old", type=PATH)
@click.argument("new", type=PATH)
@prints
def diff(old: Path, new: Path) -> Result:
    """Print what changed between two saved folders. Exits with 1 if their inputs, outputs or state differ."""
    from requant.cli.diff import diff_folders

    return diff_folders(old, new)


@main.command()
@folder_argument
@flag("--device-output", FILE, "FILE", "The board's integers: .npy or .npz, raw bytes, or text.", required=True)
@flag("--device-input", FILE, "FILE", "Those that it was given, in the same forms. Default: example.safetensors.")
@flag("--tolerance", click.IntRange(0), "STEPS", "The largest difference that passes.", default=0)
@entry_option
@options.encoding
@prints
def compare(**arguments: Any) -> Result:
    """Check a board's output against the simulator. Exits with 1 if they differ."""
    from requant.cli.compare import compare_outputs

    return compare_outputs(**arguments)


@main.command()
@folder_argument
@click.argument("prompt")
@flag("--max-new-tokens", int, "N", "Stop after so many. Default: when the context is full.")
@click.option("--chat", is_flag=True, help="Put the prompt in the model's chat template.")
@flag("--language", str, "NAME", "Whisper: what is spoken, such as en. Default: the model detects it.")
@flag("--task", str, "NAME", "Whisper: transcribe, or translate into English.")
@flag("--temperature", float, "T", "Above 0, sample. Default: take the likeliest token.")
@flag("--top-k", int, "N", "Sample among so many of the likeliest tokens.")
@flag("--top-p", float, "P", "Sample among the likeliest tokens that together have this probability.")
@flag("--seed", int, "N", "The same seed gives the same samples. Default: 0.")
@engine_option
@prints
def generate(folder: Path, prompt: str, **arguments: Any) -> Iterator[str]:
    """Run a language model, and print its text as it comes. For a speech model, PROMPT is a sound file."""
    llm = requant.load(folder)
    if not isinstance(llm, requant.LanguageModel):
        raise Error(f"{folder} is not a language model. Compile one with --llm, or use `requant run`.")
    given = {name: value for name, value in arguments.items() if value is not None}
    if unused := sorted(given.keys() - signature(llm.stream).parameters.keys()):
        raise Error(f"--{unused[0]} is for speech models, and {folder} is a decoder of text. Leave it out.")
    return llm.stream(prompt, **given)


@main.command()
@prints
def targets() -> Result:
    """List the targets, their precisions and their defaults."""
    from requant.cli.describe import describe_targets

    return describe_targets()
