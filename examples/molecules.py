"""Train a subgraph GNN to predict a property of molecules.

Every atom i has its own copy of its neighbourhood: the sparse tensor X holds a vector X_ij for each
atom j within a few bonds of i. One `contract` passes messages inside all of these subgraphs at once.
"""

import argparse
import math
import sys
from typing import NamedTuple

import torch
from molecule_csv import ATOM_CATEGORIES, BOND_CATEGORIES, DEFAULT_CSV, CsvError, Molecule, read_molecules
from torch import Tensor, nn
from tqdm import tqdm

from pyhybrid import SparseTensor, active_kernels, contract, torch_scatter_reduce

MIN_MOLECULES = 10


class Batch(NamedTuple):
    """Several molecules as one graph. `owner` gives each atom's molecule."""

    atoms: Tensor
    bonds: SparseTensor
    distances: SparseTensor
    owner: Tensor
    y: Tensor


def collate(molecules: list[Molecule], hops: int) -> Batch:
    """Join molecules into one graph, and find the pairs of atoms at most `hops` bonds apart."""
    atoms, edges, kinds, y, counts = zip(*molecules, strict=True)
    sizes, n = torch.tensor(counts), sum(counts)
    edge_index = torch.cat([part + start for part, start in zip(edges, sizes.cumsum(0) - sizes, strict=True)], 1)
    bonds = SparseTensor(edge_index, torch.cat(kinds), (n, n))

    # Staying costs 0 and crossing a bond 1, so products in the (min, +) semiring give shortest paths.
    stay = SparseTensor(torch.arange(n).expand(2, n), torch.zeros(n, dtype=torch.int64), (n, n))
    distances = step = stay.add(bonds.tuplewiseapply(torch.ones_like))
    for _ in range(hops - 1):
        distances = contract("ik,kj->ij", distances, step, aggr="min", product=torch.add)
    return Batch(torch.cat(atoms), bonds, distances, torch.repeat_interleave(sizes), torch.stack(y))


def mlp(width: int, out: int) -> nn.Module:
    """Return a perceptron with one hidden layer."""
    return nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.Linear(width, out))


class SubgraphGNN(nn.Module):
    """Passes messages inside each atom's subgraph, then pools subgraphs into atoms and atoms into molecules."""

    def __init__(self, width: int, layers: int, hops: int) -> None:
        super().__init__()
        self.atom = nn.ModuleList(nn.Embedding(count, width) for count in ATOM_CATEGORIES)
        self.root = nn.Linear(width, width)
        self.distance = nn.Embedding(hops + 1, width)
        self.bond = nn.ModuleList(nn.Embedding(BOND_CATEGORIES, width) for _ in range(layers))
        self.update = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), mlp(width, width)) for _ in range(layers))
        self.readout = mlp(width, 1)

    def forward(self, batch: Batch) -> Tensor:
        """Return one prediction for each molecule."""
        h = torch.stack([embed(column) for embed, column in zip(self.atom, batch.atoms.T, strict=True)]).mean(0)

        # X_ij starts from atom i, atom j and their distance.
        X = contract("i,j->ij", self.root(h), h, onto=batch.distances)
        X = X.add(batch.distances.tuplewiseapply(self.distance))

        for bond, update in zip(self.bond, self.update, strict=True):
            A = batch.bonds.tuplewiseapply(bond)
            # In i's subgraph, j hears from its neighbours k. With onto=X, pairs outside it are never computed.
            messages = contract("ik,kj->ij", X, A, onto=X)
            X = X.add(X.add(messages).tuplewiseapply(update))

        per_atom = self.readout(X.mean(1)).squeeze(1)
        # Dividing by a typical molecule's size keeps the first predictions on the scale of the targets.
        return torch_scatter_reduce(0, per_atom, batch.owner, len(batch.y), "sum") / 16


def fit(train: list[Molecule], test: list[Molecule], args: argparse.Namespace) -> tuple[float, float]:
    """Train a model. Return its mean absolute error on `test`, and that of predicting the training mean."""
    targets = torch.stack([molecule.y for molecule in train]).double()
    mean, std = targets.mean(), targets.std()
    model = SubgraphGNN(args.width, args.layers, args.hops)
    steps = args.epochs * math.ceil(len(train) / args.batch_size)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=4e-3, total_steps=steps)

    with tqdm(total=steps, unit="batch") as progress:
        for epoch in range(args.epochs):
            progress.set_description(f"epoch {epoch + 1}/{args.epochs}")
            error, seen = 0.0, 0
            for chosen in torch.randperm(len(train)).split(args.batch_size):
                batch = collate([train[n] for n in chosen.tolist()], args.hops)
                loss = (model(batch) - (batch.y - mean) / std).abs().mean()
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                schedule.step()
                error, seen = error + (loss * std).item() * len(chosen), seen + len(chosen)
                progress.set_postfix(train_mae=error / seen, refresh=False)
                progress.update()

    with torch.no_grad():
        batches = (collate(test[n : n + args.batch_size], args.hops) for n in range(0, len(test), args.batch_size))
        predicted = torch.cat([model(batch) for batch in batches]).double() * std + mean
    truth = torch.stack([molecule.y for molecule in test])
    return (predicted - truth).abs().mean().item(), (mean - truth).abs().mean().item()


def positive(text: str) -> int:
    """Parse an option that counts something."""
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--csv", default=DEFAULT_CSV, help="SMILES and targets (default: RDKit's 5,000 polar surface areas)")
    add("--target", help="column to predict, by name or by number from 1 (default: the only numeric one)")
    add("--smiles", help="SMILES column, by name or by number from 1 (default: found by name or content)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', for files that leave the decimal mark open")
    add("--epochs", type=positive, default=15, help="passes over the training set (default: %(default)s)")
    add("--batch-size", type=positive, default=32, help="molecules in a batch (default: %(default)s)")
    add("--hops", type=positive, default=3, help="radius of the subgraphs, in bonds (default: %(default)s)")
    add("--layers", type=positive, default=3, help="rounds of message passing (default: %(default)s)")
    add("--width", type=positive, default=64, help="length of each X_ij (default: %(default)s)")
    add("--seed", type=int, default=0, help="fixes the split, the weights and the batches (default: %(default)s)")
    return parser.parse_args(argv)


def main(argv: list[str] | None = None) -> None:
    """Read the molecules, hold out a tenth, train on the rest and report."""
    args = parse_args(argv)
    try:
        molecules, skipped, target = read_molecules(args.csv, args.target, args.smiles, args.decimal)
    except CsvError as error:
        sys.exit(f"error: {error}")
    print(f"{args.csv}: {len(molecules)} molecules, target: {target}, skipped rows: {len(skipped)}")
    for row in skipped:
        print(f"  {row}")
    if len(molecules) < MIN_MOLECULES:
        sys.exit(f"error: too few molecules to hold some out: got {len(molecules)}, need at least {MIN_MOLECULES}")

    torch.manual_seed(args.seed)
    shuffled = [molecules[n] for n in torch.randperm(len(molecules)).tolist()]
    test, train = shuffled[: len(shuffled) // 10], shuffled[len(shuffled) // 10 :]
    if all(molecule.y == train[0].y for molecule in train):
        sys.exit(f"error: the target is {train[0].y:g} for every training molecule, so there is nothing to learn")

    print(f"Training on {len(train)} molecules, holding out {len(test)}")
    print(f"Kernels: {active_kernels()} (the first run compiles them)", flush=True)
    error, baseline = fit(train, test, args)
    print(f"Held-out mean absolute error: {error:.4g} (predicting the training mean: {baseline:.4g})")


if __name__ == "__main__":
    main()
