"""The memory that batching and the samplers ask for, against what the process then takes."""

import json
import sys

import pytest
import torch

from pyhybrid import SparseTensor
from pyhybrid._runtime import memory
from pyhybrid.data import Collate, EdgeRooted, KHop, Resistance, ShortestPaths
from tests.processes import run

MEASURE = r"""
import json, re, torch
from pathlib import Path
from pyhybrid._runtime import memory
from pyhybrid.data import *

def status(name):
    return 1024 * int(re.search(name + r":\s+(\d+)", Path("/proc/self/status").read_text())[1])

def graph(nodes, degree):
    edges = torch.randint(nodes, (2, nodes * degree // 2))
    return {"edge_index": torch.cat([edges, edges.flip(0)], 1), "num_nodes": nodes}

torch.manual_seed(0)
asked, found = [], {}
memory.require = lambda nbytes, *_: asked.append(nbytes)
for collate, graphs in [
    (Collate(KHop(3)), [graph(2000, 8)]),
    (Collate(EdgeRooted(1)), [graph(1000, 24)]),
    (Collate(ShortestPaths()), [graph(1000, 6)]),
    (Collate(Resistance()), [graph(100, 6)] * 80),
    (Collate(KHop(1), "masked"), [graph(1500, 2)] * 4),
    (Collate(ShortestPaths(), "masked"), [graph(400, 6)] * 5),
    (Collate(), [{"num_nodes": 2_000_000}]),
]:
    collate([graph(100, 6)] * 20)  # compiles
    asked.clear()
    Path("/proc/self/clear_refs").write_text("5")  # forgets the peak
    before = status("VmRSS")
    collate(graphs)
    found[str(collate)] = max(asked) / (status("VmHWM") - before)
print(json.dumps(found))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_estimates_are_near_the_peak():
    # With this setting, glibc hands freed arrays back at once.
    ratios = json.loads(run(MEASURE, MALLOC_MMAP_THRESHOLD_="65536"))
    assert len(ratios) == 7
    assert all(0.85 < ratio < 2 for ratio in ratios.values()), ratios


def star(nodes):
    spokes = torch.stack([torch.zeros(nodes - 1).long(), torch.arange(1, nodes)])
    return {"edge_index": torch.cat([spokes, spokes.flip(0)], 1)}


def adjacency(graphs):
    return SparseTensor(Collate()(graphs).edge_index)


STAR, MANY = [star(2000)], [star(20)] * 100


@pytest.mark.parametrize(
    ("refused", "remedy", "remedied"),
    [
        (lambda: Collate(KHop(2))(STAR), "fewer hops", lambda: Collate(KHop(1))(STAR)),
        (lambda: Collate(EdgeRooted(1))(STAR), "fewer hops", lambda: Collate(EdgeRooted(0))(STAR)),
        (lambda: Collate(ShortestPaths())(STAR), "KHop, or fewer or smaller graphs", lambda: Collate(KHop(1))(STAR)),
        (lambda: Resistance()(adjacency(MANY)), "pass the sizes", lambda: Resistance()(adjacency(MANY), [20] * 100)),
        (lambda: Collate(KHop(1), "masked")(STAR * 9), 'layout="sparse"', lambda: Collate(KHop(1))(STAR * 9)),
        (lambda: Collate()([{"edge_index": [[10**9], [10**9 + 1]]}]), "from 0", lambda: Collate()([star(2)])),
    ],
)
def test_each_refusal_names_a_remedy_that_works(monkeypatch, refused, remedy, remedied):
    monkeypatch.setattr(memory, "capacity", lambda device: 200_000_000)
    with pytest.raises(MemoryError, match=remedy):
        refused()
    remedied()
