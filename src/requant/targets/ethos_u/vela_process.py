"""Vela's process. For a small model, importing Vela takes most of a run, so a series of runs can share one import."""

from __future__ import annotations

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from pathlib import Path

_WORKER: ContextVar[Callable[[], subprocess.Popen[str]] | None] = ContextVar("vela_worker", default=None)


@contextmanager
def one_import() -> Iterator[None]:
    """Within this, runs are forked from one worker, on a system that can fork. The first run starts it."""
    with ExitStack() as stack:

        @cache
        def worker() -> subprocess.Popen[str]:
            process = _python(str(Path(__file__).with_name("vela_worker.py")), stderr=subprocess.DEVNULL)
            stack.callback(process.communicate)
            return process

        if _WORKER.get() is None and hasattr(os, "fork"):
            stack.callback(_WORKER.reset, _WORKER.set(worker))
        yield


def run(arguments: list[str], scratch: Path) -> tuple[int, str]:
    """The exit status, which is negative for a signal, and what Vela printed."""
    if (started := _WORKER.get()) and (worker := started()).stdout and worker.poll() is None:
        log = scratch / "vela.log"
        with suppress(BrokenPipeError):
            print(json.dumps([arguments, str(log)]), file=worker.stdin, flush=True)
        if status := worker.stdout.readline():  # Otherwise the worker is gone, and a plain run tells why.
            return int(status), log.read_text("utf-8", "replace")
    with _python("-m", "ethosu.vela", *arguments, stderr=subprocess.STDOUT) as process:
        printed, _ = process.communicate()
    return process.returncode, printed


def _python(*arguments: str, stderr: int) -> subprocess.Popen[str]:
    """-P: a module in the user's working folder must not stand in for one of Vela's."""
    return subprocess.Popen(
        [sys.executable, "-P", "-X", "utf8", *arguments],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=stderr,
        encoding="utf-8",
        errors="replace",
    )
