"""Fused GPU kernels, compiled by Triton."""

from pyhybrid._kernels.triton.rows import reduce_rows

__all__ = ["reduce_rows"]
