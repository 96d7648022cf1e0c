import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from tests.conftest import require

CUTOFF = 3.5
WATER = """3
Lattice="4 0 0 0 5 0 0 0 6" Properties=species:S:1:pos:R:3:forces:R:3 energy=-2080.123456789 pbc="T T F"
O 0.0 0.0 0.0 0.5 0.0 0.0
H 1.0 0.0 0.0 -0.25 0.0 0.0
H 0.0 1.0 0.0 -0.25 0.0 0.125
"""
CHLORINE = """1
Properties=species:S:1:pos:R:3:forces:R:3 energy=-12500
Cl 0.0 0.0 0.0 0.0 0.0 0.0
"""
CLEAN = WATER + CHLORINE


@pytest.fixture
def example(monkeypatch):
    require("ase")
    require("tqdm")
    monkeypatch.setattr(sys, "path", [str(Path(__file__).parents[1] / "examples"), *sys.path])
    return require("equivariant_forces")


@pytest.fixture
def graph(example):
    def graph(symbols, positions, energy=0.0, **cell):
        atoms = example.Atoms(symbols, positions, **cell)
        return example.to_graph(example.Frame(atoms, energy, np.ones((len(atoms), 3))), CUTOFF)

    return graph


@pytest.fixture
def cluster(example):
    return example.to_graph(example.toy_cluster(), CUTOFF)


@pytest.fixture
def model(example, cluster):
    without_offsets = cluster._replace(energy=torch.zeros_like(cluster.energy))
    return example.Potential(without_offsets, CUTOFF, channels=4, layers=3).double().eval()


def close(actual, expected, atol=1e-10):
    torch.testing.assert_close(actual, expected, atol=atol, rtol=0)


def test_the_harmonics_equal_e3nn(example):
    o3, unit = require("e3nn.o3"), torch.nn.functional.normalize(torch.randn(9, 3, dtype=torch.float64))
    close(example.spherical_harmonics(unit), o3.spherical_harmonics([0, 1, 2], unit, True, "component"))


@pytest.mark.parametrize("determinant", [1, -1])
def test_rotating_or_mirroring_keeps_the_energy_and_turns_the_forces(model, cluster, determinant):
    generator = torch.randn(3, 3, dtype=torch.float64)
    turn = determinant * torch.matrix_exp(generator - generator.T)
    energy, forces = model(cluster)
    assert forces.abs().max() > 1e-3
    close(model(cluster._replace(positions=cluster.positions @ turn + 7)), (energy, forces @ turn))


def test_forces_match_finite_differences(model, graph):
    crystal = graph("SiC", [[0, 0, 0], [1.1, 1.3, 0.9]], cell=[2.6, 2.9, 3.1], pbc=True)
    steps = 1e-5 * torch.eye(6, dtype=torch.float64).view(6, 2, 3)
    ahead, behind = (
        torch.cat([model(crystal._replace(positions=crystal.positions + sign * step))[0] for step in steps])
        for sign in (1, -1)
    )
    close(model(crystal)[1], ((behind - ahead) / 2e-5).view(2, 3), atol=1e-7)


def test_a_supercell_has_the_same_energy_per_atom(example, model, graph):
    positions, cell = [[0, 0, 0], [1.1, 1.3, 0.9]], [[2.6, 0, 0], [0.5, 2.9, 0], [0, 0.3, 3.1]]
    doubled = example.Atoms("SiC", positions, cell=cell, pbc=True).repeat((2, 1, 1))
    small, large = (
        graph("SiC", positions, cell=cell, pbc=True),
        graph("SiCSiC", doubled.positions, cell=doubled.cell, pbc=True),
    )
    assert small.pairs.shape[1] > small.pairs.unique(dim=1).shape[1]
    energy, forces = model(small)
    close(model(large), (2 * energy, forces.repeat(2, 1)))


