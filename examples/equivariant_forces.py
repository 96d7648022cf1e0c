"""Train an equivariant interatomic potential on energies and forces.

Each atom holds channels of vectors of degrees 0 to 2. One `contract` for each layer couples them with the spherical
harmonics of the edges, weighs every path by the edge's length, and sums over the neighbours. The forces are minus the
gradient of the energy, so training differentiates that product twice.
"""

import argparse
import itertools
import math
import sys
from typing import NamedTuple

import torch
from ase import Atoms
from ase.data import chemical_symbols
from ase.neighborlist import neighbor_list
from options import length, positive
from readers.files import FileError
from readers.xyz import Frame, read_frames
from torch import Tensor, nn
from torch.nn.functional import normalize, pad, silu
from tqdm import tqdm

from pyhybrid import Bilinear, SparseTensor, active_kernels, contract, torch_scatter_reduce

DEGREES = (0, 1, 2)
SIZES = [2 * degree + 1 for degree in DEGREES]
ELEMENTS = len(chemical_symbols)
RADIAL_FUNCTIONS = 8
MIN_FRAMES = 10


class Graph(NamedTuple):
    """One or more frames. Edge e joins atom `pairs[0, e]` to the image of `pairs[1, e]` moved by `shifts[e]`."""

    numbers: Tensor
    positions: Tensor
    pairs: Tensor
    shifts: Tensor
    sizes: Tensor
    energy: Tensor
    forces: Tensor


def to_graph(frame: Frame, cutoff: float) -> Graph:
    """Join the atoms that are nearer than `cutoff`, with one edge for each periodic image."""
    atoms = frame.atoms
    centre, neighbour, cells = map(torch.tensor, neighbor_list("ijS", atoms, cutoff))
    return Graph(
        numbers=torch.tensor(atoms.numbers),
        positions=torch.tensor(atoms.positions),
        pairs=torch.stack([centre, neighbour]),
        shifts=cells.double() @ torch.tensor(atoms.cell.array),
        sizes=torch.tensor([len(atoms)]),
        energy=torch.tensor([frame.energy], dtype=torch.float64),
        forces=torch.tensor(frame.forces),
    )


def collate(graphs: list[Graph]) -> Graph:
    """Join graphs into one."""
    numbers, positions, pairs, *rest = zip(*graphs, strict=True)
    starts = itertools.accumulate(map(len, numbers[:-1]), initial=0)
    joined = torch.cat([part + start for part, start in zip(pairs, starts, strict=True)], 1)
    return Graph(torch.cat(numbers), torch.cat(positions), joined, *map(torch.cat, rest))


def composition(graph: Graph) -> Tensor:
    """Count the atoms of each element in each frame, as `[frames, ELEMENTS]` in float64."""
    indices = torch.stack([torch.repeat_interleave(graph.sizes), graph.numbers])
    return SparseTensor(indices, torch.ones_like(graph.numbers), (len(graph.sizes), ELEMENTS)).to_dense().double()


def spherical_harmonics(unit: Tensor) -> Tensor:
    """Return the real harmonics of `[edges, 3]` unit vectors for all `DEGREES`. Degree l has the norm √(2l + 1)."""
    parts = [torch.ones_like(unit[:, :1]), unit]
    for degree in DEGREES[2:]:
        parts.append(normalize(Bilinear.clebsch_gordan(degree - 1, 1, degree)(parts[-1], unit), dim=1))
    return torch.cat([part * math.sqrt(part.shape[1]) for part in parts], 1)


class Interaction(nn.Module):
    """One round of message passing on `[atoms, channels, components]`."""

    def __init__(self, channels: int, neighbours: float) -> None:
        super().__init__()
        # Paths whose degrees add up to an odd number would let a mirror image have another energy.
        triples = itertools.product(DEGREES, repeat=3)
        paths = [(a, b, c) for a, b, c in triples if abs(a - b) <= c <= a + b and (a + b + c) % 2 == 0]
        self.product = Bilinear.convolution(node=DEGREES, edge=DEGREES, out=DEGREES, paths=paths)
        self.radial = nn.Sequential(nn.Linear(RADIAL_FUNCTIONS, 32), nn.SiLU(), nn.Linear(32, len(paths) * channels))
        self.mix = nn.Parameter(torch.randn(len(DEGREES), channels, channels) / math.sqrt(channels))
        self.gates = nn.Linear(channels, len(DEGREES) * channels)
        self.neighbours = neighbours

    def forward(self, x: Tensor, edges: SparseTensor, basis: Tensor, envelope: Tensor) -> Tensor:
        """Return the new features. `edges` holds the harmonics; `basis` and `envelope` have a row for each edge."""
        weights = (self.radial(basis) * envelope).unflatten(1, (self.product.paths, -1))
        summed = contract("eij,j->i", edges, x, product=self.product.weighted(edges.with_values(weights)))

        # Mixing the channels within a degree, and scaling them by scalars, both commute with rotations.
        parts = (summed / math.sqrt(self.neighbours)).split(SIZES, 2)
        parts = [matrix @ part for matrix, part in zip(self.mix, parts, strict=True)]
        gates = self.gates(x[..., 0] + parts[0][..., 0]).sigmoid().unsqueeze(2).chunk(len(DEGREES), 1)
        return x + torch.cat([2 * gate * part for gate, part in zip(gates, parts, strict=True)], 2)


