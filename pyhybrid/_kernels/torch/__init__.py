"""Kernels in plain torch, for any device, and on torch_scatter."""
