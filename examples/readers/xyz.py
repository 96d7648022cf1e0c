"""Read structures with their energies and forces from an extended XYZ file."""

import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import ase.io
import numpy as np
from ase import Atoms
from ase.data import chemical_symbols
from ase.io.extxyz import key_val_str_to_dict, per_config_properties
from ase.neighborlist import neighbor_list

from .files import FileError, reading

USUAL_NAMES = {"energy": ("energy", "REF_energy"), "forces": ("forces", "force", "REF_forces")}

_COLUMNS = {"species": "species", "pos": "pos", "z": "Z"}
_SAME_PLACE = 1e-3


class Frame(NamedTuple):
    """A structure and its labels, in the file's units. `forces` is `[atoms, 3]`."""

    atoms: Atoms
    energy: float
    forces: np.ndarray


def read_frames(path: str | Path, energy_key: str | None = None, forces_key: str | None = None) -> list[Frame]:
    """Return every frame of a file, or raise `FileError`. Without a key, a label goes by its one usual name."""
    frames = []
    with reading(path) as text:
        for number, block in _blocks(text.rstrip().split("\n")):
            try:
                frames.append(_frame(block, energy_key, forces_key))
            except Exception as error:  # ASE's parser raises exceptions of many types
                cause = error if isinstance(error, FileError) else f"ASE cannot read it: {error!r}"
                raise FileError(f"frame at line {number}: {cause}") from error
    return frames


def _blocks(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Yield each frame's line number and lines. ASE would take a blank line between frames for the end of the file."""
    numbered = enumerate(lines, 1)
    for number, line in numbered:
        if not line.strip():
            continue
        if not re.fullmatch(r"0*[1-9]\d{0,8}", line.strip()):
            raise FileError(f"line {number}: expected a frame's number of atoms, got {line[:60]!r}")
        rest = [text for _, (_, text) in zip(range(int(line) + 1), numbered, strict=False)]
        found = sum(len(text.split()) > 1 for text in rest[1:])
        if found < int(line):
            raise FileError(f"frame at line {number}: it announces {int(line)} atoms but lists {found}")
        yield number, [line, *rest]


def _header(line: str) -> dict[str, Any]:
    """Parse a frame's second line. ASE would overlook `lattice` or `PBC`, and take `pbc="f f f"` for true."""
    for key in ("Lattice", "Properties", "pbc"):
        line = re.sub(rf"(?i)(?<!\S){key}(?=\s*=)", key, line)
    info = key_val_str_to_dict(line)
    if isinstance(info.get("pbc"), str):
        flags = key_val_str_to_dict(f'pbc="{info["pbc"].upper()}"')["pbc"]
        if isinstance(flags, str):
            raise FileError(f"pbc is {info['pbc']!r}; it must be three of T and F")
        info["pbc"] = flags
    fields = str(info.get("Properties", "species:S:1:pos:R:3")).split(":")
    fields[::3] = [_COLUMNS.get(name.lower(), name) for name in fields[::3]]
    fields[1::3] = [kind.upper() for kind in fields[1::3]]
    if not {"pos", "positions"} & set(fields[::3]):
        raise FileError("Properties lists no column named pos")
    return info | {"Properties": ":".join(fields)}


def _frame(block: list[str], energy_key: str | None, forces_key: str | None) -> Frame:
    """Parse and check one frame."""
    columns = sum(map(int, _header(block[1])["Properties"].split(":")[2::3]))
    for number, row in enumerate(block[2:], 1):
        if len(row.split()) != columns:
            raise FileError(f"atom {number} has {len(row.split())} columns, but the header's Properties sets {columns}")
    try:
        atoms = ase.io.read(io.StringIO("\n".join(block)), format="extxyz", properties_parser=_header)
    except KeyError as error:
        raise FileError(f"{error} is not an element's symbol") from error

    # ASE moves the labels whose names it knows into a calculator.
    known = atoms.calc.results if atoms.calc else {}
    scalars = atoms.info | {name: value for name, value in known.items() if name in per_config_properties}
    arrays = atoms.arrays | {name: value for name, value in known.items() if name not in per_config_properties}
    energy = _label(scalars, "energy", energy_key, ())
    forces = _label(arrays, "forces", forces_key, (len(atoms), 3))

    if not all(0 < number < len(chemical_symbols) for number in atoms.numbers):
        raise FileError("an atom has no element; give each a symbol in a column named species")
    if not (np.isfinite(atoms.positions).all() and np.isfinite(atoms.cell).all()):
        raise FileError("a position or the Lattice is not finite")
    if atoms.pbc.any() and np.linalg.matrix_rank(atoms.cell[atoms.pbc]) < atoms.pbc.sum():
        raise FileError("it is periodic, but its Lattice is missing or flat")
    if not atoms.pbc.any():
        atoms.cell = None
    first, second = neighbor_list("ij", atoms, _SAME_PLACE)
    if len(first):
        raise FileError(f"atoms {first[0] + 1} and {second[0] + 1} are at the same place")
    return Frame(atoms, float(energy), forces)


def _label(fields: dict[str, Any], label: str, key: str | None, shape: tuple[int, ...]) -> np.ndarray:
    """Return the field named `key`, or the only one with a usual name. Letter case matters only to break a tie."""
    wanted = USUAL_NAMES[label] if key is None else (key,)
    names = [key] if key in fields else [name for name in fields if name.lower() in map(str.lower, wanted)]
    if not names:
        raise FileError(f"no {' or '.join(wanted)} among {list(fields)}; name the field with --{label}-key")
    if len(names) > 1:
        raise FileError(f"the {label} may be {' or '.join(sorted(names))}; choose with --{label}-key")
    value = np.asarray(fields[names[0]])
    if value.shape != shape or value.dtype.kind not in "if" or not np.isfinite(value).all():
        wanted_value = "three finite numbers for each atom" if shape else f"one finite number, got {value.tolist()!r}"
        raise FileError(f"{names[0]} must be {wanted_value}")
    return value.astype(np.float64)
