"""Runs Triton's kernels, as compiled for a real GPU, on the host's memory.

`driver.py` takes the place of CUDA's driver. `ptx.py` parses a kernel, `decoder.py` turns it into instructions, and
`machine.py` runs those on the interpreter in the C files. That is built once, so a new kernel needs no C compiler.

It checks what a GPU would not: that every access lies inside a tensor that was passed. It cannot tell the time that a
kernel takes, or what `ptxas` makes of the PTX. Approximate instructions, such as `ex2.approx`, are rounded correctly.
"""

from tests.emulator.driver import install
from tests.emulator.machine import KernelFault

__all__ = ["KernelFault", "install"]
