"""Learn how many triangles each node of one large graph is in, from batches of roots.

Ordinary message passing cannot count triangles. A network that runs inside each root's subgraph can, and a step needs
only the subgraphs of its own roots. To train on two processes:

    torchrun --standalone --nproc-per-node 2 examples/triangles.py
"""

import argparse
import math
import sys

import networkx as nx
import torch
import torch.distributed as dist
from options import length, positive
from parallel import device, place, processes, summed
from readers.edge_list import read_edges
from readers.files import FileError
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from pyhybrid import SparseTensor, contract
from pyhybrid.data import KHop, Subgraphs, subgraphs
from pyhybrid.nn import NGNNConv

MIN_NODES = 20
#: A root's triangles lie among its neighbours.
SAMPLER = KHop(1)


def generated_edges(nodes: int, seed: int) -> Tensor:
    """Return a random graph with hubs and many triangles, as a social network has."""
    return torch.tensor(list(nx.powerlaw_cluster_graph(nodes, 5, 0.5, seed).edges)).T


def simple_graph(edges: Tensor, nodes: int) -> SparseTensor:
    """Return the adjacency matrix with both directions of each edge, once, and without self-loops."""
    edges = edges[:, edges[0] != edges[1]]
    return SparseTensor(torch.cat([edges, edges.flip(0)], 1), None, (nodes, nodes))


def count_triangles(A: SparseTensor) -> Tensor:
    """Return each node's exact count. Each of a node's triangles closes two of its edges."""
    ones = A.with_values(torch.ones(A.nnz, dtype=torch.int64, device=A.device))
    return contract("ik,kj->ij", ones, ones, onto=ones).sum(1) // 2


class TriangleGNN(nn.Module):
    """A nested GNN. It starts from each node's distance to the root, and knows nothing else about triangles."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.distance = nn.Embedding(SAMPLER.hops + 1, width)
        # A normalisation would erase the size of a sum, which is what is being counted.
        self.layer = NGNNConv(width, width, norm=None)
        self.readout = nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, part: Subgraphs) -> Tensor:
        """Return a count for each root."""
        X = self.distance(part.X)
        X = X + self.layer(part.A, X)
        return self.readout(X).sum(1)[part.roots, 0]


def backward(model: nn.Module, A: SparseTensor, counts: Tensor, roots: Tensor) -> Tensor:
    """Give every process the gradient of the mean loss on `roots`, of which it runs a share. Return that loss."""
    rank, count = place()
    share = roots[rank::count]
    # The others wait for this process's gradient, so without a share it runs one root and counts none.
    run = share if len(share) else roots[:1]
    # Relative errors keep a few hubs from deciding every step.
    errors = (model(subgraphs(A, SAMPLER, run)) - counts[run]).abs() / (1 + counts[run])
    loss = errors[: len(share)].sum() / len(roots)
    # DistributedDataParallel takes the mean over the processes.
    (loss * count).backward()
    return summed(loss.detach().clone())


def train(model: nn.Module, A: SparseTensor, counts: Tensor, roots: Tensor, args: argparse.Namespace) -> None:
    """Fit the model to the counts of `roots`. All processes draw the same batches."""
    parallel = DistributedDataParallel(model) if dist.is_initialized() else model
    optimizer = torch.optim.Adam(model.parameters())
    steps = args.epochs * math.ceil(len(roots) / args.batch_size)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, args.lr, total_steps=steps)
    for epoch in range(1, args.epochs + 1):
        total = 0.0
        for batch in roots[torch.randperm(len(roots))].split(args.batch_size):
            optimizer.zero_grad()
            total += backward(parallel, A, counts, batch).item() * len(batch)
            optimizer.step()
            schedule.step()
        if place()[0] == 0:
            print(f"Epoch {epoch}: relative error {total / len(roots):.4f}", flush=True)


@torch.no_grad()
def mean_error(model: nn.Module, A: SparseTensor, counts: Tensor, roots: Tensor, batch_size: int) -> float:
    """Return the mean absolute error on `roots`, in triangles."""
    rank, count = place()
    total = torch.zeros((), device=counts.device)
    for batch in roots.split(batch_size)[rank::count]:
        total += (model(subgraphs(A, SAMPLER, batch)) - counts[batch]).abs().sum()
    return summed(total).item() / len(roots)


def error_from_degrees(A: SparseTensor, counts: Tensor, known: Tensor, held_out: Tensor) -> float:
    """Return the error of guessing the median count of the known nodes with the nearest degree."""
    degrees = A.sum(1)
    seen = degrees[known].unique()
    medians = torch.stack([counts[known][degrees[known] == degree].median() for degree in seen])
    nearest = torch.bucketize(degrees[held_out], (seen[:-1] + seen[1:]) / 2)
    return (medians[nearest] - counts[held_out]).abs().float().mean().item()


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add, source = parser.add_argument, parser.add_mutually_exclusive_group().add_argument
    source("file", nargs="?", help="an edge list: two nodes' numbers on each line (default: a generated graph)")
    source("--nodes", type=positive, default=10_000, help="of the generated graph (default: %(default)s)")
    add("--columns", nargs=2, metavar="COLUMN", help="those of the two nodes, by name or by number from 1")
    add("--width", type=positive, default=16, help="length of each X_ij (default: %(default)s)")
    add("--epochs", type=positive, default=10, help="passes over the training roots (default: %(default)s)")
    add("--batch-size", type=positive, default=128, help="roots in a step, on all processes (default: %(default)s)")
    add("--lr", type=length, default=5e-3, help="the learning rate at its peak (default: %(default)s)")
    add("--seed", type=int, default=0, help="fixes the graph, split, weights and batches (default: %(default)s)")
    add("--device", type=device, default="cpu", help="cpu, cuda, cuda:NUMBER or mps (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.columns and args.file is None:
        parser.error("--columns describes a file; name one")
    return args


def load(args: argparse.Namespace) -> SparseTensor:
    """Return the graph, which every process holds whole."""
    edges, nodes = None, args.nodes
    if args.file is not None:
        try:
            edges, names = read_edges(args.file, args.columns)
        except FileError as error:
            sys.exit(f"error: {error}")
        nodes = len(names)
    if nodes < MIN_NODES:
        sys.exit(f"error: too few nodes to hold some out: got {nodes}, need at least {MIN_NODES}")
    return simple_graph(generated_edges(nodes, args.seed) if edges is None else edges, nodes).to(args.device)


def main(argv: list[str] | None = None) -> None:
    """Train on four fifths of the nodes, and report the error on the rest."""
    args = parse_args(argv)
    with processes(args.device):
        A = load(args)
        counts, nodes = count_triangles(A), A.shape[0]
        if not counts.any():
            sys.exit("error: the graph has no triangles, so there is nothing to learn")
        rank, count = place()
        if rank == 0:
            print(f"{nodes:,} nodes, {A.nnz // 2:,} edges, {int(counts.sum()) // 3:,} triangles; processes: {count}")

        torch.manual_seed(args.seed)
        held_out, known = torch.randperm(nodes).to(args.device).tensor_split([nodes // 5])
        model = TriangleGNN(args.width).to(args.device)
        train(model, A, counts, known, args)
        error = mean_error(model, A, counts, held_out, args.batch_size)
        if rank == 0:
            baseline = error_from_degrees(A, counts, known, held_out)
            print(f"Held-out mean absolute error: {error:.4g} triangles (guessing from the degree: {baseline:.4g})")


if __name__ == "__main__":
    main()
