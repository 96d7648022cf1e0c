"""Training and held-out molecules, from a CSV file or from PyG's ZINC subset."""

from pathlib import Path
from typing import Any, NamedTuple

import torch
import torchscript
from readers.molecule_graphs import ATOM_CATEGORIES, BOND_CATEGORIES
from readers.smiles import read_molecules

MIN_MOLECULES = 10
#: The number of ZINC's kinds of atom, and of bond. Its bonds count from 1.
ZINC_ATOMS, ZINC_BONDS = 28, 4
ZINC_SPLITS = ("train", "val", "test")


class SplitError(ValueError):
    """There is nothing to train on. The message is one line, meant for the user."""


class Splits(NamedTuple):
    """Lists of graphs, the target's name, and the number of categories in each column of `x` and in `edge_attr`."""

    train: list[Any]
    validation: list[Any] | None
    test: list[Any]
    target: str
    atoms: tuple[int, ...]
    bonds: int


def from_csv(
    path: str | Path, target: str | None, smiles: str | None, decimal: str | None, seed: int, validate: bool = False
) -> Splits:
    """Read a table as `read_molecules` does, and print the rows that it skips.

    A random tenth is held out, and with `validate` another tenth is for validation.
    """
    molecules, skipped, name = read_molecules(path, target, smiles, decimal)
    print(f"{path}: {len(molecules)} molecules, target: {name}, skipped rows: {len(skipped)}")
    for row in skipped:
        print(f"  {row}")
    if len(molecules) < MIN_MOLECULES:
        raise SplitError(f"too few molecules to hold some out: got {len(molecules)}, need at least {MIN_MOLECULES}")

    order = torch.randperm(len(molecules), generator=torch.Generator().manual_seed(seed))
    shuffled = [molecules[n] for n in order.tolist()]
    tenth = len(shuffled) // 10
    test, train, validation = shuffled[:tenth], shuffled[tenth:], None
    if validate:
        validation, train = train[:tenth], train[tenth:]
    if all(molecule.y == train[0].y for molecule in train):
        raise SplitError(f"the target is {train[0].y:g} for every training molecule, so there is nothing to learn")
    return Splits(train, validation, test, name, ATOM_CATEGORIES, BOND_CATEGORIES)


def from_zinc(folder: str | Path) -> Splits:
    """Load PyG's ZINC subset with its own splits. PyG downloads it into `folder` unless it is there."""
    torchscript.restore()
    try:
        from torch_geometric.datasets import ZINC
    except ImportError:
        raise SplitError("--zinc needs PyTorch Geometric: pip install torch-geometric") from None

    # Before it downloads, PyG deletes this folder with whatever is in it.
    raw = Path(folder).expanduser() / "raw"
    names = [f"{split}.{kind}" for split in ZINC_SPLITS for kind in ("pickle", "index")]
    missing = [name for name in names if not (raw / name).exists()]
    if missing and any(raw.glob("*")):
        raise SplitError(f"{raw} lacks {missing[0]}, and a download would erase it; remove it or choose another folder")
    try:
        train, validation, test = (list(ZINC(str(folder), subset=True, split=split)) for split in ZINC_SPLITS)
    except Exception as error:  # downloading, unzipping and unpickling raise exceptions of many types
        cause = " ".join(f"{type(error).__name__}: {error}".split())
        raise SplitError(f"cannot {'download ZINC into' if missing else 'read ZINC from'} {folder}: {cause}") from None
    print(f"{folder}: the ZINC subset, {len(train) + len(validation) + len(test)} molecules")
    return Splits(train, validation, test, "penalised logP", (ZINC_ATOMS,), ZINC_BONDS)
