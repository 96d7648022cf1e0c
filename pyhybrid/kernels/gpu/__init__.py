"""Fused GPU kernels, compiled by Triton."""

from pyhybrid.kernels.gpu.rows import reduce_rows

__all__ = ["reduce_rows"]