class Potential(nn.Module):
    """A reference energy for each element, plus a learned energy for each atom. `train` sets references and scales."""

    def __init__(self, train: Graph, cutoff: float, channels: int, layers: int) -> None:
        super().__init__()
        # Total energies dwarf their differences, so the references stay in float64. Unlike the default
        # driver, gelsd copes reliably with elements that are absent or always come in the same ratio.
        fitted = torch.linalg.lstsq(composition(train), train.energy[:, None], driver="gelsd")
        self.register_buffer("references", fitted.solution[:, 0])
        self.scale = train.forces.square().mean().sqrt().item() or 1.0
        self.cutoff = cutoff
        neighbours = max(train.pairs.shape[1] / len(train.numbers), 1)
        self.embedding = nn.Embedding(ELEMENTS, channels)
        self.layers = nn.ModuleList(Interaction(channels, neighbours) for _ in range(layers))
        self.hidden, self.readout = nn.Linear(channels, channels), nn.Linear(channels, 1)

    def baseline(self, graph: Graph) -> tuple[Tensor, Tensor]:
        """Return the references alone, and no forces."""
        return composition(graph) @ self.references, torch.zeros_like(graph.positions)

    def energy(self, graph: Graph) -> Tensor:
        """Return the energy of each frame."""
        (centre, neighbour), atoms = graph.pairs, len(graph.numbers)
        vectors = (graph.positions[neighbour] - graph.positions[centre] + graph.shifts).to(self.readout.weight.dtype)
        distances = vectors.norm(dim=1, keepdim=True)
        angle = distances * (math.pi / self.cutoff)
        basis, envelope = torch.cos(angle * torch.arange(1, RADIAL_FUNCTIONS + 1)), (1 + angle.cos()) / 2

        # A small cell joins the same two atoms several times. A coordinate for the edge keeps those entries apart.
        indices = torch.stack([torch.arange(len(centre)), centre, neighbour])
        edges = SparseTensor(indices, spherical_harmonics(vectors / distances), (len(centre), atoms, atoms))

        x = pad(self.embedding(graph.numbers).unsqueeze(2), (0, sum(SIZES) - 1))
        for layer in self.layers:
            x = layer(x, edges, basis, envelope)
        per_atom = self.scale * self.readout(silu(self.hidden(x[..., 0])))[:, 0] + self.references[graph.numbers]
        return torch_scatter_reduce(0, per_atom, torch.repeat_interleave(graph.sizes), len(graph.sizes), "sum")

    def forward(self, graph: Graph) -> tuple[Tensor, Tensor]:
        """Return the energy of each frame and the force on each atom. Both are differentiable while training."""
        positions = graph.positions.detach().requires_grad_()
        energy = self.energy(graph._replace(positions=positions))
        (gradient,) = torch.autograd.grad(energy.sum(), positions, create_graph=self.training)
        return energy if self.training else energy.detach(), -gradient


def toy_energy(positions: Tensor, depths: Tensor) -> Tensor:
    """Return a cluster's energy: Morse bonds, and a penalty on the angles between bonds that are not tetrahedral."""
    atoms = len(positions)
    others = ~torch.eye(atoms, dtype=torch.bool)
    vectors = (positions - positions[:, None])[others].view(atoms, atoms - 1, 3)
    distances = vectors.norm(dim=2)
    bonded, decay = torch.sigmoid(4 * (3 - distances)), torch.exp(1.2 * (2.35 - distances))
    bonds = (depths * depths[:, None]).sqrt()[others].view_as(distances) * bonded * decay * (decay - 2)
    cosines = normalize(vectors, dim=2) @ normalize(vectors, dim=2).mT
    angles = bonded[:, :, None] * bonded[:, None] * (cosines + 1 / 3) ** 2
    return bonds.sum() / 2 + angles.triu(1).sum()


def toy_cluster() -> Frame:
    """Grow a random cluster of 4 to 10 silicon and carbon atoms, labelled by `toy_energy` plus a constant an atom."""
    size, positions = int(torch.randint(4, 11, ())), torch.zeros(1, 3, dtype=torch.float64)
    while len(positions) < size:
        step = normalize(torch.randn(1, 3)) * (2.1 + 0.6 * torch.rand(()))
        candidate = positions[torch.randint(len(positions), ())] + step
        if torch.cdist(candidate, positions).min() > 2:
            positions = torch.cat([positions, candidate])
    silicon = torch.rand(size) < 0.5
    energy = toy_energy(positions.requires_grad_(), torch.where(silicon, 1.0, 2.0))
    energy = energy + torch.where(silicon, -7876.0, -1029.0).sum()
    (gradient,) = torch.autograd.grad(energy, positions)
    atoms = Atoms(torch.where(silicon, 14, 6).tolist(), positions.numpy(force=True))
    return Frame(atoms, energy.item(), -gradient.numpy())


