"""What training a model found, epoch by epoch. A report holds it."""

import statistics

from dl_depth.support.records import Record


class Epoch(Record, frozen=True):
    """Epoch 0 is the model before training. A figure that was not finite, or not measured, is null."""

    epoch: int
    train_loss: float | None
    validation_loss: float | None
    accuracy: float  # top-1, from 0 to 1
    gradient_depth: float | None = None
    gradient_depth_error: float | None = None
    log10_gradient_norms: list[float | None] | None = None  # for the run's `layers`


# The training of one model from one seed.
class Run(Record, frozen=True):
    seed: int
    diverged: bool
    layers: dict[str, int]  # each weight layer's depth
    epochs: list[Epoch]


class Training(Record, frozen=True):
    """Means over the last epoch of the runs that did not diverge; the spread is their standard deviation."""

    accuracy: float | None
    accuracy_spread: float | None
    gradient_depth: float | None
    runs: list[Run]

    @staticmethod
    def of(runs: list[Run]) -> "Training":
        """Sums up the runs of one model."""
        last = [run.epochs[-1] for run in runs if not run.diverged]
        accuracies = [epoch.accuracy for epoch in last]
        depths = [epoch.gradient_depth for epoch in last if epoch.gradient_depth is not None]
        return Training(
            accuracy=statistics.fmean(accuracies) if accuracies else None,
            accuracy_spread=statistics.stdev(accuracies) if len(accuracies) > 1 else None,
            gradient_depth=statistics.fmean(depths) if depths else None,
            runs=runs,
        )
