"""Replace a set of files in a folder, so that a process killed at any point leaves the old set or the new one.

The new files are written to a hidden staging folder. All old files then move aside, and the new ones move in, so the
two sets never mix. The last rename commits. Until then the staging folder holds all that `recover` needs to go back.
The folder itself stays, since it may hold the user's files, or be a mount point or the working directory.
"""

from __future__ import annotations

import hashlib
import os
import shutil
import signal
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

_STAGING = ".requant-"
_OLD, _NEW = _STAGING, ".new"  # In a staging folder: the old files, and an empty file for each new one's name.


def replace_files(folder: Path, files: Mapping[str, bytes], last: str, old: Callable[[], Iterable[str]]) -> None:
    """`last` is the file whose arrival commits. `old` names those to replace or delete, once no other save runs."""
    if not folder.exists():
        _create(folder, files)
        return
    with _locked(folder), _termination_deferred():
        _undo_all(folder, last)
        replaced, staging = sorted(old(), key=lambda name: name != last), folder / _staging_name(folder)
        try:
            _write(staging, files)
            _write(staging / _NEW, dict.fromkeys(files, b""))
            (staging / _OLD).mkdir()
            for name in replaced:
                (folder / name).replace(staging / _OLD / name)
            for name in sorted(files, key=lambda name: name == last):
                (staging / name).replace(folder / name)
        except BaseException:
            with suppress(OSError):
                if not (staging / last).exists() and (staging / _OLD).exists():
                    (folder / last).replace(staging / last)  # The caller sees a failure, so nothing may have changed.
            raise
        finally:
            with suppress(OSError):  # What stays is undone by the next load or save.
                _undo(folder, staging, last)


def recover(folder: Path, last: str) -> None:
    """Undo what a killed save left, if the folder can be written to."""
    with suppress(OSError):
        if _stagings(folder):
            with _locked(folder) as locked:
                if locked or not (folder / last).exists():  # Without a lock, that save may still be running.
                    _undo_all(folder, last)


def _create(folder: Path, files: Mapping[str, bytes]) -> None:
    new_parents = [parent for parent in folder.parents if not parent.exists()]
    staging = folder.parent / f"{_staging_name(folder)}.new"
    with _termination_deferred():
        try:
            folder.parent.mkdir(parents=True, exist_ok=True)
            with _locked(folder.parent):
                try:
                    shutil.rmtree(staging, ignore_errors=True)  # A killed save's.
                    _write(staging, files)
                    staging.rename(folder)
                finally:
                    shutil.rmtree(staging, ignore_errors=True)
        finally:
            for parent in new_parents:
                with suppress(OSError):
                    parent.rmdir()  # Only if it stayed empty.


def _staging_name(folder: Path) -> str:
    return _STAGING + hashlib.sha256(os.fsencode(folder.name)).hexdigest()[:16]


def _stagings(folder: Path) -> list[Path]:
    return [path for path in folder.glob(_STAGING + "[0-9a-f]" * 16) if _is_folder(path)]


def _is_folder(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _write(folder: Path, files: Mapping[str, bytes]) -> None:
    folder.mkdir()
    for name, data in files.items():
        with (folder / name).open("wb") as file:
            if file.write(data):
                file.flush()
                os.fsync(file.fileno())


def _undo_all(folder: Path, last: str) -> None:
    for staging in _stagings(folder):
        _undo(folder, staging, last)


def _undo(folder: Path, staging: Path, last: str) -> None:
    """Go back, unless the save committed, and remove the staging folder. This too may be killed at any point."""
    if _is_folder(aside := staging / _OLD) and (staging / last).exists():
        for name in os.listdir(staging / _NEW) if _is_folder(staging / _NEW) else ():
            if not (staging / name).exists() and (folder / name).exists():
                (folder / name).replace(staging / name)
        for name in sorted(os.listdir(aside), key=lambda name: name == last):
            (aside / name).replace(folder / name)
        aside.rmdir()
    shutil.rmtree(staging)


@contextmanager
def _locked(folder: Path) -> Iterator[bool]:
    """Wait for other saves. Gives whether the system has such locks, which end with their process."""
    with ExitStack() as stack:
        locked = False
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
                fcntl.flock(descriptor, fcntl.LOCK_EX)
                locked = True
        yield locked


@contextmanager
def _termination_deferred() -> Iterator[None]:
    """SIGTERM ends Python with no cleanup, so it waits until the block is done."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        yield
        return
    received: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: received.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if received:
            signal.raise_signal(signal.SIGTERM)
