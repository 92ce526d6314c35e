"""What a model learns to give, a class or a score: its loss, and how it is judged on the validation texts."""

from __future__ import annotations

from collections import Counter
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from umekomi import measures
from umekomi.files.labels import as_score


class Verdict(NamedTuple):
    merit: tuple[float, ...]  # The epoch with the highest is kept.
    figures: str
    details: list[str]
    failing: str  # Unless this is empty, the model is no better than one that doesn't read the text.


class Classes:
    problem_type = "single_label_classification"

    def __init__(self, labels: list[str], weighting: str) -> None:
        counts = Counter(labels)
        self.outputs = sorted(counts)
        self._commonest = self.outputs.index(counts.most_common(1)[0][0])
        sizes = torch.tensor([float(counts[label]) for label in self.outputs])
        self._weights = sizes.mean() / sizes if weighting == "balanced" else torch.ones_like(sizes)

    def __str__(self) -> str:
        return f"{len(self.outputs)} labels"

    def targets(self, labels: list[str]) -> np.ndarray:
        numbers = {label: number for number, label in enumerate(self.outputs)}
        return np.array([numbers[label] for label in labels])

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(logits, targets, self._weights.to(logits.device), reduction="none").mean()

    def predictions(self, logits: Tensor) -> Tensor:
        return logits.softmax(1)

    def judge(self, probabilities: np.ndarray, true: np.ndarray) -> Verdict:
        predicted, everyone = probabilities.argmax(1), np.ones(len(true))
        ours, trivial = (measures.macro_f1(true, one) for one in (predicted, np.full_like(true, self._commonest)))
        loss = -np.log(probabilities[np.arange(len(true)), true].clip(1e-30)).mean()
        figures = (
            f"validation loss {loss:.4f}, accuracy {np.mean(predicted == true):.4f}, macro-F1 {ours(everyone):.4f}"
        )
        table = measures.confusion_table(measures.confusion(true, predicted, len(self.outputs)), self.outputs)
        failing = (
            f"always answering {self.outputs[self._commonest]!r}, the commonest label, whose macro-F1 is "
            f"{trivial(everyone):.4f}"
        )
        # Guessing at random has a higher macro-F1 than one constant label has, but no higher a mean recall.
        is_better = measures.estimate(_gain_in_recall(true, predicted), len(true)).low > 0
        return Verdict((ours(everyone), -loss), figures, [table], "" if is_better else failing)

    def finish(self, model: torch.nn.Module) -> None:
        """The outputs are already as they will be served."""


class Scores:
    """The model learns the scores in standard deviations from their mean, so that no scale needs its own settings."""

    problem_type = "regression"

    def __init__(self, name: str, labels: list[str]) -> None:
        self.outputs = [name]
        self._scores = self.targets(labels)
        self._mean, self._deviation = float(self._scores.mean()), float(self._scores.std()) or 1.0

    def __str__(self) -> str:
        return f"a regression on scores from {self._scores.min():g} to {self._scores.max():g}"

    def targets(self, labels: list[str]) -> np.ndarray:
        return np.array(list(map(as_score, labels)), np.float32)

    def loss(self, logits: Tensor, targets: Tensor) -> Tensor:
        return F.mse_loss(logits[:, 0], (targets - self._mean) / self._deviation)

    def predictions(self, logits: Tensor) -> Tensor:
        return logits * self._deviation + self._mean

    def judge(self, predictions: np.ndarray, true: np.ndarray) -> Verdict:
        ours, trivial = (predictions[:, 0] - true) ** 2, (self._mean - true) ** 2
        error, correlation = np.sqrt(ours.mean()), measures.spearman(predictions[:, 0], true)(np.ones(len(true)))
        failing = f"always answering the mean, {self._mean:.4g}, whose RMSE is {np.sqrt(trivial.mean()):.4f}"
        is_better = measures.estimate(measures.mean(trivial - ours), len(true)).low > 0
        figures = f"validation RMSE {error:.4f}, Spearman {correlation:.4f}"
        return Verdict((-error,), figures, [], "" if is_better else failing)

    @torch.no_grad()
    def finish(self, model: torch.nn.Module) -> None:
        """Put the scale into the last layer, so that any library gets the scores themselves."""
        (last,) = (one for one in model.modules() if isinstance(one, torch.nn.Linear) and one.out_features == 1)
        last.weight.mul_(self._deviation)
        last.bias.mul_(self._deviation).add_(self._mean)


Objective = Classes | Scores


def _gain_in_recall(true: np.ndarray, predicted: np.ndarray) -> measures.Measure:
    """The classes' mean recall, less that of any answer which doesn't depend on the text."""

    def measure(weights: np.ndarray) -> float:
        sizes, right = np.bincount(true, weights), np.bincount(true, weights * (true == predicted))
        return float(np.mean(right[sizes > 0] / sizes[sizes > 0]) - 1 / np.count_nonzero(sizes))

    return measure
