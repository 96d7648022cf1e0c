"""Turn a SMILES into a graph, with RDKit."""

from typing import NamedTuple

import torch
from rdkit import Chem
from torch import Tensor

#: The number of categories in each column of `x`: element, hydrogens, charge + 3, aromatic, degree, in a ring.
ATOM_CATEGORIES = (119, 5, 7, 2, 7, 2)

_BONDS = {Chem.BondType.SINGLE: 0, Chem.BondType.DOUBLE: 1, Chem.BondType.TRIPLE: 2, Chem.BondType.AROMATIC: 3}

#: The number of categories in `edge_attr`: single, double, triple, aromatic, any other.
BOND_CATEGORIES = len(_BONDS) + 1


class Molecule(NamedTuple):
    """A graph: `x` is `[atoms, 6]`, `edge_index` `[2, edges]` with both directions, `edge_attr` `[edges]`, `y` `[]`."""

    x: Tensor
    edge_index: Tensor
    edge_attr: Tensor
    y: Tensor
    num_nodes: int


def parse(smiles: str) -> Chem.Mol | None:
    """Return the molecule, or None if the text is no SMILES."""
    if smiles.startswith("**") and smiles.endswith("**"):
        return None  # Markdown's bold type, which RDKit would read as four wildcard atoms
    # By default RDKit reads "CC O" as ethane with the name "O", and it drops non-ASCII characters at the ends.
    options = Chem.SmilesParserParams()
    options.parseName = False
    mol = Chem.MolFromSmiles(smiles, options) if smiles.isascii() else None
    return mol if mol is not None and mol.GetNumAtoms() else None


def to_graph(mol: Chem.Mol, y: float) -> Molecule:
    """Return a molecule's atoms and bonds, with its target."""
    atoms = [
        (
            atom.GetAtomicNum(),
            atom.GetTotalNumHs(includeNeighbors=True),
            atom.GetFormalCharge() + 3,
            atom.GetIsAromatic(),
            atom.GetDegree(),
            atom.IsInRing(),
        )
        for atom in mol.GetAtoms()
    ]
    edges = []
    for bond in mol.GetBonds():
        i, j, kind = bond.GetBeginAtomIdx(), bond.GetEndAtomIdx(), _BONDS.get(bond.GetBondType(), len(_BONDS))
        edges += [(i, j, kind), (j, i, kind)]
    table = torch.tensor(edges, dtype=torch.int64).reshape(-1, 3).T.contiguous()
    # Rare extremes share the nearest category.
    x = torch.tensor(atoms).clamp(min=0).minimum(torch.tensor(ATOM_CATEGORIES) - 1)
    return Molecule(x, table[:2], table[2], torch.tensor(y), len(atoms))
