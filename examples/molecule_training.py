"""Training of the molecule model, on one process or several, with checkpoints to resume from."""

import copy
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from time import monotonic
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from molecule_model import MoleculeGNN
from parallel import place, summed
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm

from pyhybrid.data import Collate

#: The share of the run in which the learning rate rises.
WARM_UP = 0.3


class Recipe(NamedTuple):
    """How to train. The run ends after `epochs` or `minutes`, whichever comes first; one may be None."""

    epochs: int | None
    minutes: float | None
    batch_size: int
    learning_rate: float
    weight_decay: float
    seed: int


@dataclass
class History:
    """How far a run has come."""

    #: For each epoch, the error on its batches and then that on the watched molecules.
    curve: list[tuple[float, float]] = field(default_factory=list)
    steps: int = 0
    seconds: float = 0.0
    #: The epoch, from 1, with the lowest error on the watched molecules, and the model's state after it.
    best_epoch: int = 0
    best_state: dict[str, Tensor] = field(default_factory=dict)

    @property
    def best_error(self) -> float:
        """The error on the watched molecules after the best epoch."""
        return self.curve[self.best_epoch - 1][1]


def targets(molecules: Sequence[Any]) -> Tensor:
    """Return each molecule's target, in float64."""
    return torch.tensor([molecule.y.item() for molecule in molecules], dtype=torch.float64)


def one_cycle(done: float, peak: float) -> tuple[float, float]:
    """Return the learning rate and Adam's momentum when the share `done` of the run is over.

    This is torch's `OneCycleLR`, which can only count steps, while a run may be paced by the clock.
    """
    if done < WARM_UP:
        lowest, distance = peak / 25, 1 - done / WARM_UP
    else:
        lowest, distance = peak / 25e4, (done - WARM_UP) / (1 - WARM_UP)
    height = (1 + math.cos(math.pi * distance)) / 2
    return lowest + (peak - lowest) * height, 0.95 - 0.1 * height