def test_nothing_jumps_at_the_cutoff(model, graph):
    inside, outside = (graph("Si2", [[0, 0, 0], [0, 0, CUTOFF + step]]) for step in (-1e-7, 1e-7))
    assert (inside.pairs.shape[1], outside.pairs.shape[1]) == (2, 0)
    close(model(inside), model(outside), atol=1e-6)


def test_frames_in_a_batch_do_not_meet(example, model, cluster, graph):
    graphs = [graph("H", [[0, 0, 0]]), cluster, graph("CO", [[0, 0, 0], [0, 0, 1.2]])]
    close(model(example.collate(graphs)), tuple(map(torch.cat, zip(*map(model, graphs), strict=True))))


def test_a_batch_without_edges_trains(example, model, graph):
    apart = graph("SiC", [[0, 0, 0], [0, 0, 9]], energy=1.0)
    assert not model(apart)[1].any()
    example.fit(model.train(), [apart], epochs=1, batch_size=1)
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_large_offsets_lose_no_digits(example, graph):
    def predictions(carbon, oxygen):
        line = np.arange(3)[:, None] * [1.2, 0, 0]
        batch = example.collate([graph("CO", line[:2], carbon + oxygen), graph("CO2", line, carbon + 2 * oxygen)])
        torch.manual_seed(0)
        return example.Potential(batch, CUTOFF, channels=4, layers=1).energy(batch) - batch.energy

    close(predictions(-1029123.456, -2041987.654), predictions(0.0, 0.0), atol=1e-7)


def test_frames_that_fix_a_reference_are_not_held_out(example, graph):
    graphs = [graph([number], [[0, 0, 0]]) for number in [*range(2, 19), 1, 1, 1]]
    train, test = example.split(graphs)
    assert (len(train), [part.numbers.item() for part in test]) == (18, [1, 1])


def reported(capsys):
    pairs = re.findall(r": (\S+) \(.*: (\S+)\)", capsys.readouterr().out)
    assert len(pairs) == 2
    return [float(error) / float(baseline) for error, baseline in pairs]


def test_training_beats_the_baseline(example, capsys):
    example.main(["--clusters", "200", "--epochs", "8"])
    assert max(reported(capsys)) < 0.5


def test_training_on_a_file_of_mixed_frames(example, write, capsys):
    frames = [CHLORINE]
    for stretch in np.linspace(-0.2, 0.2, 40):
        header = f"2\nProperties=species:S:1:pos:R:3:force:R:3 Energy={-25002 + 10 * stretch**2}\n"
        frames.append(f"{header}Cl 0 0 0 0 0 {20 * stretch}\nCl 0 0 {2 + stretch} 0 0 {-20 * stretch}\n")
    example.main(["--xyz", write("".join(frames) + WATER), "--epochs", "30"])
    assert reported(capsys)[1] < 0.5


def summary(frames):
    return [
        (str(atoms.symbols), atoms.positions.tolist(), atoms.cell.lengths().tolist(), atoms.pbc.tolist(), e, f.tolist())
        for atoms, e, f in frames
    ]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param(CLEAN, id="clean"),
        pytest.param(CLEAN.replace("\n", "\r\n"), id="CRLF"),
        pytest.param("\ufeff" + CLEAN, id="BOM"),
        pytest.param(CLEAN.rstrip(), id="no last newline"),
        pytest.param(f"\n{WATER}\n \n{CHLORINE}\n\n", id="blank lines"),
        pytest.param(CLEAN.replace(" ", "\t").replace("\n", " \n "), id="tabs and spaces"),
        pytest.param(CLEAN.lower(), id="lower case"),
        pytest.param(CLEAN.upper(), id="upper case"),
        pytest.param(CLEAN.replace("energy", "Energy").replace("forces", "force"), id="Energy and force"),
        pytest.param(CLEAN.replace("energy", "REF_energy").replace("forces", "REF_forces"), id="REF"),
    ],
)
def test_ways_to_save_one_file(example, write, text):
    positions, forces = [[0, 0, 0], [1, 0, 0], [0, 1, 0]], [[0.5, 0, 0], [-0.25, 0, 0], [-0.25, 0, 0.125]]
    assert summary(example.read_frames(write(text))) == [
        ("OH2", positions, [4, 5, 6], [True, True, False], -2080.123456789, forces),
        ("Cl", [[0, 0, 0]], [0, 0, 0], [False] * 3, -12500, [[0, 0, 0]]),
    ]


