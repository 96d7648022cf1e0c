"""The code in the README and the manual runs, and prints what the pages show."""

import doctest
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

import pyhybrid
from pyhybrid import MaskedTensor, SparseTensor, fusion_report
from tests.conftest import require

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?) *```$", re.MULTILINE)
PAIR_OF_CALLS = re.compile(r"^\| `([^`]+)` \| `([^`]+)` \|", re.MULTILINE)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_examples(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, namespace = page.read_text(encoding="utf-8"), {"__name__": "__main__"}
    for block in BLOCK.finditer(text):
        code, line = textwrap.dedent(block["code"]), text.count("\n", 0, block.start("code"))
        if block["language"] == "python":
            # The blank lines make a traceback point into the page.
            exec(compile("\n" * line + code, str(page), "exec"), namespace)
        elif block["language"] == "pycon":
            test = doctest.DocTestParser().get_doctest(code, {}, page.name, str(page), line)
            test.globs = namespace  # The parser would copy it, and later blocks would miss this one's names.
            report = []
            runner = doctest.DocTestRunner(verbose=False, optionflags=doctest.ELLIPSIS)
            assert not runner.run(test, out=report.append, clear_globs=False).failed, "".join(report)


def test_every_message_of_the_cookbook_is_fused(tmp_path, monkeypatch):
    with fusion_report() as report:
        test_examples(ROOT / "docs" / "cookbook.md", tmp_path, monkeypatch)
    assert set(report) == {(True, None)}


def test_the_readmes_message_and_attention_are_fused(tmp_path, monkeypatch):
    with fusion_report() as report:
        test_examples(ROOT / "README.md", tmp_path, monkeypatch)
    assert report == [(True, None)] * 2


def names_for_torch_masked():
    data = torch.tensor([[1.0, -2.0, 9.0], [9.0, -4.0, -3.0]])
    mask = data != 9
    theirs = {"masked_tensor": torch.masked.masked_tensor, "mt": torch.masked.masked_tensor(data, mask)}
    return {**theirs, "data": data, "mask": mask, "m": MaskedTensor(data, mask), "F": torch.nn.functional}


def names_for_a_matrix(fill_value):
    indices = torch.tensor([[0, 0, 1, 2, 2], [1, 2, 0, 0, 2]])
    values = torch.tensor([1.0, -2.0, -3.0, 4.0, 5.0])
    A = SparseTensor(indices, values, (3, 3), fill_value=fill_value)
    return {"indices": indices, "values": values, "shape": (3, 3), "A": A}


def names_for_scipy():
    names = names_for_a_matrix(fill_value=0)
    compressed = {"ptr": torch.tensor([0, 2, 3, 5]), "col": names["indices"][1]}
    vector = {"x": torch.tensor([1.0, 10.0, 100.0]).numpy(), "n": 3}
    return {**vars(require("scipy.sparse")), **names, **compressed, **vector, "S": names["A"].to_scipy()}


def names_for_torch_scatter():
    src = torch.tensor([[1.0, -2.0], [3.0, 7.0], [-5.0, -4.0], [0.5, 2.0], [2.0, 1.0]])
    index = torch.tensor([1, 0, 1, 0, 1])
    G = SparseTensor(torch.stack([torch.arange(5), index]), src)
    return {
        **vars(require("torch_scatter")),
        "src": src,
        "index": index,
        "n": 3,
        "ptr": torch.tensor([0, 2, 2, 5]),
        "G": G,
    }


def names_for_torch_sparse():
    torch_sparse = require("torch_sparse")
    names = names_for_a_matrix(fill_value=None)
    others = {"x": torch.arange(6.0).view(3, 2) - 2, "keep": names["values"] > 0}
    return {**names, **others, "torch_sparse": torch_sparse, "adj": names["A"].to_torch_sparse()}


def comparable(result):
    """Turn any library's result into plain tensors."""
    if isinstance(result, torch.masked.MaskedTensor):
        return result.to_tensor(0), result.get_mask()
    if isinstance(result, MaskedTensor):
        return result.to_dense(), result.mask
    if isinstance(result, tuple):
        return result
    if hasattr(result, "toarray"):
        return torch.as_tensor(result.toarray())
    return result.to_dense() if hasattr(result, "to_dense") else torch.as_tensor(result)


LIBRARIES = {
    "torch.masked": names_for_torch_masked,
    "SciPy": names_for_scipy,
    "torch_scatter": names_for_torch_scatter,
    "torch_sparse": names_for_torch_sparse,
}


@pytest.mark.filterwarnings("ignore:The PyTorch API of MaskedTensors")
@pytest.mark.parametrize("library", LIBRARIES)
def test_each_call_of_another_library_equals_ours(library):
    page = (ROOT / "docs" / "switching.md").read_text(encoding="utf-8")
    section = page.split(f"\n## {library}\n")[1].split("\n## ")[0]
    names = {**LIBRARIES[library](), **{name: getattr(pyhybrid, name) for name in pyhybrid.__all__}, "torch": torch}
    pairs = PAIR_OF_CALLS.findall(section)
    assert pairs
    for theirs, ours in pairs:
        actual, expected = comparable(eval(ours, names)), comparable(eval(theirs, names))
        torch.testing.assert_close(actual, expected, check_dtype=False, msg=f"{ours} differs from {theirs}")


def test_the_alias_serves_imports_from_inside_pygho(tmp_path):
    """The package here stands in for PygHO, whose modules import its backend by relative and by absolute names."""
    (tmp_path / "pygho" / "backend").mkdir(parents=True)
    (tmp_path / "pygho" / "backend" / "__init__.py").write_text("raise ImportError('the alias was not used')")
    (tmp_path / "pygho" / "__init__.py").write_text(
        "from .backend.Spspmm import spspmm\nfrom pygho.backend.MaTensor import MaskedTensor"
    )
    blocks = BLOCK.finditer((ROOT / "docs" / "pygho.md").read_text(encoding="utf-8"))
    (alias,) = [block["code"] for block in blocks if "sys.modules" in block["code"]]
    use = (
        f"sys.path.insert(0, {str(tmp_path)!r})\n"
        "import pygho, pyhybrid\n"
        "assert pygho.spspmm is pyhybrid.spspmm and pygho.MaskedTensor is pyhybrid.MaskedTensor"
    )
    subprocess.run([sys.executable, "-c", alias + use], cwd=ROOT, check=True)


def test_the_tutorial_passes_mypy(tmp_path):
    api = require("mypy.api")
    lines = []
    for block in BLOCK.finditer((ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")):
        examples = doctest.DocTestParser().get_examples(block["code"])
        lines += [block["code"]] if block["language"] == "python" else [example.source for example in examples]
    (tmp_path / "tutorial.py").write_text("".join(lines), encoding="utf-8")
    report, _, status = api.run([str(tmp_path / "tutorial.py"), "--config-file", str(ROOT / "pyproject.toml")])
    assert status == 0, report
