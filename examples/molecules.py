"""Train a higher-order GNN to predict a property of molecules.

Every atom i has its own copy of its neighbourhood: the tensor X holds a vector X_ij for each atom j within a few
bonds of i. Each layer passes messages in all of these subgraphs at once. To train on two processes:

    torchrun --standalone --nproc-per-node 2 examples/molecules.py
"""

import argparse
import os
import sys
from pathlib import Path

import molecule_checkpoints as checkpoints
import torch
import torch.distributed as dist
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from molecule_model import ACTIVATIONS, LAYERS, MoleculeGNN
from molecule_splits import SplitError, Splits, from_csv, from_zinc
from molecule_training import Recipe, Trainer, targets
from options import length, non_negative, positive, probability
from parallel import device, place, processes
from readers.files import FileError
from readers.smiles import DEFAULT_CSV

from pyhybrid import active_kernels

DEFAULT_EPOCHS = 15
#: The options that a resumed run may change. The molecules themselves are compared, however they were named.
FREE_ON_RESUMING = ("checkpoint", "resume", "plot", "device", "layout", "csv", "zinc", "target", "smiles", "decimal")


def learning_curve(curve: list[tuple[float, float]], baseline: float, watched: str, title: str) -> Figure:
    """Draw each epoch's errors on the training molecules and on the `watched` ones."""
    figure = Figure(figsize=(7, 4.5), layout="constrained")
    axes = figure.subplots()
    for errors, label in zip(zip(*curve, strict=True), ("training, during the epoch", watched), strict=True):
        axes.plot(range(1, len(curve) + 1), errors, marker=".", label=label)
    axes.axhline(baseline, color="grey", linestyle="--", label=f"{watched}, predicting the training mean")
    axes.set(xlabel="epoch", ylabel="mean absolute error", xlim=(0.5, len(curve) + 0.5))
    axes.set_ylim(0, 1.08 * axes.get_ylim()[1])
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
    # A column's name may hold dollar signs, which would otherwise enclose a formula.
    axes.set_title(title, parse_math=False)
    axes.legend()
    return figure


def picture(text: str) -> Path:
    """Parse the plot's file name, so that a mistake in it shows before training."""
    path, formats = Path(text), FigureCanvasBase.get_supported_filetypes()
    if path.suffix[1:].lower() not in formats or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is not the name of a picture, such as curve.png, .svg or .pdf")
    return output_file(text)


def output_file(text: str) -> Path:
    """Parse the name of a file that will be written."""
    path = Path(text)
    if path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} is a folder; name a file")
    if not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"there is no folder {str(path.parent)!r}")
    return path


def parse_args(argv: list[str] | None) -> argparse.Namespace:
    """Read the command line."""
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    data = parser.add_argument_group("molecules")
    add, source = data.add_argument, data.add_mutually_exclusive_group().add_argument
    source("--csv", default=DEFAULT_CSV, help="SMILES and targets (default: RDKit's 5,000 polar surface areas)")
    source("--zinc", metavar="DIR", help="use PyG's ZINC subset and its splits, downloaded into DIR if need be")
    add("--target", help="column to predict, by name or by number from 1 (default: the only numeric one, unless IDs)")
    add("--smiles", help="SMILES column, by name or by number from 1 (default: found by name or content)")
    add("--decimal", choices=(".", ","), metavar="MARK", help="'.' or ',', for files that leave the decimal mark open")

    add = parser.add_argument_group("model").add_argument
    add("--layer", type=str.lower, choices=LAYERS, default="sswl", help="the kind of layer (default: %(default)s)")
    add("--layers", type=positive, default=3, help="rounds of message passing (default: %(default)s)")
    add("--width", type=positive, default=64, help="length of each X_ij (default: %(default)s)")
    add("--hops", type=positive, default=3, help="radius of the subgraphs, in bonds (default: %(default)s)")
    add("--all-pairs", action="store_true", help="keep all pairs of atoms, and tell distances apart up to --hops")
    add("--message", choices=("product", "gine"), default="product", help="x * e or relu(x + e) (default: %(default)s)")
    add("--depth", type=positive, default=1, help="linear maps in each MLP (default: %(default)s)")
    add("--norm", choices=("layer", "batch", "none"), default="layer", help="in the MLPs (default: %(default)s)")
    add("--activation", type=str.lower, choices=ACTIVATIONS, default="relu", help="(default: %(default)s)")
    add("--dropout", type=probability, default=0.0, help="after each activation of a layer (default: %(default)s)")

    add = parser.add_argument_group("training").add_argument
    add("--epochs", type=positive, help=f"passes over the training set (default: {DEFAULT_EPOCHS}, or until --minutes)")
    add("--minutes", type=length, help="time limit of the training, to which the learning rate's schedule is fitted")
    add("--batch-size", type=positive, default=32, help="molecules in a step, on all processes (default: %(default)s)")
    add("--lr", type=length, default=4e-3, help="the learning rate at its peak (default: %(default)s)")
    add("--weight-decay", type=non_negative, default=0.0, help="AdamW's (default: %(default)s)")
    add("--keep-best", action="store_true", help="test the epoch with the lowest validation error, not the last")
    add("--bfloat16", action="store_true", help="run the layers under autocast")
    add("--seed", type=int, default=0, help="fixes the split, the weights and the batches (default: %(default)s)")

    add = parser.add_argument_group("running").add_argument
    add("--layout", choices=("sparse", "masked"), default="sparse", help="of the batches (default: %(default)s)")
    add("--device", type=device, default="cpu", help="cpu, cuda, cuda:NUMBER or mps (default: %(default)s)")
    add("--checkpoint", type=output_file, metavar="FILE", help="save the run here after each epoch")
    add("--resume", action="store_true", help="go on from --checkpoint; give the same options again")
    add("--plot", type=picture, default="learning_curve.png", metavar="FILE", help="the curve (default: %(default)s)")

    args = parser.parse_args(argv)
    if args.epochs is None and args.minutes is None:
        args.epochs = DEFAULT_EPOCHS
    if problem := conflict(args):
        parser.error(problem)
    return args


