"""Saves a run after each epoch, and resumes it only with the same options and molecules."""

import pickle
import zlib
from pathlib import Path

import torch
from molecule_splits import Splits
from molecule_training import Trainer, targets

Settings = dict[str, object]


class CheckpointError(ValueError):
    """A checkpoint cannot be written or resumed. The message is one line, meant for the user."""


def fingerprint(data: Splits) -> int:
    """Return a number that tells one split of one data set from another."""
    molecules = [*data.train, *(data.validation or []), *data.test]
    checksum = zlib.crc32(targets(molecules).numpy())
    for molecule in molecules:
        checksum = zlib.crc32(molecule.x.numpy().tobytes(), checksum)
    return checksum


def save(path: Path, trainer: Trainer, settings: Settings) -> None:
    """Replace the checkpoint in one step, so that an interruption leaves the last one whole."""
    partial = path.with_name(f"{path.name}.partial")
    try:
        with partial.open("wb") as file:
            torch.save({"settings": settings, "trainer": trainer.state_dict()}, file)
        partial.replace(path)
    except OSError as error:
        raise CheckpointError(f"{path}: {error.strerror}") from None


def resume(path: Path, trainer: Trainer, settings: Settings) -> None:
    """Load a checkpoint into a trainer. Settings are named as the command line names them."""
    try:
        saved = torch.load(path, map_location="cpu")
    except OSError, RuntimeError, EOFError, LookupError, ValueError, pickle.UnpicklingError:
        saved = None
    if not isinstance(saved, dict) or saved.keys() != {"settings", "trainer"}:
        raise CheckpointError(f"{path} is damaged, or is not a checkpoint of this script")
    for name, value in settings.items():
        before = saved["settings"].get(name)
        if before != value and name == "molecules":
            raise CheckpointError(f"{path} was trained on other molecules or targets")
        if before != value:
            raise CheckpointError(f"{path} was trained with {name} {before}, not {value}; resume with the same options")
    trainer.load_state_dict(saved["trainer"])
