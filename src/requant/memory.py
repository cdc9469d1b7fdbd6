"""Hand freed memory back to the system, before a vendor's compiler wants its share."""

from __future__ import annotations

import ctypes
import gc
import platform


def release() -> None:
    gc.collect()
    if platform.libc_ver()[0] == "glibc":  # It keeps what was freed between blocks that are still in use.
        ctypes.CDLL(None).malloc_trim(0)
