"""Show which layers tell apart graphs that message passing cannot.

Each network keeps its random weights and maps a graph to a vector, in float64. It separates a pair if the two vectors
differ by more than rounding can explain. As a check on that threshold, it must never separate a graph from a
relabelling of itself.
"""

import argparse
import sys
from typing import Any

import networkx as nx
import torch
from options import positive
from readers.files import FileError
from readers.graph6 import Pair, read_pairs
from torch import Tensor, nn

import pyhybrid.nn as hnn
from pyhybrid import spmm
from pyhybrid.data import Batch, Collate, EdgeRooted, KHop, ShortestPaths

LAYERS = (
    hnn.NGNNConv,
    hnn.SSWLConv,
    hnn.DSSGNNConv,
    hnn.GNNAKConv,
    hnn.SUNConv,
    hnn.PPGNConv,
    hnn.EdgeTransformerConv,
    hnn.I2Conv,
)
BASELINE = "message passing"
WIDTH = 16
#: Two vectors differ if their distance is above this share of the longer one's length. Rounding is near 1e-16.
THRESHOLD = 1e-11


def generated_pairs() -> dict[str, Pair]:
    """Return pairs of regular graphs of one size and degree, which all look alike to message passing."""
    cycle, union, circulant = nx.cycle_graph, nx.disjoint_union, nx.circulant_graph
    rooks = nx.cartesian_product(nx.complete_graph(4), nx.complete_graph(4))
    shrikhande = nx.grid_2d_graph(4, 4, periodic=True)
    shrikhande.add_edges_from(((i, j), ((i + 1) % 4, (j + 1) % 4)) for i in range(4) for j in range(4))
    return {
        "a hexagon, and two triangles": (cycle(6), union(cycle(3), cycle(3))),
        "an octagon, and two squares": (cycle(8), union(cycle(4), cycle(4))),
        "a triangular prism, and K3,3": (nx.circular_ladder_graph(3), nx.complete_bipartite_graph(3, 3)),
        "a pentagonal prism, and the Petersen graph": (nx.circular_ladder_graph(5), nx.petersen_graph()),
        "11-cycles with chords of length 2, and of 3": (circulant(11, [1, 2]), circulant(11, [1, 3])),
        "the 4 x 4 rook's graph, and the Shrikhande graph": (rooks, shrikhande),
    }


def record(graph: nx.Graph, labels: Tensor) -> dict[str, Any]:
    """Return a graph as `Collate` takes it, with its nodes numbered by `labels`."""
    label = dict(zip(graph, labels.tolist(), strict=True))
    edges = torch.tensor([(label[u], label[v]) for u, v in graph.edges], dtype=torch.int64).view(-1, 2).T
    return {"edge_index": torch.cat([edges, edges.flip(0)], 1), "num_nodes": len(graph)}


def mlp() -> hnn.MLP:
    """Return a smooth perceptron. ReLU is linear in parts, where different sets of inputs can have the same sum."""
    return hnn.MLP(WIDTH, WIDTH, norm="layer", activation=nn.Tanh)


class MessagePassing(nn.Module):
    """An ordinary GNN, which separates no more than the Weisfeiler-Lehman test."""

    sampler = None

    def __init__(self, rounds: int) -> None:
        super().__init__()
        self.start = nn.Parameter(torch.randn(WIDTH))
        self.messages, self.readout = nn.ModuleList(mlp() for _ in range(rounds)), mlp()

    def forward(self, batch: Batch) -> Tensor:
        """Return one vector for each graph."""
        h = self.start.expand(sum(batch.sizes), WIDTH)
        for message in self.messages:
            h = h + spmm(batch.A, 1, message(h))
        return hnn.pool_nodes(self.readout(h), batch.nodes)


class HigherOrder(nn.Module):
    """A stack of one kind of layer.

    Without `hops`, it runs on all pairs, and each starts knowing only if its nodes are equal, adjacent or neither.
    With `hops`, the tuples are those of subgraphs, and start with their distances. Triples always do, by default
    within three hops.
    """

    def __init__(self, kind: type, rounds: int, hops: int | None) -> None:
        super().__init__()
        self.triples = kind.order == 3
        if self.triples:
            self.sampler, self.start = EdgeRooted(hops or 3), nn.Linear(2, WIDTH)
        elif hops:
            self.sampler, self.start = KHop(hops), nn.Embedding(hops + 1, WIDTH)
        else:
            self.sampler, self.start = ShortestPaths(cutoff=1), nn.Embedding(3, WIDTH)
        self.layers = nn.ModuleList(kind(WIDTH, WIDTH, norm="layer", activation=nn.Tanh) for _ in range(rounds))
        self.per_tuple, self.per_node = mlp(), mlp()

    def forward(self, batch: Batch) -> Tensor:
        """Return one vector for each graph."""
        X = self.start(batch.X.double() if self.triples else batch.X)
        for layer in self.layers:
            X = X + layer(batch.A, X)
        return hnn.pool_nodes(self.per_node(hnn.pool_tuples(self.per_tuple(X), batch.nodes)), batch.nodes)


def gap(a: Tensor, b: Tensor) -> float:
    """Return the distance of two vectors, as a share of the longer one's length."""
    return 0.0 if torch.equal(a, b) else float((a - b).norm() / max(a.norm(), b.norm()))


@torch.no_grad()
def compare(model: nn.Module, pair: Pair) -> tuple[float, float]:
    """Return the gap between the two graphs, and the larger gap between either and a random relabelling of it."""
    graphs = [record(graph, order(len(graph))) for order in (torch.arange, torch.randperm) for graph in pair]
    first, second, first_again, second_again = model(Collate(model.sampler)(graphs))
    return gap(first, second), max(gap(first, first_again), gap(second, second_again))


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("file", nargs="?", help="graph6, with each pair on consecutive lines (default: generated pairs)")
    add("--layers", type=positive, default=4, help="layers in each network (default: %(default)s)")
    add("--hops", type=positive, help="use subgraphs of this radius, with distances (default: all pairs; 3 for I2Conv)")
    add("--seed", type=int, default=0, help="fixes the weights and the relabellings (default: %(default)s)")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    """Run every network on every pair, and report."""
    args = parse_args(argv)
    try:
        pairs = generated_pairs() if args.file is None else read_pairs(args.file)
    except FileError as error:
        sys.exit(f"error: {error}")
    torch.manual_seed(args.seed)
    models = {BASELINE: MessagePassing(args.layers)}
    models |= {kind.__name__: HigherOrder(kind, args.layers, args.hops) for kind in LAYERS}

    if args.file is None:
        print(*(f"Pair {number}: {name}" for number, name in enumerate(pairs, 1)), "", sep="\n")
    print(f"{'Network':<20}{'Separates':>12}  Each pair in turn (x: separated)")
    rounding = 0.0
    for name, model in models.items():
        marks = ""
        for place, pair in pairs.items():
            between, within = compare(model.double(), pair)
            if not within <= THRESHOLD:
                sys.exit(f"error: {name} separates a graph from its relabelling, by {within:.1e} ({place})")
            marks, rounding = marks + ("x" if between > THRESHOLD else "."), max(rounding, within)
        print(f"{name:<20}{marks.count('x'):>6} of {len(pairs):>2}  {marks}", flush=True)
    print(f"\nNo network separates a graph from its relabelling: largest gap {rounding:.0e}, threshold {THRESHOLD:.0e}")


if __name__ == "__main__":
    main()
