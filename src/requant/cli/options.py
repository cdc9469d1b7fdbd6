"""The flags. Each carries the name of the Python argument or the field of `Reading` that it sets.

`--help` imports this file, so it imports nothing heavy.
"""

from __future__ import annotations

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

Function = TypeVar("Function", bound=Callable[..., Any])
Decorator = Callable[[Any], Any]

PATH = click.Path(path_type=Path)
FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
NUMBER = r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"
SPACED_NUMBERS = ("--mean", "--std", "--resize", "--shape")
SWITCHES = ("--channels-last", "--quantized-io")


class Command(click.Command):
    """Reads `--mean 0.5 0.5 0.5` as `--mean 0.5,0.5,0.5`, and `--channels-last net.pt2` as a switch and a model."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        joined: list[str] = []
        for word in args:
            if joined[-2:-1] and joined[-2] in SPACED_NUMBERS and re.fullmatch(f"{NUMBER},?", word):
                joined[-1] += f",{word}"
            elif joined[-1:] and joined[-1] in SWITCHES and re.search("[./:]", word) and not word.startswith("-"):
                joined += ["*", word]
            else:
                joined.append(word)
        return super().parse_args(ctx, joined)


def numbers(kind: type, *, positive: bool = False, most: int | None = None) -> Callable[[str], tuple[Any, ...]]:
    def parse(text: str) -> tuple[Any, ...]:
        words = re.split(r"[\s,x]+", text.strip("()[], "))
        if not all(re.fullmatch(r"\d+" if kind is int else NUMBER, word) for word in words):
            raise ValueError(f"{text!r} is not {'whole ' if kind is int else ''}numbers with commas between them.")
        if positive and min(map(kind, words)) <= 0:
            raise ValueError(f"{text!r} must be above 0.")
        if most and len(words) > most:
            raise ValueError(f"{text!r} has more than {most} numbers.")
        return tuple(map(kind, words))

    return parse


def names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in text.split(",") if name.strip())


def formats(text: str) -> tuple[str, ...]:
    if text.lower() == "none":
        return ()
    if unknown := set(names(text.lower())) - {"pte", "tflite", "c"}:
        raise ValueError(f"There is no format {min(unknown)!r}. Choose among pte, tflite and c.")
    return names(text.lower())


def all_or_names(text: str) -> bool | tuple[str, ...]:
    return True if text == "*" else names(text)


def pair(kind: type) -> Callable[[str], tuple[str, Any]]:
    def parse(text: str) -> tuple[str, Any]:
        key, sign, value = text.rpartition("=")
        if not sign:
            raise ValueError(f"{text!r} has no '='.")
        if kind is int and not re.fullmatch(r"-?\d+", value.strip()):
            raise ValueError(f"{value!r} is not a whole number.")
        return key, kind(value)

    return parse


def named_path(text: str) -> tuple[str, Path]:
    name, sign, path = text.partition("=")
    if not sign:
        raise ValueError(f"{text!r} has no '='.")
    return name, Path(path).expanduser()


def fixed_input(text: str) -> tuple[str, float]:
    name, value = pair(str)(text)
    if not re.fullmatch(NUMBER, value.strip()):
        raise ValueError(f"{value!r} is not a number.")
    return name, int(value) if re.fullmatch(r"[-+]?\d+", value.strip()) else float(value)


def pinned_input(text: str) -> tuple[str, dict[str, Any]]:
    """`x:dtype=uint8,mean=1,2,3,std=4`, or for short `x:uint8`, as a name and the fields of a `requant.Input`."""
    # A file's names have colons of their own: serving_default_x:0, onnx::Conv_0.
    if not (match := re.fullmatch(r"([^=]+(?=:(?!\d))|[^=]+(?==))[:=]\s*([a-z]+\d+)?(.*)", text.strip())):
        raise ValueError(f"{text!r} is not like x:uint8,mean=127.5,std=127.5 or x:int8,scale=0.1,zero_point=0.")
    stray, *words = (word.strip(" ,;") for word in re.split(r"([a-z_]+)\s*=", match[3]))
    fields = dict(zip(words[::2], words[1::2], strict=True))
    if unknown := stray or min(fields.keys() - {"dtype", "scale", "zero_point", "mean", "std"}, default=""):
        raise ValueError(f"{unknown!r} is none of dtype=, scale=, zero_point=, mean= and std=.")
    figures = {key: numbers(float)(value) for key, value in fields.items() if key != "dtype"}
    alone = {key: value[0] for key, value in figures.items() if len(value) == 1}
    return match[1].strip(), {"dtype": fields.get("dtype", match[2]), **figures, **alone}


def pinned_output(text: str) -> tuple[int, dict[str, Any]]:
    """`0:int16,scale=0.01`, as an index and the fields of a `requant.Output`."""
    if not re.match(r"\s*-?\d+\s*[:=]", text) or re.search(r"(mean|std)\s*=", text):
        raise ValueError(
            f"{text!r} is not an output's index and fields, like 0:int16 or 0:int8,scale=0.1,zero_point=0."
        )
    index, fields = pinned_input(text)
    return int(index), fields


def size(text: str) -> int:
    match = re.fullmatch(r"(\d+(?:_\d+)*(?:\.\d+(?=\s*[KM]))?)\s*(?:([KM])i?B?|B)?", text.strip(), re.IGNORECASE)
    if not match:
        raise ValueError(f"{text!r} is not a size, such as 393216, 384KiB or 2MiB.")
    return int(float(match[1]) * {"": 1, "K": 2**10, "M": 2**20}[(match[2] or "").upper()])


def count(text: str) -> int:
    match = re.fullmatch(r"(\d{1,3}(?:,\d{3})+|\d+(?:_\d+)*|\d+\.\d+(?=\s*[KMe]))\s*([KM]|e\d)?", text.strip(), re.I)
    if not match:
        raise ValueError(f"{text!r} is not a whole number, such as 60000, 60k or 7.6M.")
    suffix = (match[2] or "").lower()
    return round(float(match[1].replace(",", "") + {"k": "e3", "m": "e6"}.get(suffix, suffix)))


def percent(text: str) -> float:
    if not re.fullmatch(NUMBER, number := text.strip().removesuffix("%").strip()) or not 0 <= float(number) <= 100:
        raise ValueError(f"{text!r} is not a percentage from 0 to 100, such as 92.5.")
    return float(number)


def decibels(text: str) -> float:
    if not (match := re.fullmatch(rf"({NUMBER})\s*(dB)?", text.strip(), re.IGNORECASE)):
        raise ValueError(f"{text!r} is not a number of dB, such as 30.")
    return float(match[1])


def delimiter(text: str) -> str:
    if len(character := {"tab": "\t", "\\t": "\t"}.get(text, text)) != 1 or character in '"\r\n':
        raise ValueError(f"{text!r} is not one character, or the word tab.")
    return character


def flag(name: str, kind: Any, metavar: str | None, about: str, **more: Any) -> Decorator:
    return click.option(name, type=kind, metavar=metavar, help=about, **more)


def mapping(name: str, parse: Callable[[str], tuple[Any, Any]], metavar: str, about: str) -> Decorator:
    return flag(name, parse, metavar, f"{about} Repeatable.", multiple=True, callback=lambda *given: dict(given[2]))


def switch(name: str, about: str) -> Decorator:
    """On for every tensor, or for those that it names."""
    return flag(name, all_or_names, "[NAMES]", about, is_flag=False, flag_value="*")


def together(*decorators: Decorator) -> Callable[[Function], Function]:
    def apply(function: Function) -> Function:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return apply


# Passed to `requant.compile` where given, so its defaults are the only ones. A new option is one line here.
COMPILE = {
    "target": flag("--target", str, "NAME", "The chip: see `requant targets`. Default: the recipe's."),
    "precision": flag("--precision", str, "NAME", "Such as a8w8 or a16w8. Default: auto."),
    "overrides": mapping("--overrides", pair(str), "GLOB=PRECISION", "Another precision for the modules that match."),
    "min_sqnr": flag("--min-sqnr", decibels, "DB", "The accuracy budget: the least SQNR of the worst output."),
    "max_drop": flag("--max-drop", percent, "POINTS", "Or the most percentage points of top-1 accuracy to lose."),
    "effort": flag("--effort", str, "NAME", "fast, normal or thorough. Default: normal."),
    "recipe": flag("--recipe", PATH, "FILE", "An earlier recipe.json, to replay with no search."),
    "state": mapping("--state", pair(int), "INPUT=OUTPUT", "An input that is fed from the output of that index."),
    "channels_last": switch("--channels-last", "Rank-4 inputs and outputs, or those named, are NHWC in the program."),
    "quantized_io": switch("--quantized-io", "HTP and cpu: inputs and outputs, or those named, are integers."),
    "system_config": flag("--system-config", str, "NAME", "Vela's system configuration."),
    "memory_mode": flag("--memory-mode", str, "NAME", "Vela's memory mode."),
    "vela_config": flag("--vela-config", PATH, "FILE", "Vela's .ini file."),
    "clock_mhz": flag("--clock-mhz", float, "MHZ", "Ethos-U: the NPU's clock. Default: the system configuration's."),
    "max_sram": flag("--max-sram", size, "BYTES", "Ethos-U: the most SRAM to use. K is 1,024 and M is 1,024 K."),
    "max_flash": flag("--max-flash", size, "BYTES", "Ethos-U: the most flash to use, for weights and commands."),
    "max_cycles": flag("--max-cycles", count, "N", "Ethos-U: the most cycles for one call, such as 60000 or 7.6M."),
    "max_milliseconds": flag("--max-milliseconds", float, "MS", "Ethos-U: the most time for one call."),
    "vtcm_mb": flag("--vtcm-mb", int, "MB", "HTP: the VTCM to compile for, where the chip has more than the default."),
    "shards": flag("--shards", int, "N", "Cut the program into this many."),
    "inputs": mapping(
        "--inputs",
        pinned_input,
        "NAME:FIELDS",
        "A raw or pinned input: x:uint8,mean=127.5,std=127.5 or x:int8,scale=0.1,zero_point=0.",
    ),
    "outputs": mapping("--outputs", pinned_output, "INDEX:FIELDS", "A pinned output: 0:int8,scale=0.1,zero_point=0."),
    "fallback": flag("--fallback", click.Choice(["host"]), None, "Run what the chip lacks on the host."),
    "tap": flag("--tap", str, "GLOB", "Also output the results of the modules that match. Repeatable.", multiple=True),
    "cut_at": flag(
        "--cut-at", str, "TENSOR", "ONNX and TFLite: an output in place of the file's. Repeatable.", multiple=True
    ),
    "device": flag("--device", str, "NAME", "Where to calibrate, round and train, such as cuda. Default: cpu."),
    "debug": flag("--debug", PATH, "DIR", "Write the graph after every pass here."),
}

# What `--no-NAME` passes, to override a recipe.
OFF: dict[str, Any] = {"channels_last": False, "quantized_io": False, "tap": ()}
negations = together(
    *(
        click.option(f"--no-{name}", is_flag=True, default=None, help=f"With --recipe: leave its --{name} out.")
        for name in (key.replace("_", "-") for key in OFF)
    )
)

# Passed to `requant.compile_llm` where given.
LANGUAGE = {
    "context": flag("--context", int, "N", "--llm: the most tokens in a prompt and its answer. Default: 256."),
    "source_length": flag("--source-length", int, "N", "--llm: the most tokens that an encoder of text reads."),
    "cache_bits": flag("--cache-bits", int, "BITS", "--llm, NPUs: 8 or 16. Default: measured, 16 with an encoder."),
    "calibration_tokens": flag("--calibration-tokens", int, "N", "--llm: how much text to calibrate on."),
    "trust_remote_code": click.option(
        "--trust-remote-code", is_flag=True, default=None, help="--llm: run the code in the model's repository."
    ),
}

training = together(
    flag("--training", PATH, "DATA", "Samples for fine-tuning. With them, the model may be pruned to meet a budget."),
    flag("--loss", str, "MODULE:NAME", "A loss for its labels, such as torch.nn.functional:cross_entropy."),
)

entries = mapping("--entries", named_path, "NAME=DATA", "An entry, and the calibration data that has its shapes.")
classes = flag("--classes", names, "NAMES", "The labels, in the order of the model's scores.")
weights = flag("--weights", FILE, "FILE", "A state dict or .safetensors, for a model given as code.")
encoding = flag("--encoding", str, "NAME", "Of text files, such as cp1252. Default: UTF-8 or UTF-16.")

data = together(
    flag(
        "--limit",
        click.IntRange(1),
        "N",
        "Only N samples, from all over the data. With state, and in `run`, the first.",
    ),
    flag("--columns", names, "NAMES", "The arrays or text columns that are the model's inputs, in order."),
    flag("--labels", str, "NAME|FILE", "The array, column or file that holds the labels."),
    flag("--layout", click.Choice(["nchw", "nhwc"], case_sensitive=False), None, "The order of an array's axes."),
    flag("--resize", numbers(int, positive=True, most=2), "N|H,W", "Scale pictures, then cut out the middle."),
    flag("--pixel-range", click.FloatRange(0, min_open=True), "N", "What a white pixel becomes. Pictures' default: 1."),
    flag("--mean", numbers(float), "NUMBERS", "Subtract this, for each channel or for all."),
    flag("--std", numbers(float, positive=True), "NUMBERS", "Then divide by this."),
    flag("--preprocessor", str, "ID|DIR", "Use this Hugging Face model's tokenizer or other preprocessor."),
    flag("--max-length", click.IntRange(1), "N", "Pad or cut text to N tokens. Default: the model's input, or 128."),
    flag("--sample-rate", click.IntRange(1), "HZ", "The model's: sound at another is refused. Default: calibration's."),
    click.option("--mono", is_flag=True, default=None, help="Take the mean of each sound file's channels."),
    flag("--full-scale", click.FloatRange(0, min_open=True), "N", "What the loudest sound becomes. Default: 1."),
    click.option("--header/--no-header", default=None, help="Whether a table's first row names its columns."),
    flag("--delimiter", delimiter, "CHARACTER", "What stands between a table's cells."),
    encoding,
)

model_and_data = together(
    flag("--calibration", PATH, "DATA", "Samples like those that the model will see."),
    flag("--evaluation", PATH, "DATA", "Other samples, on which accuracy is measured."),
    flag("--example", PATH, "DATA", "One sample, exactly as the model takes it."),
    flag(
        "--shape", numbers(int, positive=True), "SIZES", "An input's shape, with its batch. Repeatable.", multiple=True
    ),
    mapping("--fix", fixed_input, "NAME=NUMBER", "ONNX and TFLite: an input that is always this number."),
    weights,
    classes,
    data,
)
