"""The short example scripts run, and print what they are meant to show."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture
def printed(capsys):
    def printed(name):
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return printed


def test_normalise(printed):
    assert printed("normalise.py") == [
        "stored: 5 of 6000",
        "equals the dense result: True",
        "zeros counted: [0.0, 1.0, 0.5, 0.25]",
        "zeros skipped: [0.0, 1.0, 0.5]",
        "zeros masked: [0.0, 1.0, 0.5]",
    ]


def test_construction(printed):
    _, *entries, agreement, flipped, short, mask, means, lengths = printed("construction.py")
    assert entries == ["  (0, 3): 5.", "  (1, 0): 6.", "  (1, 2): 7."]
    assert agreement == "both layouts agree: True"
    assert "indices.T or use SparseTensor.from_points" in flipped
    assert "too few dims" in short
    assert mask == "mask: [[True, True, True], [True, False, False]]"
    assert means == "means: [3.0, 5.0]"
    assert lengths == "from lengths: [[1, 2, 6], [5, 0, 0]]"


def test_metadata(printed):
    assert printed("metadata.py") == [
        "shared: {'year': 2024}",
        "Rainfall B2 south [1.0]",
        "Rainfall A1 north [0.25, 0.75]",
        "loaded: {'site': 'south', 'year': 2024}",
    ]
