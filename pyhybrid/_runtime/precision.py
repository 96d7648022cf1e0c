"""How precisely a device can compute."""

import torch

#: The kinds of device that cannot hold float64 or complex128.
WITHOUT_FLOAT64 = {"mps"}


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device that lacks it."""
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64


def device_with_float64(device: torch.device) -> torch.device:
    """Return where to do work that needs float64: on `device`, or on the CPU if that lacks it."""
    return torch.device("cpu") if device.type in WITHOUT_FLOAT64 else device
