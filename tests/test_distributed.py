"""The examples on two processes, which talk over loopback."""

import itertools
import os
import re
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from tests.conftest import require

ROOT = Path(__file__).parents[1]


@pytest.fixture(autouse=True)
def _on_loopback(monkeypatch, tmp_path):
    require("tqdm")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    monkeypatch.setenv("PYTHONPATH", str(ROOT), prepend=os.pathsep)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.chdir(tmp_path)


def molecule(atoms):
    upper = (torch.rand(atoms, atoms) < 0.5).triu(1)
    edges = (upper | upper.T).nonzero().T
    bonds = torch.randint(2, edges.shape[1:])
    return SimpleNamespace(x=torch.randint(3, (atoms, 2)), edge_index=edges, edge_attr=bonds, y=torch.randn(()))


def results():
    """Return every model's gradients and errors, on as many processes as there are."""
    from molecule_model import LAYERS, MoleculeGNN
    from molecule_training import Trainer

    torch.manual_seed(0)
    molecules, found = [molecule(atoms) for atoms in (5, 1, 7, 4, 6)], {}
    for layer, layout in itertools.product(LAYERS, ("sparse", "masked")):
        model = MoleculeGNN(layer, (3, 3), 2, width=4, layers=2, hops=2, norm="layer").double()
        trainer = Trainer(model, molecules, layout, torch.device("cpu"))
        # The second process gets a lone atom, then nothing, then the smaller share.
        for size in (2, 1, 5):
            model.zero_grad()
            trainer.backward(molecules[:size])
            found[layer, layout, size] = {name: parameter.grad for name, parameter in model.named_parameters()}
        found[layer, layout] = trainer.error(molecules, 2)
    return found


def worker(rank, folder):
    dist.init_process_group("gloo", (folder / "rendezvous").as_uri(), timedelta(minutes=10), world_size=2, rank=rank)
    torch.save(results(), folder / f"{rank}.pt")
    dist.destroy_process_group()


@pytest.mark.large
def test_two_processes_get_the_gradients_of_one(tmp_path):
    expected = results()
    torch.multiprocessing.spawn(worker, (tmp_path,), nprocs=2)
    for rank in range(2):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), expected)


def under_torchrun(script, options):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launcher, ROOT / "examples" / script, *options]
    done = subprocess.run(command, capture_output=True, text=True, timeout=1200)
    assert done.returncode == 0, done.stderr
    assert "processes: 2" in done.stdout
    return done


@pytest.mark.large
def test_triangles_under_torchrun(capsys):
    # The 161 training roots end in a batch of one, so the second process then has no share.
    options = ["--nodes", "201", "--epochs", "2", "--batch-size", "16"]
    done = under_torchrun("triangles.py", options)
    require("triangles").main(options)
    two, one = (re.findall(r"error:? (\S+)", text) for text in (done.stdout, capsys.readouterr().out))
    assert len(two) == 3
    assert list(map(float, two)) == pytest.approx(list(map(float, one)), rel=0.01)


@pytest.mark.large
def test_the_example_under_torchrun(capsys):
    require("rdkit"), require("matplotlib")
    Path("chains.csv").write_text("".join(f"{'C' * length},{length}.5\n" for length in range(1, 24)))
    options = ["--csv", "chains.csv", "--layer", "ppgn", "--epochs", "2", "--width", "8", "--batch-size", "5"]
    done = under_torchrun("molecules.py", options)
    assert Path("learning_curve.png").exists()

    require("molecules").main(options)
    alone = capsys.readouterr().out
    assert len(done.stdout.splitlines()) == len(alone.splitlines())
    two, one = (float(re.search(r"absolute error: (\S+)", text)[1]) for text in (done.stdout, alone))
    assert two == pytest.approx(one, rel=0.01)