class Trainer:
    """Trains a model on standardised targets. Every process is given the whole of each batch, and takes its share."""

    def __init__(
        self, model: MoleculeGNN, train: Sequence[Any], layout: str, device: torch.device, bfloat16: bool = False
    ) -> None:
        self.model = model.to(device)
        self.parallel = DistributedDataParallel(model) if dist.is_initialized() else model
        self.train = train
        self.device = device
        self.bfloat16 = bfloat16
        self.collate = Collate(model.sampler, layout)
        self.mean = targets(train).mean().item()
        self.std = targets(train).std().item()
        self.optimizer = torch.optim.AdamW(model.parameters(), fused=True)
        self.history = History()

    def state_dict(self) -> dict[str, Any]:
        """Return all that a run needs to go on after its last whole epoch."""
        return {
            "model": self.model.state_dict(),
            "optimizer": self.optimizer.state_dict(),
            "history": vars(self.history),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Make `fit` go on from where another run was."""
        self.model.load_state_dict(state["model"])
        self.optimizer.load_state_dict(state["optimizer"])
        self.history = History(**state["history"])

    def _errors(self, model: nn.Module, molecules: Sequence[Any]) -> Tensor:
        """Return the absolute error on each molecule, in standard deviations."""
        batch = self.collate(molecules)
        # From pinned memory, the copy does not wait for the GPU's last step.
        batch = (batch.pin_memory() if self.device.type == "cuda" else batch).to(self.device, non_blocking=True)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.bfloat16):
            predictions = model(batch)
        return (predictions - (batch.y.to(predictions.dtype) - self.mean) / self.std).abs()

    def backward(self, molecules: Sequence[Any]) -> Tensor:
        """Give every process the gradient of the mean error on `molecules`. Return the sum of its own errors."""
        rank, processes = place()
        share = molecules[rank::processes]
        # The others wait for this process's gradient, so without a share it runs one molecule and counts none.
        total = self._errors(self.parallel, share or molecules[:1])[: len(share)].sum()
        # DistributedDataParallel takes the mean over the processes, whose shares may differ in size.
        (total * processes / len(molecules)).backward()
        return total.detach()

    @torch.no_grad()
    def error(self, molecules: Sequence[Any], batch_size: int) -> float:
        """Return the mean absolute error, in the target's unit."""
        rank, processes = place()
        total = next(self.model.parameters()).new_zeros(())
        self.model.eval()
        for start in range(0, len(molecules), batch_size)[rank::processes]:
            total += self._errors(self.model, molecules[start : start + batch_size]).sum()
        self.model.train()
        return summed(total).item() * self.std / len(molecules)

    def fit(self, watched: Sequence[Any], recipe: Recipe, after_epoch: Callable[[], None] | None = None) -> History:
        """Train until the recipe's end, and measure the error on `watched` after each epoch."""
        history = self.history
        start = monotonic() - history.seconds
        hidden = place()[0] > 0
        with tqdm(total=self._steps(recipe), initial=history.steps, unit="batch", disable=hidden) as progress:
            for epoch in itertools.count(len(history.curve) + 1):
                if self._done(recipe) >= 1:
                    break
                progress.set_description(f"epoch {epoch}/{recipe.epochs}" if recipe.epochs else f"epoch {epoch}")
                training_error = self._epoch(epoch, recipe, start, progress)
                watched_error = self.error(watched, recipe.batch_size)
                history.curve.append((training_error, watched_error))
                if not history.best_epoch or watched_error < history.best_error:
                    history.best_epoch = epoch
                    history.best_state = copy.deepcopy(self.model.state_dict())
                self._read_clock(start)
                if after_epoch is not None:
                    after_epoch()
        return history

    def _epoch(self, epoch: int, recipe: Recipe, start: float, progress: tqdm) -> float:
        """Pass over the training set, or as much of it as there is time for. Return the error on its batches."""
        # With a seed for each epoch, a resumed run needs no generator's state. Each process drops out other values.
        shuffling = torch.Generator().manual_seed(hash((recipe.seed, epoch)))
        torch.manual_seed(hash((recipe.seed, epoch, place()[0])))
        total, seen, shown = torch.zeros((), device=self.device), 0, monotonic()
        for chosen in torch.randperm(len(self.train), generator=shuffling).split(recipe.batch_size):
            rate, momentum = one_cycle(self._done(recipe), recipe.learning_rate)
            self.optimizer.param_groups[0].update(lr=rate, betas=(momentum, 0.999), weight_decay=recipe.weight_decay)
            self.optimizer.zero_grad()
            total += summed(self.backward([self.train[n] for n in chosen.tolist()])) * self.std
            self.optimizer.step()
            seen += len(chosen)
            self.history.steps += 1
            self._read_clock(start)
            if monotonic() > shown + 1:  # Reading the error waits for the GPU.
                progress.set_postfix(train_mae=total.item() / seen, refresh=False)
                shown = monotonic()
            progress.update()
            if self._done(recipe) >= 1:
                break
        return total.item() / seen

    def _steps(self, recipe: Recipe) -> int | None:
        return recipe.epochs and recipe.epochs * math.ceil(len(self.train) / recipe.batch_size)

    def _done(self, recipe: Recipe) -> float:
        """Return the share of the run that is over: of its steps or of its time, whichever is larger."""
        of_steps = self.history.steps / (self._steps(recipe) or math.inf)
        of_time = self.history.seconds / (60 * (recipe.minutes or math.inf))
        return max(of_steps, of_time)

    def _read_clock(self, start: float) -> None:
        # All processes must take the same learning rate and stop at the same step, so they share one reading.
        seconds = torch.tensor(monotonic() - start, device=self.device if dist.is_initialized() else "cpu")
        self.history.seconds = summed(seconds).item() / place()[1]
