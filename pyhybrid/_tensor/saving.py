"""The saved form of a tensor: its constructor's arguments under a format version, and no caches."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from pyhybrid.checks import InputError

FORMAT_VERSION = 1
_KEYS = {"version", "arguments", "checksum", "attributes"}


def state_of(arguments: dict[str, Any], entries: Tensor, attributes: dict[str, Any]) -> dict[str, Any]:
    """Return what to pickle. `entries` are the indices or the mask, and `attributes` those of a subclass."""
    return {"version": FORMAT_VERSION, "arguments": arguments, "checksum": _checksum(entries), "attributes": attributes}


def restore(state: Any, construct: Callable[[dict[str, Any]], Tensor]) -> dict[str, Any]:
    """Validate a saved state by constructing from it, and return the subclass's attributes."""
    version = state.get("version") if isinstance(state, dict) else None
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"the saved tensor has format version {version}, above {FORMAT_VERSION}; upgrade pyhybrid")
    try:
        if not isinstance(version, int) or version < 1 or state.keys() != _KEYS:
            raise InputError(f"it must hold {', '.join(sorted(_KEYS))}")
        entries = construct(state["arguments"])
        attributes = dict(state["attributes"])
        if not entries.is_meta and _checksum(entries) != state["checksum"]:
            raise InputError("its indices or mask differ from those that were saved")
    except (TypeError, ValueError, LookupError) as error:
        raise InputError(f"the saved tensor is damaged: {error}") from None
    return attributes


def _checksum(entries: Tensor) -> int | None:
    return None if entries.is_meta else int(entries.sum())
