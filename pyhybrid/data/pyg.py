"""Takes a batch of PyG's own apart, to be joined again."""

from typing import Any

from torch import Tensor

from pyhybrid.checks import InputError
from pyhybrid.data.graphs import is_plain

_REMEDY = "set it on each graph before batching, or on the batch that Collate returns"


def is_batch(value: object) -> bool:
    """Tell whether a value is PyG's `Batch`."""
    return hasattr(value, "to_data_list")


def taken_apart(batch: Any) -> tuple[list[Any], dict[str, Tensor]]:
    """Return the graphs, and the vectors that the loader's `follow_batch` added.

    PyG cuts each field where it was joined. So it would silently drop a new field, or the rows that one has gained.
    """
    try:
        graphs = batch.to_data_list()
    except (RuntimeError, IndexError, KeyError) as error:
        raise InputError(f"PyG cannot take this batch apart ({error}); if a field was changed, {_REMEDY}") from None
    followed = {}
    for name, value in batch.to_dict().items():
        if name in graphs[0]:
            if is_plain(value) and value.numel() != sum(graph[name].numel() for graph in graphs):
                raise InputError(f"{name} has changed its size since PyG made the batch; {_REMEDY}")
        elif name.endswith(("_batch", "_ptr")) and name.rpartition("_")[0] in graphs[0]:
            followed[name] = value
        elif name not in ("batch", "ptr", "num_nodes"):
            raise InputError(f"{name} was added after PyG made the batch; {_REMEDY}")
    return graphs, followed
