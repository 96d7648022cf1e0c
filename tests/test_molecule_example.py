import pickle
import re
import sys
import urllib.error
import urllib.request
from pathlib import Path

import pytest
import torch

from pyhybrid.data import Collate
from tests.conftest import require

EXAMPLES = Path(__file__).parents[1] / "examples"
LAYERS = ["ngnn", "sswl", "dssgnn", "gnnak", "sun", "ppgn", "et", "i2"]
SMALL = ["--epochs", "1", "--width", "8", "--layers", "1"]
CHAINS = "".join(f"{'C' * length},{length}.5\n" for length in range(1, 13))


@pytest.fixture(autouse=True)
def _beside_the_examples(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def reader():
    require("rdkit")
    return require("readers.smiles")


@pytest.fixture
def example(reader):
    require("tqdm"), require("matplotlib")
    return require("molecules")


def summary(data):
    return [(molecule.num_nodes, molecule.y.item()) for molecule in data.molecules]


def test_graphs(reader, write):
    acetate, pyrrole, ion = reader.read_molecules(write("CC(=O)[O-],1.5\nc1cc[nH]c1,2\n[Th+4],3\n")).molecules
    assert acetate.x.tolist() == [[6, 3, 3, 0, 1, 0], [6, 0, 3, 0, 3, 0], [8, 0, 3, 0, 1, 0], [8, 0, 2, 0, 1, 0]]
    assert acetate.edge_index.tolist() == [[0, 1, 1, 2, 1, 3], [1, 0, 2, 1, 3, 1]]
    assert acetate.edge_attr.tolist() == [0, 0, 1, 1, 0, 0]
    assert pyrrole.x[3].tolist() == [7, 1, 3, 1, 2, 1]
    assert pyrrole.edge_attr.tolist() == [3] * 10
    assert ion.x.tolist() == [[90, 0, 6, 0, 0, 0]]
    assert ion.edge_index.shape == (2, 0)


@pytest.mark.parametrize(
    "text",
    [
        "smiles,y\nCCO,1.5\nC#N,-2.25\n",
        "CCO,1.5\nC#N,-2.25",
        "CCO,1.5\nC#N,(2.25)",
        "CCO;1,5\nC#N;2,25-",
        "# Made by hand, with care\nCCO,1.5\n# checked\nC#N,-2.25\n",
        "\ufeffSMILES,Y\r\nCCO,1.5\r\nC#N,-2.25\r\n",
        "smiles;y\nCCO;1,5\nC#N;-2,25\n",
        "CCO\t1,5\nC#N\t-2,25\n",
        'smiles,y\nCCO,"1,5"\nC#N,"-2,25"\n',
        "Results,,\nExported,2024\n,,\nsmiles,y,\n\nCCO,1.5,\n,,\nC#N,-2.25,\n\n",
        "smiles , y \n CCO , 15e-1 \nC#N , \N{MINUS SIGN}2.25 \n",
        'name,y,structure\n"ethanol,\ndry",1.5,CCO\nprussic acid,-2.25,C#N\n',
        "smiles;IC50 (µM);name\r\nCCO;1,5;éthanol\r\nC#N;-2,25;Blausäure\r\n".encode("cp1252"),
    ],
)
def test_ways_to_save_one_table(reader, write, text):
    data = reader.read_molecules(write(text))
    assert (summary(data), data.skipped) == ([(3, 1.5), (2, -2.25)], [])


@pytest.mark.parametrize("target", ["log p", " LOG P", "3", 3])
def test_choosing_columns(reader, write, target):
    data = reader.read_molecules(write("a,b,Log P,mass\nCCO,CC,1.5,46\n"), target, smiles="B")
    assert (summary(data), data.target) == ([(2, 1.5)], "Log P")


@pytest.mark.parametrize(
    ("first", "second", "decimal", "expected"),
    [
        ("1,125", "0,5", None, [1.125, 0.5]),
        ("1,125", "0.5", None, [1125, 0.5]),
        ("1.125", "1.000,5", None, [1125, 1000.5]),
        ("1\N{NO-BREAK SPACE}125,5", "1'000", None, [1125.5, 1000]),
        ("1,125", "2", ",", [1.125, 2]),
        ("1,125", "2", ".", [1125, 2]),
    ],
)
def test_decimal_marks(reader, write, first, second, decimal, expected):
    data = reader.read_molecules(write(f"C;{first}\nCC;{second}\n"), decimal=decimal)
    assert [molecule.y.item() for molecule in data.molecules] == expected


def test_bad_rows_are_named(reader, write):
    text = "smiles,y\nC(,n/a\n\nCCO,1\nCC,\nCC,nan\nCC,1e99\n,2\nCC O,3\n#N/A,4\nCC,1,5\n**CCO**,6\n"
    data = reader.read_molecules(write(text))
    assert summary(data) == [(3, 1)]
    assert data.skipped == [
        (2, "C(,n/a", "bad SMILES"),
        (5, "CC,", "missing target"),
        (6, "CC,nan", "target is not a finite number"),
        (7, "CC,1e99", "target is not a finite number"),
        (8, ",2", "bad SMILES"),
        (9, "CC O,3", "bad SMILES"),
        (10, "#N/A,4", "bad SMILES"),
        (11, "CC,1,5", "3 cells for 2 columns"),
        (12, "**CCO**,6", "bad SMILES"),
    ]


def column(header, values):
    return header + "".join(f"{'C' * (number + 1)},{value}\n" for number, value in enumerate(values))


@pytest.mark.parametrize(
    "text",
    [
        column("", range(1, 13)),
        column("smiles,compound\n", [905, 17, 4411, 23, 88, 1200, 17, 64, 310, 5, 77]),
        column("smiles,n\n", [f"{number}.0" for number in range(12)]),
        *[column(f"smiles,{name}\n", [7, 7, 3]) for name in ("ID", "mol_id", "PubChemCID", "No.", "#", "Unnamed: 0")],
    ],
)
def test_identifiers_are_a_target_only_on_request(reader, write, text):
    with pytest.raises(reader.FileError, match=r"looks like identifiers; .* --target 2"):
        reader.read_molecules(write(text))
    assert len(reader.read_molecules(write(text), 2).molecules) == text.count("C,")


@pytest.mark.parametrize(
    ("name", "values"),
    [("refractive index", [1.25, 1.5]), ("number of rings", [0, 1, 2] * 4), ("acid", [0, 1] * 6), ("lipid no", [1, 2])],
)
def test_measurements_are_not_taken_for_identifiers(reader, write, name, values):
    data = reader.read_molecules(write(column(f"smiles,{name}\n", values)))
    assert [molecule.y.item() for molecule in data.molecules] == values


@pytest.mark.parametrize("row", ["C(,1", "CC,n/a"])
def test_a_bad_first_row_is_not_a_header(reader, write, row):
    assert [skipped.text for skipped in reader.read_molecules(write(f"{row}\nCCO,1\nCC,2\n")).skipped] == [row]


@pytest.mark.parametrize(
    ("content", "target", "message"),
    [
        ("", None, "no row with a SMILES and a number"),
        ("smiles,y\nCCO,1\n".encode("utf-16"), None, "not UTF-8"),
        ("smiles,a,b\nCCO,1,2\n", None, "--target: 2 ('a'), 3 ('b')"),
        ("id,smiles,y\n1,C,n/a\n2,CC,n/a\n3,CCC,4\n", None, "--target: 1 ('id'), 3 ('y')"),
        ("smiles,y\nCCO,1\n", "z", "the columns are 1 ('smiles'), 2 ('y')"),
        ("smiles,y,Y\nCCO,1,2\n", "y", "give the number of one"),
        ("smiles,y\nCCO,1\n", "smiles", "no row is usable"),
        ("a,b,y\nCCO,CC,1\n", None, "--smiles: 1 ('a'), 2 ('b')"),
        ("smiles;y\nCCO;1,234\n", None, "line 2: '1,234' may be 1234 or 1.234"),
        ("smiles,y\nCCO,1,5\nCC,2,5\nC,3\n", None, "has 2 cells but most rows have 3"),
        ('smiles,y,note\nCCO,1,"dry\nCC,2,wet\n', None, "line 2 opens a quote"),
    ],
)
def test_messages(reader, write, content, target, message):
    with pytest.raises(reader.FileError, match=re.escape(message)) as caught:
        reader.read_molecules(write(content), target)
    assert "\n" not in str(caught.value)


def reported(capsys):
    found = re.search(r"error: (\S+) \(predicting the training mean: (\S+)\)", capsys.readouterr().out)
    return float(found[1]), float(found[2])


@pytest.mark.parametrize("layer", LAYERS)
def test_each_model_reads_the_bonds_and_atoms_in_both_layouts(example, reader, write, layer):
    ethanol, methane, water, ring = reader.read_molecules(write("CCO,1\nC,2\nO,3\nc1ccccc1CCC,4\n")).molecules
    molecules = [ethanol, ethanol._replace(edge_attr=ethanol.edge_attr + 1), methane, water, ring]
    graphs = require("readers.molecule_graphs")
    model = example.MoleculeGNN(layer, graphs.ATOM_CATEGORIES, graphs.BOND_CATEGORIES, 8, 2, 2).double()
    sparse, masked = (model(Collate(model.sampler, layout)(molecules)) for layout in ("sparse", "masked"))
    torch.testing.assert_close(masked, sparse)
    assert sparse.sort().values.diff().min() > 1e-9
    sparse.sum().backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("text", "message"), [("CCO,1\nCC,2\n", "too few molecules"), ("CCO,1\n" * 20, "nothing to learn")]
)
def test_data_that_cannot_be_learned(example, write, text, message):
    with pytest.raises(SystemExit, match=message):
        example.main(["--csv", str(write(text))])