def split(graphs: list[Graph]) -> tuple[list[Graph], list[Graph]]:
    """Hold out a random tenth, but no frame that the references need, such as the only one with some element."""
    counts, needed, free = composition(collate(graphs)), [], []
    for n in torch.randperm(len(graphs)).tolist():
        (needed if torch.linalg.matrix_rank(counts[[*needed, n]]) > len(needed) else free).append(n)
    held = len(graphs) // 10
    return [graphs[n] for n in needed + free[held:]], [graphs[n] for n in free[:held]]


def errors(graph: Graph, energy: Tensor, forces: Tensor) -> Tensor:
    """Return the mean absolute errors of the energy per atom and of the force components."""
    return torch.stack([((energy - graph.energy) / graph.sizes).abs().mean(), (forces - graph.forces).abs().mean()])


def fit(model: Potential, train: list[Graph], epochs: int, batch_size: int) -> None:
    """Train on the sum of the two `errors`."""
    steps = epochs * math.ceil(len(train) / batch_size)
    optimizer = torch.optim.Adam(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=2e-2, total_steps=steps)
    with tqdm(total=steps, unit="batch") as progress:
        for epoch in range(epochs):
            progress.set_description(f"epoch {epoch + 1}/{epochs}")
            for chosen in torch.randperm(len(train)).split(batch_size):
                batch = collate([train[n] for n in chosen.tolist()])
                energy_error, force_error = errors(batch, *model(batch))
                optimizer.zero_grad()
                ((energy_error + force_error) / model.scale).backward()
                nn.utils.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                progress.set_postfix(energy=energy_error.item(), forces=force_error.item(), refresh=False)
                progress.update()


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--xyz", metavar="FILE", help="extended XYZ with energies and forces (default: generated clusters)")
    add("--energy-key", metavar="NAME", help="the energy's name in the file (default: energy or REF_energy)")
    add("--forces-key", metavar="NAME", help="the forces' name in the file (default: forces, force or REF_forces)")
    add("--clusters", type=positive, default=600, help="how many to generate without --xyz (default: %(default)s)")
    add("--cutoff", type=length, default=4.0, help="longest edge, in the positions' unit (default: %(default)s)")
    add("--epochs", type=positive, default=15, help="passes over the training set (default: %(default)s)")
    add("--batch-size", type=positive, default=8, help="frames in a batch (default: %(default)s)")
    add("--layers", type=positive, default=2, help="rounds of message passing (default: %(default)s)")
    add("--channels", type=positive, default=16, help="vectors of each degree on an atom (default: %(default)s)")
    add("--seed", type=int, default=0, help="fixes the clusters, the split and the training (default: %(default)s)")
    args = parser.parse_args(argv)
    if args.xyz is None and (args.energy_key or args.forces_key):
        parser.error("--energy-key and --forces-key need --xyz")
    return args


def main(argv: list[str] | None = None) -> None:
    """Read or generate the frames, hold out a tenth, train on the rest and report."""
    args = parse_args(argv)
    torch.manual_seed(args.seed)
    if args.xyz is None:
        frames = [toy_cluster() for _ in range(args.clusters)]
    else:
        try:
            frames = read_frames(args.xyz, args.energy_key, args.forces_key)
        except FileError as error:
            sys.exit(f"error: {error}")
    if len(frames) < MIN_FRAMES:
        sys.exit(f"error: too few frames to hold some out: got {len(frames)}, need at least {MIN_FRAMES}")
    train, test = split([to_graph(frame, args.cutoff) for frame in frames])
    if not test:
        sys.exit("error: no frame can be held out, since each is needed to fit the elements' reference energies")
    if not any(graph.pairs.numel() for graph in train):
        sys.exit(f"error: no two atoms of a training frame are within {args.cutoff:g} of each other; raise --cutoff")

    print(f"{args.xyz or 'Generated clusters'}: training on {len(train)} frames, holding out {len(test)}")
    print(f"Kernels: {active_kernels()} (the first run compiles them)", flush=True)
    model = Potential(collate(train), args.cutoff, args.channels, args.layers)
    fit(model, train, args.epochs, args.batch_size)

    model.eval()
    held = collate(test)
    predicted = [model(collate(test[n : n + args.batch_size])) for n in range(0, len(test), args.batch_size)]
    learned, trivial = errors(held, *map(torch.cat, zip(*predicted, strict=True))), errors(held, *model.baseline(held))
    print("Held-out mean absolute errors, in the data's units:")
    print(f"  energy per atom: {learned[0]:.4g} (a constant for each element: {trivial[0]:.4g})")
    print(f"  force component: {learned[1]:.4g} (zero forces: {trivial[1]:.4g})")


if __name__ == "__main__":
    main()
