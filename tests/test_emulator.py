"""The emulator catches what it promises to. `test_compiled_kernels.py` compares its arithmetic with torch's."""

import pytest
import torch

from tests.conftest import require
from tests.processes import run

require("triton")

from tests.emulator import KernelFault  # noqa: E402
from tests.emulator.decoder import decoded  # noqa: E402
from tests.emulator.machine import Program  # noqa: E402


def emulate(body, tensor, warps=1, shared_bytes=16):
    """Run PTX in which `%r0` is the thread, `%rd0` the tensor's address, and `%rd1` that of the thread's four bytes."""
    text = f"""
        .visible .entry kernel(.param .u64 .ptr .global .align 1 kernel_param_0) {{
            ld.param.b64 %rd0, [kernel_param_0];
            mov.u32 %r0, %tid.x;
            mad.wide.u32 %rd1, %r0, 4, %rd0;
            {body}
        }}"""
    start = tensor.data_ptr()
    Program(decoded(text), warps, shared_bytes).run((1, 1, 1), [start], [(start, start + tensor.nbytes)])
    return tensor


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %r1, [%rd1+4];", "out of bounds in thread 63 of program 0: ld.global.b32"),
        ("st.global.b32 [%rd1+-4], %r0;", "out of bounds in thread 0 "),
        ("ld.global.v4.b32 {%r1, %r2, %r3, %r4}, [%rd1];", "misaligned access in thread 1 "),
        ("st.shared.b32 [global_smem+16], %r0;", "out of bounds"),
        ("setp.eq.b32 %p1, %r0, 5; @%p1 ret; bar.sync 0;", "a barrier that lanes miss in thread 5 "),
        ("setp.lt.u32 %p1, %r0, 32; @%p1 ret; bar.sync 0;", "a barrier that warps miss"),
    ],
)
def test_faults(body, message):
    with pytest.raises(KernelFault, match=message):
        emulate(body, torch.zeros(64), warps=2)


def test_a_vector_must_end_inside_its_tensor():
    with pytest.raises(KernelFault, match="out of bounds"):
        emulate("ld.global.v4.b32 {%r1, %r2, %r3, %r4}, [%rd0];", torch.zeros(3))


def test_a_masked_lane_touches_nothing():
    memory = torch.zeros(32, dtype=torch.int32)
    emulate("setp.ge.u32 %p1, %r0, 3; @!%p1 st.global.b32 [%rd1], 7;", memory[:3])
    assert memory.tolist() == [7] * 3 + [0] * 29


def test_shared_memory_starts_as_garbage():
    assert emulate("ld.shared.b32 %r1, [global_smem]; st.global.b32 [%rd1], %r1;", torch.zeros(32)).all()


def test_lanes_that_part_meet_again_at_a_shuffle():
    body = """
        mov.b32 %r1, 0;
        $L__again: add.s32 %r1, %r1, 1; setp.le.s32 %p1, %r1, %r0; @%p1 bra $L__again;
        shfl.sync.bfly.b32 %r2, %r1, 31, 31, -1;
        st.global.b32 [%rd1], %r2;"""
    assert emulate(body, torch.zeros(32, dtype=torch.int32)).tolist() == list(range(32, 0, -1))


@pytest.mark.parametrize(("name", "dtype"), [("f16", torch.float16), ("bf16", torch.bfloat16)])
def test_narrow_floats_round_as_in_torch(name, dtype):
    info = torch.finfo(dtype)
    ties = [1 + info.eps / 2, 1 + 3 * info.eps / 2, 2 - info.eps / 2, info.tiny * info.eps * 1.5, info.max * 1.003]
    numbers = torch.cat([torch.tensor([0, torch.inf, torch.nan, info.max, *ties]), 7 ** torch.linspace(-12, 8, 23)])
    numbers = torch.cat([numbers, -numbers])
    body = f"""
        ld.global.b32 %r1, [%rd1]; cvt.rn.{name}.f32 %rs1, %r1;
        cvt.f32.{name} %r2, %rs1; st.global.b32 [%rd1], %r2;"""
    rounded = emulate(body, numbers.clone(), warps=2)
    torch.testing.assert_close(rounded, numbers.to(dtype).float(), rtol=0, atol=0, equal_nan=True)


def test_an_unknown_instruction_is_refused():
    with pytest.raises(NotImplementedError, match=r"cannot run: atom\.global"):
        emulate("atom.global.add.u32 %r1, [%rd0], 1;", torch.zeros(1))


def test_the_launcher_reports_each_launch_and_checks_its_arguments():
    script = """
        import pytest, torch
        from pyhybrid._kernels.triton.launch import _jitted
        from tests import emulator

        launches, out = [], torch.zeros(4, dtype=torch.int32)
        emulator.install(launches.append)
        fill = _jitted("def reduce_rows(out, n: tl.int32):\\n    tl.store(out + tl.arange(0, 4), n)\\n", ("n",))
        launch = fill.warmup(out, 0, grid=(1,))[1, 1, 1]
        launch(out, -(2**31))
        assert out.tolist() == [-(2**31)] * 4
        with pytest.raises(OverflowError, match="n is 2147483648, which does not fit i32"):
            launch(out, 2**31)
        with pytest.raises(emulator.KernelFault, match="out of bounds"):
            launch(out[:3], 1)
        print([number for _, number in launches])
    """
    assert run(script, TRITON_INTERPRET="0") == str([-(2**31), 2**31, 1])
