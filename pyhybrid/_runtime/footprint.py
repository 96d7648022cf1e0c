"""Measures the memory that a cached value keeps alive."""

import functools
from collections.abc import Hashable, Iterable, Sequence

import torch
from torch import Tensor

from pyhybrid._runtime import private

#: What the Python objects around one cached value take, roughly.
_OVERHEAD = 2048
_BY_VIEWS = "_pyhybrid_counted_by_views"
_LEAVES = frozenset({int, bool, float, str, type(None), slice, torch.dtype, torch.device})


class Footprint:
    """The tensors' memory that some values reach, through containers and the attributes of our own classes."""

    __slots__ = ("_storages", "dicts", "nbytes")

    def __init__(self) -> None:
        self.nbytes = 0
        #: The dicts that were met, by id. They are where a value can grow later.
        self.dicts: dict[int, dict[Hashable, object]] = {}
        self._storages: set[int] = set()

    def add(self, value: object) -> int:
        """Count what `value` reaches and was not counted before, and return that. A view counts as its storage."""
        before = self.nbytes
        self.nbytes += _OVERHEAD
        pending: list[Iterable[object]] = [(value,)]
        seen = set()
        while pending:
            for part in pending.pop():
                if type(part) in _LEAVES or id(part) in seen:
                    continue
                seen.add(id(part))
                if isinstance(part, (tuple, list)):
                    pending.append(part)
                elif isinstance(part, Tensor):
                    self._add_tensor(part)
                elif isinstance(part, dict):
                    self.dicts[id(part)] = part
                    pending.append(list(part.values()))  # a copy, as other threads may add to it
                else:
                    pending.append(_attributes(part))
        return self.nbytes - before

    def _add_tensor(self, tensor: Tensor) -> None:
        if not private.has_storage(tensor):
            return
        storage = tensor.untyped_storage()
        is_part = hasattr(storage, _BY_VIEWS)
        identity = id(tensor if is_part else storage)
        if identity not in self._storages:
            self._storages.add(identity)
            self.nbytes += tensor.nbytes if is_part else storage.nbytes()


def count_by_views(buffer: Tensor) -> None:
    """Have each view of a buffer that many values share count as itself, and not as the whole."""
    setattr(buffer.untyped_storage(), _BY_VIEWS, True)


def _attributes(thing: object) -> list[object]:
    kind: type = type(thing)
    names = _names(kind)
    if names is None:
        return []
    found = [getattr(thing, name, None) for name in names]
    return found if hasattr(thing, "MEASURED") else found + list(getattr(thing, "__dict__", {}).values())


@functools.cache
def _names(kind: type) -> Sequence[str] | None:
    """Return the slots to look at or, to save time, those attributes that a class lists as `MEASURED`."""
    # A torch_sparse matrix that a walk keeps is an ordinary object that holds tensors, as ours are.
    if not kind.__module__.startswith(("pyhybrid.", "torch_sparse.")):
        return None
    return getattr(kind, "MEASURED", [name for base in kind.__mro__ for name in vars(base).get("__slots__", ())])
