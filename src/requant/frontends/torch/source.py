"""Where the user wrote an operation."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import AbstractContextManager
from functools import lru_cache
from pathlib import Path, PureWindowsPath
from traceback import StackSummary
from typing import Any
from unittest.mock import patch

import torch
from torch import fx

from requant.ir import Source

_FRAME = re.compile(r'File "([^"]+)", line (\d+)')
# PyTorch here, or installed on the machine that wrote a .pt2 file. The user may have a folder named torch too.
_LIBRARY = re.compile(
    rf"^{re.escape(str(Path(torch.__file__).parent))}[/\\]|-packages[/\\](torch|torchao)[/\\]"
    r"|[/\\]requant[/\\]frontends[/\\]|contextlib\.py$|^<(eval_with_key|frozen|string>)"
)


def source_of(node: fx.Node) -> Source:
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    module = next((path for path in reversed(paths) if path and "_empty_nn_module_stack" not in path), "")
    return Source(module, _line_in(node.meta.get("stack_trace") or ""))


def users_line(frames: Iterable[tuple[str, object]]) -> str:
    """The innermost frame that is the user's. A model made of PyTorch's modules alone has none."""
    own = [frame for frame in frames if not _LIBRARY.search(frame[0])]
    # A Windows path is split at both kinds of slash, and a .pt2 file may come from anywhere.
    return next((f"{PureWindowsPath(file).name}:{line}" for file, line in reversed(own)), "")


def recording_helpers() -> AbstractContextManager[Any]:
    """While tracing, record the frames of helper functions too. PyTorch keeps only those named `forward`."""

    def inside_the_model(tracer: object, frames: StackSummary) -> StackSummary:
        start = max((index for index, frame in enumerate(frames) if frame.name == "_export_for_training"), default=0)
        own = [frame for frame in frames[start:] if not _LIBRARY.search(frame.filename)]
        return StackSummary.from_list((own or [frame for frame in frames[start:] if frame.name == "forward"])[-1:])

    return patch.object(fx.proxy.TracerBase, "_filter_traceback_frames", inside_the_model)


@lru_cache(maxsize=1024)
def _line_in(stack_trace: str) -> str:
    return users_line(_FRAME.findall(stack_trace))
