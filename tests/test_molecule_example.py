import re
import sys
from pathlib import Path

import pytest

pytest.importorskip("rdkit")
pytest.importorskip("tqdm")
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

from molecule_csv import DEFAULT_CSV, CsvError, read_molecules
from molecules import collate, main


@pytest.fixture
def write(tmp_path):
    def write(content):
        path = tmp_path / "molecules.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return write


def summary(data):
    return [(molecule.num_nodes, molecule.y.item()) for molecule in data.molecules]


def test_graphs(write):
    acetate, pyrrole, ion = read_molecules(write("CC(=O)[O-],1.5\nc1cc[nH]c1,2\n[Th+4],3\n")).molecules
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
        "# Made by hand, with care\nCCO,1.5\n# checked\nC#N,-2.25\n",
        "\ufeffSMILES,Y\r\nCCO,1.5\r\nC#N,-2.25\r\n",
        "smiles;y\nCCO;1,5\nC#N;-2,25\n",
        "CCO\t1,5\nC#N\t-2,25\n",
        'smiles,y\nCCO,"1,5"\nC#N,"-2,25"\n',
        "Results,,\nExported,2024\n,,\nsmiles,y,\n\nCCO,1.5,\n,,\nC#N,-2.25,\n\n",
        "smiles , y \n CCO , 15e-1 \nC#N , \N{MINUS SIGN}2.25 \n",
        'name,y,structure\n"ethanol,\ndry",1.5,CCO\nprussic acid,-2.25,C#N\n',
    ],
)
def test_ways_to_save_one_table(write, text):
    data = read_molecules(write(text))
    assert (summary(data), data.skipped) == ([(3, 1.5), (2, -2.25)], [])


@pytest.mark.parametrize("target", ["log p", " LOG P", "3", 3])
def test_choosing_columns(write, target):
    data = read_molecules(write("a,b,Log P,mass\nCCO,CC,1.5,46\n"), target, smiles="B")
    assert (summary(data), data.target) == ([(2, 1.5)], "Log P")


@pytest.mark.parametrize(
    ("first", "second", "decimal", "expected"),
    [
        ("1,125", "0,5", None, [1.125, 0.5]),
        ("1,125", "0.5", None, [1125, 0.5]),
        ("1.125", "1.000,5", None, [1125, 1000.5]),
        ("1,125", "2", ",", [1.125, 2]),
        ("1,125", "2", ".", [1125, 2]),
    ],
)
def test_decimal_marks(write, first, second, decimal, expected):
    data = read_molecules(write(f"C;{first}\nCC;{second}\n"), decimal=decimal)
    assert [molecule.y.item() for molecule in data.molecules] == expected


def test_bad_rows_are_named(write):
    text = "smiles,y\nC(,n/a\n\nCCO,1\nCC,\nCC,nan\nCC,1e99\n,2\nCC O,3\n#N/A,4\nCC,1,5\n"
    data = read_molecules(write(text))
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
    ]


@pytest.mark.parametrize("row", ["C(,1", "CC,n/a"])
def test_a_bad_first_row_is_not_a_header(write, row):
    assert [skipped.text for skipped in read_molecules(write(f"{row}\nCCO,1\nCC,2\n")).skipped] == [row]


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
def test_messages(write, content, target, message):
    with pytest.raises(CsvError, match=re.escape(message)) as caught:
        read_molecules(write(content), target)
    assert "\n" not in str(caught.value)


def test_batches_hold_shortest_paths(write):
    batch = collate(read_molecules(write("CCCO,1\nC,2\n")).molecules, hops=2)
    found = dict(zip(map(tuple, batch.distances.indices.T.tolist()), batch.distances.values.tolist(), strict=True))
    assert found == {(i, j): abs(i - j) for i in range(4) for j in range(4) if abs(i - j) <= 2} | {(4, 4): 0}
    assert batch.owner.tolist() == [0, 0, 0, 0, 1]


@pytest.mark.parametrize(
    ("text", "message"), [("CCO,1\nCC,2\n", "too few molecules"), ("CCO,1\n" * 20, "nothing to learn")]
)
def test_data_that_cannot_be_learned(write, text, message):
    with pytest.raises(SystemExit, match=message):
        main(["--csv", str(write(text))])


def test_a_missing_file(tmp_path):
    with pytest.raises(SystemExit, match=r"error: .*absent\.csv"):
        main(["--csv", str(tmp_path / "absent.csv")])


def test_training_beats_the_mean(write, capsys):
    path = write("\n".join(DEFAULT_CSV.read_text().splitlines()[:301]))
    main(["--csv", str(path), "--epochs", "10", "--width", "32", "--layers", "2", "--batch-size", "16"])
    error, baseline = re.search(
        r"error: (\S+) \(predicting the training mean: (\S+)\)", capsys.readouterr().out
    ).groups()
    assert float(error) < 0.6 * float(baseline)
