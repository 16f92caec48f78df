"""Trains two copies of one model on the same batches and random draws, one eagerly and one scheduled."""

import copy
import time
from collections.abc import Callable
from dataclasses import replace
from statistics import median
from typing import Any

import torch

from opweave.api.train_step import TrainStep
from opweave.demo.model import LanguageModel, manual_text, next_character_loss, sample_batch
from opweave.reports.report import Report

_LEARNING_RATE = 1e-3


class SideBySideTraining:
    def __init__(self) -> None:
        torch.manual_seed(0)
        self._text, self._batches = manual_text(), torch.Generator().manual_seed(0)
        self._eager_model = LanguageModel()
        self._eager_optimizer = torch.optim.AdamW(self._eager_model.parameters(), _LEARNING_RATE)
        model = copy.deepcopy(self._eager_model)
        self.step = TrainStep(model, torch.optim.AdamW(model.parameters(), _LEARNING_RATE), next_character_loss)
        millions = sum(parameter.numel() for parameter in model.parameters()) / 1e6
        self.description = f"a transformer with {millions:.1f} million parameters on Python's manual"
        self.eager_losses: list[float] = []
        self.losses: list[float] = []
        self._eager_s: list[float] = []
        self._step_s: list[float] = []

    def advance(self, steps: int) -> None:
        """Taking turns of a few steps puts the machine's slow spells on both runs alike."""
        batches = [sample_batch(self._text, self._batches) for _ in range(steps)]
        settled, random_state = self.step.settled, torch.get_rng_state()
        runs: list[tuple[Callable[..., torch.Tensor], list[float], list[float]]] = [
            (self._eager_step, self.eager_losses, self._eager_s),
            (self.step, self.losses, self._step_s),
        ]
        for step, losses, times_s in runs:
            torch.set_rng_state(random_state)
            for batch in batches:
                began = time.perf_counter()
                losses.append(step(*batch).item())
                if settled:
                    times_s.append(time.perf_counter() - began)

    def _eager_step(self, *batch: torch.Tensor) -> torch.Tensor:
        self._eager_optimizer.zero_grad()
        loss = next_character_loss(self._eager_model, *batch)
        loss.backward()
        self._eager_optimizer.step()
        return loss

    def report(self) -> Report:
        """With the times of the whole comparison, which has far more steps than the step's own race."""
        return replace(self.step.report(), eager_s=median(self._eager_s), step_s=median(self._step_s))

    def to_dict(self) -> dict[str, Any]:
        losses = {"first_loss": self.losses[0], "eager_loss": self.eager_losses[-1], "loss": self.losses[-1]}
        return self.report().to_dict() | losses
