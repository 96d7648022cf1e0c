"""How precisely a device can compute."""

import torch

#: The kinds of device that cannot hold float64 or complex128.
WITHOUT_FLOAT64 = {"mps"}


def widest_float(device: torch.device) -> torch.dtype:
    """Return float64, or float32 on a device that lacks it."""
    return torch.float32 if device.type in WITHOUT_FLOAT64 else torch.float64
