"""Runs a C function on torch's own threads.

After a torch operation its OpenMP workers keep spinning, so threads from any other pool compete
with them. Borrowing that team avoids a second pool, follows `torch.set_num_threads`, and leaves
the process's settings as they were.
"""

import ctypes
import os
import threading
from collections.abc import Callable

import torch

from pyhybrid._runtime import private

# The OpenMP runtime is one of the libraries that torch's extension module links to.
_fork_team = getattr(ctypes.CDLL(private.EXTENSION_FILE), "GOMP_parallel", None)
if _fork_team is not None:
    _fork_team.argtypes = ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint
    _fork_team.restype = None

_IMPORTING_PROCESS = os.getpid()
Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)

#: Held around every compile, and the import of a back end. A fork waits for it: the child would otherwise
#: inherit the compiler's own locks, held by a thread that it doesn't have.
COMPILING = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=COMPILING.acquire, after_in_parent=COMPILING.release, after_in_child=COMPILING.release)


def available() -> int:
    """Return how many threads a kernel may use. OpenMP's team does not survive a fork."""
    return torch.get_num_threads() if os.getpid() == _IMPORTING_PROCESS else 1


def run(function: Callable[[int], None], argument: int, threads: int) -> None:
    """Call `function(argument)` once on each of `threads` threads, without the GIL."""
    if _fork_team is not None:
        _fork_team(function, argument, threads, 0)
        return
    helpers = [threading.Thread(target=function, args=(argument,)) for _ in range(threads - 1)]
    for helper in helpers:
        helper.start()
    function(argument)
    for helper in helpers:
        helper.join()
