"""Lets PyG and torch_sparse be imported. They call `torch.jit.script`, which torch keeps under a private name."""

import torch
from torch.jit import _script


def restore() -> None:
    """Give the function its public name back."""
    vars(torch.jit).setdefault("script", _script.script)