def conflict(args: argparse.Namespace) -> str | None:
    """Return what is wrong with the options taken together, if anything is."""
    if args.zinc is not None and (args.target or args.smiles or args.decimal):
        return "--target, --smiles and --decimal describe a CSV file, and do not go with --zinc"
    if args.all_pairs and LAYERS[args.layer].order == 3:
        return f"--layer {args.layer} runs on triples, and does not go with --all-pairs"
    if args.norm == "batch" and int(os.environ.get("WORLD_SIZE", 1)) > 1:
        return "--norm batch would see only one process's share of each batch; use --norm layer"
    if args.checkpoint is None:
        return "--resume needs --checkpoint FILE" if args.resume else None
    if args.resume and not args.checkpoint.exists():
        return f"there is no {args.checkpoint} to resume; leave out --resume to start a run"
    if not args.resume and args.checkpoint.exists():
        return f"{args.checkpoint} exists; go on from it with --resume, or remove it"
    return None


def load(args: argparse.Namespace) -> Splits:
    """Read the molecules on rank 0 and send them to the others, so that there is one download and one message."""
    found, problem = [None], None
    if place()[0] == 0:
        try:
            if args.zinc is None:
                found = [from_csv(args.csv, args.target, args.smiles, args.decimal, args.seed, validate=args.keep_best)]
            else:
                found = [from_zinc(args.zinc)]
        except (FileError, SplitError) as error:
            problem = f"error: {error}"
    if dist.is_initialized():
        dist.broadcast_object_list(found)
    if found[0] is None:
        sys.exit(problem)
    return found[0]


def build_model(args: argparse.Namespace, data: Splits) -> MoleculeGNN:
    """Return the model that the options describe, with the seed's weights."""
    torch.manual_seed(args.seed)
    return MoleculeGNN(
        args.layer,
        data.atoms,
        data.bonds,
        args.width,
        args.layers,
        args.hops,
        norm=None if args.norm == "none" else args.norm,
        all_pairs=args.all_pairs,
        activation=ACTIVATIONS[args.activation],
        message=args.message,
        depth=args.depth,
        dropout=args.dropout,
    )


def train(args: argparse.Namespace, data: Splits) -> Trainer:
    """Start a run or resume it, and bring it to its end."""
    trainer = Trainer(build_model(args, data), data.train, args.layout, args.device, args.bfloat16)
    settings = {f"--{key.replace('_', '-')}": value for key, value in vars(args).items() if key not in FREE_ON_RESUMING}
    settings["molecules"] = args.checkpoint and checkpoints.fingerprint(data)
    leads = place()[0] == 0
    if args.resume:
        checkpoints.resume(args.checkpoint, trainer, settings)
        if leads:
            print(f"Resuming after epoch {len(trainer.history.curve)}", flush=True)

    def save() -> None:
        if leads and args.checkpoint is not None:
            checkpoints.save(args.checkpoint, trainer, settings)

    recipe = Recipe(args.epochs, args.minutes, args.batch_size, args.lr, args.weight_decay, args.seed)
    trainer.fit(data.validation or data.test, recipe, after_epoch=save)
    return trainer


def run(args: argparse.Namespace) -> None:
    """Train, and report on rank 0."""
    data, (rank, count) = load(args), place()
    if rank == 0:
        validating = f", validating on {len(data.validation)}" if data.validation else ""
        print(f"Training on {len(data.train)} molecules{validating}, holding out {len(data.test)}")
        print(f"Layer: {LAYERS[args.layer].__name__}, layout: {args.layout}, device: {args.device}, processes: {count}")
        print(f"Kernels: {active_kernels(args.device)} (the first run compiles them)", flush=True)

    try:
        trainer = train(args, data)
    except checkpoints.CheckpointError as problem:
        sys.exit(f"error: {problem}")
    history, watched = trainer.history, data.validation or data.test
    if args.keep_best:
        trainer.model.load_state_dict(history.best_state)
    error = trainer.error(data.test, args.batch_size)
    if rank > 0:
        return

    print(f"Trained for {history.steps} steps in {len(history.curve)} epochs, {history.seconds / 60:.1f} minutes")
    if args.keep_best:
        print(f"Kept epoch {history.best_epoch}, with a validation error of {history.best_error:.4g}")
    baseline, watched_baseline = ((targets(part) - trainer.mean).abs().mean().item() for part in (data.test, watched))
    print(f"Held-out mean absolute error: {error:.4g} (predicting the training mean: {baseline:.4g})")
    title = f"{LAYERS[args.layer].__name__}: {data.target}"
    figure = learning_curve(history.curve, watched_baseline, "validation" if data.validation else "held out", title)
    try:
        figure.savefig(args.plot)
    except OSError as problem:
        sys.exit(f"error: {args.plot}: {problem.strerror}")
    print(f"Learning curve: {args.plot}")


def main(argv: list[str] | None = None) -> None:
    """Read the molecules, train on most of them, and report the error on the rest."""
    args = parse_args(argv)
    with processes(args.device):
        run(args)


if __name__ == "__main__":
    main()
