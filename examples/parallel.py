"""What the examples need to run on one process, or on several under torchrun."""

import argparse
import contextlib
import os
from collections.abc import Iterator

import torch
import torch.distributed as dist
from torch import Tensor


def device(text: str) -> torch.device:
    """Parse the name of a device that exists. Under torchrun, `cuda` is the GPU of the process's local rank."""
    kind, colon, number = text.partition(":")
    if text == "cpu":
        return torch.device(text)
    if text == "mps":
        if not torch.backends.mps.is_available():
            raise argparse.ArgumentTypeError("there is no mps; it needs a Mac with a GPU that torch supports")
        return torch.device(text)
    if kind != "cuda" or (colon and not number.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not cpu, cuda, cuda:NUMBER or mps")
    if colon and int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > 1:
        raise argparse.ArgumentTypeError("each process needs a GPU of its own; pass cuda without a number")
    index = int(number or os.environ.get("LOCAL_RANK", 0))
    if index >= torch.cuda.device_count():
        raise argparse.ArgumentTypeError(f"there is no cuda:{index}; torch finds {torch.cuda.device_count()} GPUs")
    return torch.device(kind, index)


@contextlib.contextmanager
def processes(on: torch.device) -> Iterator[None]:
    """Join the other processes, if torchrun started this one."""
    if on.type == "cuda":
        torch.cuda.set_device(on)
    if dist.is_torchelastic_launched():
        dist.init_process_group("nccl" if on.type == "cuda" else "gloo")
    try:
        yield
    finally:
        if dist.is_initialized():
            dist.destroy_process_group()


def place() -> tuple[int, int]:
    """Return this process's rank, and the number of processes."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def summed(tensor: Tensor) -> Tensor:
    """Add a tensor up over the processes, in place."""
    if dist.is_initialized():
        dist.all_reduce(tensor)
    return tensor
