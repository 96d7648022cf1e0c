"""The code in the README and the manual runs, and prints what the pages show."""

import doctest
import re
import textwrap
from pathlib import Path

import pytest

from pyhybrid import fusion_report
from tests.conftest import require

pytestmark = pytest.mark.cpu_only

ROOT = Path(__file__).resolve().parent.parent
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
BLOCK = re.compile(r"^ *```(?P<language>\w*).*\n(?P<code>(?:.*\n)*?) *```$", re.MULTILINE)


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


def test_the_tutorial_passes_mypy(tmp_path):
    api = require("mypy.api")
    lines = []
    for block in BLOCK.finditer((ROOT / "docs" / "tutorial.md").read_text(encoding="utf-8")):
        examples = doctest.DocTestParser().get_examples(block["code"])
        lines += [block["code"]] if block["language"] == "python" else [example.source for example in examples]
    (tmp_path / "tutorial.py").write_text("".join(lines), encoding="utf-8")
    report, _, status = api.run([str(tmp_path / "tutorial.py"), "--config-file", str(ROOT / "pyproject.toml")])
    assert status == 0, report