@pytest.mark.parametrize(("key", "energy"), [("energy", 1), ("Energy", 2), ("DFT", 3)])
def test_choosing_labels(example, write, key, energy):
    text = "1\nProperties=species:S:1:pos:R:3:forces:R:3:REF_forces:R:3 energy=1 Energy=2 dft=3\nH 0 0 0 1 1 1 4 5 6"
    (frame,) = example.read_frames(write(text), key, "ref_forces")
    assert (frame.energy, frame.forces.tolist()) == (energy, [[4, 5, 6]])


def test_fixed_atoms_keep_their_forces(example, write):
    text = "1\nProperties=species:S:1:pos:R:3:move_mask:L:1:forces:R:3 energy=1\nH 0 0 0 F 4 5 6"
    assert example.read_frames(write(text))[0].forces.tolist() == [[4, 5, 6]]


BAD_FILES = {
    "got 0, need at least 10": "",
    "got 2, need at least 10": CLEAN,
    "not UTF-8": CLEAN.encode("utf-16"),
    "line 1: expected a frame's number of atoms, got 'Water'": "Water\n" + CLEAN,
    "line 5: expected a frame's number of atoms": "2" + CLEAN[1:],
    "line 1: it announces 4 atoms but lists 3": "4" + CLEAN[1:],
    "line 6: it announces 1 atoms but lists 0": CLEAN[: CLEAN.index("Cl")],
    "line 6: atom 1 has 6 columns, but the header's Properties sets 7": CLEAN[:-4],
    "line 6: no energy or REF_energy among ['dft']; name the field with --energy-key": CLEAN.replace(
        "energy=-125", "dft=-125"
    ),
    "name the field with --forces-key": CLEAN.replace("forces", "gradient"),
    "may be REF_energy or energy; choose with --energy-key": CLEAN.replace("pbc", "REF_energy=1 pbc"),
    "energy must be one finite number, got nan": CLEAN.replace("-12500", "nan"),
    "energy must be one finite number, got [-12500, 5]": CLEAN.replace("-12500", "-12500,5"),
    "forces must be three finite numbers": CLEAN.replace("0.125", "inf"),
    "could not convert string to float: '0,125'": CLEAN.replace("0.125", "0,125"),
    "a position or the Lattice is not finite": CLEAN.replace("H 1.0", "H nan"),
    "'Qq' is not an element's symbol": CLEAN.replace("Cl", "Qq"),
    "an atom has no element": CLEAN.replace("species", "kind"),
    "no column named pos": CLEAN.replace("pos", "xyz"),
    "pbc is 'yes'": CLEAN.replace("T T F", "yes"),
    "Lattice is missing or flat": CLEAN.replace("Lattice", "cell"),
    "atoms 1 and 2 are at the same place": CLEAN.replace("H 1.0", "H 4.0"),
    "raise --cutoff": CHLORINE * 10,
    "no frame can be held out": "".join(CHLORINE.replace("Cl", symbol) for symbol in "HBCNOFPSKV"),
}


@pytest.mark.parametrize("message", BAD_FILES)
def test_a_bad_file_gets_one_line(example, write, message):
    with pytest.raises(SystemExit, match=f"^error: .*{re.escape(message)}") as caught:
        example.main(["--xyz", write(BAD_FILES[message])])
    assert "\n" not in str(caught.value)


def test_a_missing_file(example, tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*absent\.xyz"):
        example.main(["--xyz", str(tmp_path / "absent.xyz")])
