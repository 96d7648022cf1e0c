"""Every public call gives the CPU's results on a device."""

import re

import pytest

from tests.devices.calls import CALLS, KINDS, NAMES, inputs
from tests.devices.comparison import agree

pytestmark = pytest.mark.usefixtures("like_cuda_or_mps")


@pytest.mark.parametrize(("kind", "source"), [(kind, source) for kind in KINDS for source in CALLS[kind]])
def test_call(device, kind, source):
    used = {name: value for name, value in inputs(kind).items() if re.search(rf"\b{name}\b", source)}
    agree(eval(f"lambda {', '.join(used)}: ({source})", dict(NAMES)), device, *used.values())
