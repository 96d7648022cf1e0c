"""Counts what a block of code asks of a device: launches, and waits for it."""

import contextlib
import dataclasses
import sys
import warnings
from pathlib import Path
from typing import NamedTuple

import torch

import pyhybrid

_PACKAGE = str(Path(pyhybrid.__file__).parent)


class Event(NamedTuple):
    """A launch or a wait."""

    #: An aten operator's name, `"triton"`, `"upload"` or `"download"`.
    name: str
    #: The innermost line of pyhybrid that led to it, such as `"_planning/joins.py:40"`, or `"outside"`.
    place: str


@dataclasses.dataclass
class Counts:
    """Events in order. A failed `assert not counts.waits` shows where each came from."""

    #: None on CUDA, which does not report them.
    launches: list[Event] | None
    waits: list[Event]


_open: list[Counts] = []


def place():
    frame = sys._getframe()
    while frame and not frame.f_code.co_filename.startswith(_PACKAGE):
        frame = frame.f_back
    return f"{frame.f_code.co_filename[len(_PACKAGE) + 1 :]}:{frame.f_lineno}" if frame else "outside"


def launch(name):
    for counts in _open:
        counts.launches.append(Event(name, place()))


def wait(name):
    for counts in _open:
        counts.waits.append(Event(name, place()))


@contextlib.contextmanager
def on_standin():
    """Collect what the stand-in reports, from all threads."""
    _open.append(Counts([], []))
    try:
        yield _open[-1]
    finally:
        _open.pop()


@contextlib.contextmanager
def on_cuda():
    """Collect the waits that torch warns of."""
    counts = Counts(None, [])

    def note(message, *_):
        if "called a synchronizing" in str(message):
            counts.waits.append(Event("synchronise", place()))

    with warnings.catch_warnings(action="always"):
        warnings.showwarning = note
        torch.cuda.set_sync_debug_mode("warn")
        try:
            yield counts
        finally:
            torch.cuda.set_sync_debug_mode("default")
