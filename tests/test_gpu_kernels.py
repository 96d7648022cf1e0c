"""Every variant of the Triton kernel compiles for real GPUs, which needs none to be present."""

import pytest

from tests.conftest import require
from tests.processes import run

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("capability", [80, 90])
def test_every_variant_compiles_and_no_size_causes_another(capability):
    require("triton")
    assert int(run(f"from tests import gpu_variants; gpu_variants.main({capability})", TRITON_INTERPRET="0")) > 50
