"""The molecule example's options for a long run, on a few chains of atoms."""

import itertools
import re
from pathlib import Path

import pytest
import torch

from pyhybrid.data import ShortestPaths
from tests.conftest import require
from tests.test_molecule_example import EXAMPLES, LAYERS, reported

# 24 of the 30 molecules are for training with --keep-best, and 27 without: three steps an epoch either way.
TINY = ["--csv", "chains.csv", "--width", "8", "--layers", "1", "--batch-size", "10"]


@pytest.fixture
def example(monkeypatch, tmp_path):
    require("rdkit"), require("tqdm"), require("matplotlib")
    monkeypatch.syspath_prepend(EXAMPLES)
    monkeypatch.chdir(tmp_path)
    rows = [
        f"{'C' * carbons}{end},{carbons * 0.37 + len(end)}\n" for carbons in range(1, 11) for end in ("", "O", "Cl")
    ]
    Path("chains.csv").write_text("".join(rows))
    return require("molecules")


def trained(example, *options):
    args = example.parse_args([*TINY, *options])
    return example.train(args, example.load(args))


@pytest.fixture
def rates(example, monkeypatch):
    """Record each step's learning rate, on a clock by which a step takes ten seconds and nothing else takes any."""
    seen, step = [], torch.optim.AdamW.step

    def recorded(optimizer):
        seen.append(optimizer.param_groups[0]["lr"])
        step(optimizer)

    monkeypatch.setattr(torch.optim.AdamW, "step", recorded)
    monkeypatch.setattr(require("molecule_training"), "monotonic", lambda: 10.0 * len(seen))
    return seen


def test_the_options_reach_the_model_and_the_optimizer(example):
    model = ["--depth", "2", "--norm", "batch", "--activation", "SiLU", "--dropout", "0.1", "--message", "gine"]
    trainer = trained(example, *model, "--all-pairs", "--hops", "4", "--weight-decay", "0.03", "--epochs", "1")
    (layer,) = trainer.model.layers
    assert [type(part) for part in (*layer.f.norms, *layer.f.activations)] == [torch.nn.BatchNorm1d] * 2 + [
        torch.nn.SiLU
    ] * 2
    assert (layer.message, layer.f.dropout.p, trainer.model.sampler) == ("gine", 0.1, ShortestPaths(4))
    assert trainer.optimizer.param_groups[0]["weight_decay"] == 0.03


@pytest.mark.parametrize(("layer", "layout"), list(zip(LAYERS, itertools.cycle(["sparse", "masked"]))))
def test_bfloat16_rounds_and_changes_no_more(example, layer, layout):
    options = ["--layer", layer, "--layout", layout, "--epochs", "1", "--message", "gine"]
    rounded, exact = (trained(example, *options, *more).history.curve[0] for more in (["--bfloat16"], []))
    assert rounded != exact
    assert rounded == pytest.approx(exact, rel=0.03)


def test_the_schedule_is_torchs_one_cycle(example):
    optimizer = torch.optim.Adam([torch.zeros(1, requires_grad=True)])
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, total_steps=1000)
    for step in range(1000):
        rate, momentum = require("molecule_training").one_cycle(step / 1000, 0.01)
        assert rate == pytest.approx(optimizer.param_groups[0]["lr"], abs=1e-4)
        assert momentum == pytest.approx(optimizer.param_groups[0]["betas"][0], abs=1e-3)
        optimizer.step()
        schedule.step()


@pytest.mark.parametrize(
    ("limits", "steps"),
    [
        (["--minutes", "10"], 60),
        (["--minutes", "1.6666", "--epochs", "99"], 10),
        (["--minutes", "9", "--epochs", "2"], 6),
    ],
)
def test_the_nearer_limit_ends_the_run_and_paces_the_schedule(example, rates, limits, steps):
    history = trained(example, *limits, "--lr", "0.01").history
    one_cycle = require("molecule_training").one_cycle
    assert rates == pytest.approx([one_cycle(step / steps, 0.01)[0] for step in range(steps)], rel=0.01)
    assert len(history.curve) == -(-steps // 3)


@pytest.mark.parametrize("limit", [["--epochs", "4"], ["--minutes", "1.8"]])
def test_a_resumed_run_equals_an_uninterrupted_one(example, rates, monkeypatch, limit):
    options = [*limit, "--dropout", "0.2", "--norm", "batch", "--weight-decay", "0.1", "--keep-best"]
    whole = trained(example, *options)
    backward, calls = example.Trainer.backward, itertools.count(1)

    def interrupted(trainer, molecules):
        if next(calls) == 8:
            raise KeyboardInterrupt
        return backward(trainer, molecules)

    monkeypatch.setattr(example.Trainer, "backward", interrupted)
    with pytest.raises(KeyboardInterrupt):
        trained(example, *options, "--checkpoint", "run.pt")
    before = len(rates)
    resumed = trained(example, *options, "--checkpoint", "run.pt", "--resume")
    assert len(rates) - before == whole.history.steps - 6
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(vars(resumed.history), vars(whole.history), rtol=0, atol=0)


def test_the_best_epoch_on_validation_is_tested(example, monkeypatch, capsys):
    error, held_out = example.Trainer.error, []
    data = example.from_csv("chains.csv", None, None, None, 0, validate=True)
    parts = [{molecule.y.item() for molecule in part} for part in data[:3]]
    assert ([len(part) for part in parts], len(set.union(*parts))) == ([24, 3, 3], 30)

    def second_epoch_is_best(trainer, molecules, batch_size):
        if {molecule.y.item() for molecule in molecules} != parts[1]:
            return error(trainer, molecules, batch_size)
        held_out.append(error(trainer, data.test, batch_size))
        return abs(len(held_out) - 2) + 0.5

    monkeypatch.setattr(example.Trainer, "error", second_epoch_is_best)
    example.main([*TINY, "--epochs", "4", "--keep-best", "--lr", "0.05"])
    assert reported(capsys)[0] == pytest.approx(held_out[1], rel=1e-3) != held_out[3]


def test_a_checkpoint_serves_only_its_own_run(example, capsys):
    command = [*TINY, "--epochs", "1", "--checkpoint", "run.pt"]
    example.main(command)
    first = reported(capsys)
    example.main([*command, "--resume"])
    assert reported(capsys) == first
    with pytest.raises(SystemExit):
        example.main(command)
    assert "run.pt exists" in capsys.readouterr().err
    with pytest.raises(SystemExit, match=re.escape("with --lr 0.004, not 0.1")):
        example.main([*command, "--resume", "--lr", "0.1"])
    Path("chains.csv").write_text(Path("chains.csv").read_text().replace("Cl", "Br"))
    with pytest.raises(SystemExit, match="other molecules"):
        example.main([*command, "--resume"])
    for damaged in (Path("run.pt").read_bytes()[:500], b"", b"smiles,y"):
        Path("run.pt").write_bytes(damaged)
        with pytest.raises(SystemExit, match="is damaged"):
            example.main([*command, "--resume"])


def test_batch_normalisation_is_refused_on_several_processes(example, monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(SystemExit):
        example.parse_args(["--norm", "batch"])
    assert "use --norm layer" in capsys.readouterr().err
