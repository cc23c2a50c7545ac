"""Training as sections 3.4 and 4.4 of Emori et al. (AdKDD 2024) state it.

Both stages are trained together by cross entropy on all rows, with Adamax at a fixed learning rate,
until the click loss stops falling.
"""

import math

import numpy as np
import torch
from torch import Tensor, nn

from rtbsim.errors import InputError
from rtbsim.models.networks.inputs import FlatInputLayer
from rtbsim.models.networks.optimizer import create_optimizer
from rtbsim.models.networks.training import MIN_IMPROVEMENT, TrainingTask, run_epochs
from rtbsim.models.networks.two_stage import BidData, FirstStage
from rtbsim.models.schedule import Schedule

MAX_BATCH_ROWS = 32_768
"""The limit on a batch's rows, won and lost, which bounds the memory at a low win rate."""


class PublishedFirstStage(FirstStage):
    """A first stage that takes the bid like any numeric feature, and adds no base logit."""

    bid_mean: Tensor
    bid_std: Tensor

    def __init__(self, input_layer: FlatInputLayer, tower: nn.Module) -> None:
        super().__init__(input_layer, tower)
        self.register_buffer("bid_mean", torch.zeros(()))
        self.register_buffer("bid_std", torch.ones(()))

    def fit_constants(self, bids: BidData) -> None:
        """Set `bid_mean` and `bid_std` to those of the auctioned `bids`."""
        bid = bids.bid[bids.is_auctioned]
        if len(bid):
            self.bid_mean.fill_(float(bid.mean()))
            if np.ptp(bid) > 0:
                self.bid_std.fill_(float(bid.std()))

    def scale_bids(self, bid: np.ndarray) -> np.ndarray:
        """Return `bid` standardised."""
        return (bid - float(self.bid_mean)) / float(self.bid_std)


def train_as_published(
    task: TrainingTask, schedule: Schedule, rng: np.random.Generator
) -> list[float]:
    """Train on every row in each epoch, and restore the epoch with the lowest click loss.

    Returns the click loss of each epoch, summed over its batches, per unit of impression weight.
    """
    impression_count = len(task.rows)
    if impression_count < 2:
        raise InputError(
            "as_published=True needs at least 2 impressions for batch normalisation, but the log "
            f"has {impression_count}"
        )
    row_count = impression_count + len(task.unlabeled_indices)
    batch_count = max(
        impression_count // schedule.batch_size, math.ceil(row_count / MAX_BATCH_ROWS)
    )
    batch_count = min(batch_count, impression_count // 2)
    optimizer = create_optimizer(task.network, schedule.learning_rate)

    def train_epoch() -> float:
        impression_batches = np.array_split(rng.permutation(impression_count), batch_count)
        unlabeled_batches = np.array_split(rng.permutation(task.unlabeled_indices), batch_count)
        epoch_loss = 0.0
        for indices, unlabeled_indices in zip(impression_batches, unlabeled_batches, strict=True):
            click_loss, total_loss = task.compute_published_losses(indices, unlabeled_indices)
            optimizer.minimize_loss(total_loss)
            epoch_loss += click_loss.item()
        if not math.isfinite(epoch_loss):
            raise InputError(
                f"the training loss is not finite at learning_rate={schedule.learning_rate!r}: "
                "lower it, or remove extreme feature values"
            )
        return epoch_loss

    min_improvement = MIN_IMPROVEMENT * task.rows.click_weight
    _, *losses = run_epochs(task.network, train_epoch, math.inf, schedule, min_improvement)
    return [loss / float(task.rows.weight.sum()) for loss in losses]