def test_a_missing_file(example):
    with pytest.raises(SystemExit, match=r"error: .*absent\.csv"):
        example.main(["--csv", "absent.csv"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--plot", "absent/curve.png"], "no folder 'absent'"),
        (["--plot", "curve.txt"], "not the name of a picture"),
        (["--device", "gpu"], "not cpu, cuda"),
        (["--device", "cuda:99"], "there is no cuda:99"),
        (["--zinc", "zinc", "--csv", "a.csv"], "not allowed with"),
        (["--zinc", "zinc", "--target", "y"], "do not go with --zinc"),
        (["--layer", "i2", "--all-pairs"], "runs on triples"),
        (["--dropout", "1"], "below 1"),
        (["--weight-decay", "-1"], "at least 0"),
        (["--minutes", "0"], "above 0"),
        (["--resume"], "needs --checkpoint"),
        (["--resume", "--checkpoint", "run.pt"], "there is no run.pt"),
        (["--checkpoint", "absent/run.pt"], "no folder 'absent'"),
    ],
)
def test_bad_options(example, capsys, options, message):
    with pytest.raises(SystemExit):
        example.parse_args(options)
    assert message in capsys.readouterr().err


def test_training_beats_the_mean(example, reader, write, capsys):
    path = write("\n".join(reader.DEFAULT_CSV.read_text().splitlines()[:301]))
    example.main(["--csv", str(path), "--epochs", "10", "--width", "32", "--layers", "2", "--batch-size", "16"])
    error, baseline = reported(capsys)
    assert error < 0.6 * baseline
    assert Path("learning_curve.png").read_bytes().startswith(b"\x89PNG")


def test_the_report_and_the_plot(example, write, capsys):
    name = r"cost in $ \per $"
    with require("matplotlib").rc_context({"svg.fonttype": "none"}):
        example.main(["--csv", str(write(f"smiles,{name}\nC(,1\n{CHAINS}")), "--plot", "curve.svg", *SMALL])
    assert f">SSWLConv: {name}</text>" in Path("curve.svg").read_text(encoding="utf-8")
    printed = capsys.readouterr()
    assert "line 2 (bad SMILES): 'C(,1'" in printed.out
    assert "Kernels: " in printed.out
    assert "epoch 1/1" in printed.err


@pytest.fixture
def offline(monkeypatch):
    def refuse(*arguments, **keywords):
        raise urllib.error.URLError("no route")

    require("torch_geometric")
    monkeypatch.setattr(urllib.request, "urlopen", refuse)


@pytest.fixture
def zinc(offline):
    """Write chains of atoms as PyG's raw files. The index files choose the subset."""

    def chain(atoms, target):
        bonds = torch.diag(torch.arange(atoms - 1) % 3 + 1, 1)
        return {
            "atom_type": (27 - torch.arange(atoms)).to(torch.int8),
            "bond_type": (bonds + bonds.T).to(torch.int8),
            "logP_SA_cycle_normalized": torch.tensor([float(target)]),
        }

    raw = Path("zinc/raw")
    raw.mkdir(parents=True)
    for split, values in {"train": [99, 1, 2, 3, 6], "val": [99, 4, 4], "test": [99, 10]}.items():
        (raw / f"{split}.pickle").write_bytes(pickle.dumps([chain(n + 3, value) for n, value in enumerate(values)]))
        (raw / f"{split}.index").write_text(",".join(map(str, range(1, len(values)))) + "\n")
    return raw


@pytest.mark.parametrize("layout", ["sparse", "masked"])
def test_zinc_keeps_its_own_splits(example, zinc, capsys, layout):
    data = example.from_zinc("zinc")
    assert [example.targets(part).tolist() for part in data[:3]] == [[1, 2, 3, 6], [4, 4], [10]]
    example.main(["--zinc", "zinc", "--layout", layout, *SMALL])
    assert reported(capsys)[1] == 7


def zinc_error(example):
    with pytest.raises(SystemExit) as caught:
        example.main(["--zinc", "zinc"])
    assert "\n" not in caught.value.code
    return caught.value.code


def test_zinc_without_pyg(example, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch_geometric.datasets", None)
    assert "needs PyTorch Geometric" in zinc_error(example)


def test_a_failed_download(example, offline):
    for _ in range(2):
        assert re.match("error: cannot download ZINC into zinc: .*no route", zinc_error(example))


def test_damaged_zinc_files_are_kept(example, zinc):
    (zinc / "val.pickle").write_bytes(b"")
    assert "cannot read ZINC" in zinc_error(example)
    (zinc / "val.index").unlink()
    assert "lacks val.index" in zinc_error(example)
    assert (zinc / "train.pickle").exists()


def test_the_explicit_layer_learns(capsys):
    require("explicit_layer").main()
    baseline, *_, last = map(float, re.findall(r"squared error (\S+)", capsys.readouterr().out))
    assert last < baseline / 2
