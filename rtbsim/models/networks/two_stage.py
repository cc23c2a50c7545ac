"""Joint training of a first stage, pIMP = P(win | features, bid), and a click tower."""

import itertools
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import polars as pl
import torch
from scipy.special import expit
from torch import Tensor, nn
from torch.nn import functional

from rtbsim.errors import InputError
from rtbsim.models.arrays import compute_dot
from rtbsim.models.censoring import read_flag_column, read_numeric_column, read_weights
from rtbsim.models.encoding import Encoder
from rtbsim.models.networks.inputs import FlatInputLayer, NetworkInput
from rtbsim.models.networks.optimizer import create_optimizer
from rtbsim.models.networks.training import (
    ClickNetwork,
    TrainingTask,
    compute_cross_entropy,
    iterate_batches,
)
from rtbsim.models.objectives import Objective
from rtbsim.models.schedule import Schedule
from rtbsim.models.training_data import Rows, find_labeled_rows

UNLABELED_ROWS_PER_IMPRESSION = 2
"""The lost or pending rows that a batch holds for each impression."""
_CERTAIN_WIN_LOGIT = 30.0


class FirstStage(nn.Module):
    """The logit of pIMP. It has its own embeddings: clicks are too rare to affect shared ones."""

    mean_winning_bid: Tensor
    base_logit: Tensor

    def __init__(self, input_layer: FlatInputLayer, tower: nn.Module) -> None:
        super().__init__()
        self.input_layer = input_layer
        self.tower = tower
        self.register_buffer("mean_winning_bid", torch.ones(()))
        self.register_buffer("base_logit", torch.zeros(()))

    def fit_constants(self, bids: BidData) -> None:
        """Set `base_logit` and `mean_winning_bid` to those of `bids`."""
        win_weight = bids.weight * (bids.is_auctioned & bids.won)
        loss_weight = bids.weight * (bids.is_auctioned & ~bids.won)
        odds = (win_weight.sum() + 0.5) / (loss_weight.sum() + 0.5)
        self.base_logit.fill_(float(np.log(odds)))
        if (bid_sum := compute_dot(win_weight, bids.bid)) > 0:
            self.mean_winning_bid.fill_(float(bid_sum / win_weight.sum()))

    def scale_bids(self, bid: np.ndarray) -> np.ndarray:
        """Return `bid` on a logarithmic scale that is −2 at 0, and 0 at the mean winning bid."""
        return 2 * np.log2(1 + bid / float(self.mean_winning_bid)) - 2

    def forward(self, features: NetworkInput, scaled_bid: np.ndarray) -> Tensor:
        """Return the win logit of each row."""
        layer = self.input_layer
        inputs = torch.column_stack([layer(features), layer.to_tensor(scaled_bid)])
        return self.tower(inputs) + self.base_logit


class TwoStageNetwork(ClickNetwork):
    """A click network with a first stage."""

    def __init__(
        self, input_layer: FlatInputLayer, tower: nn.Module, first_stage: FirstStage
    ) -> None:
        super().__init__(input_layer, tower)
        self.first_stage = first_stage

    def compute_click_logits(self, features: NetworkInput, pimp: Tensor) -> Tensor:
        """Return the logits of a click tower that takes `pimp` as its last input."""
        return self.tower(torch.column_stack([self.input_layer(features), pimp]))


@dataclass(frozen=True)
class BidData:
    """All rows of a log, won or lost.

    is_auctioned: whether a known bid decided if the ad was shown.
    labeled_indices: the impressions with a known click.
    unlabeled_indices: the other auctioned rows, which were lost or await their click.
    """

    features: NetworkInput
    bid: np.ndarray
    won: np.ndarray
    is_auctioned: np.ndarray
    weight: np.ndarray
    labeled_indices: np.ndarray
    unlabeled_indices: np.ndarray

    @classmethod
    def from_log(cls, log: pl.DataFrame, encoder: Encoder) -> Self:
        """Read the bids of `log`, and encode its features with `encoder`."""
        if "bid" not in log.columns:
            raise InputError(
                "a first stage needs the log's `bid` column, and lost rows; without them use Naive"
            )
        bid = read_numeric_column(log, "bid", np.nan)
        weight = read_weights(log)
        is_labeled = find_labeled_rows(log)
        is_auctioned = ~np.isnan(bid) & ~read_flag_column(log, "explored", False) & (weight > 0)
        return cls(
            features=NetworkInput.from_log(log, encoder),
            bid=np.nan_to_num(bid),
            won=read_flag_column(log, "won", True),
            is_auctioned=is_auctioned,
            weight=weight,
            labeled_indices=np.flatnonzero(is_labeled),
            unlabeled_indices=np.flatnonzero(is_auctioned & ~is_labeled),
        )


class FirstStageBatch(NamedTuple):
    """The first stage's output on a batch of impressions followed by unlabeled rows.

    loss: a function linear in `win_logit` with the gradient of the weighted cross entropy.
    """

    log_indices: np.ndarray
    weight: np.ndarray
    win_logit: Tensor
    loss: Tensor


class JointTask(TrainingTask):
    """The sum of the click loss and the first stage's cross entropy over all bids.

    `compute_loss` extends each batch of impressions with a weighted sample of the unlabeled rows.
    """

    network: TwoStageNetwork

    def __init__(self, task: TrainingTask, bids: BidData, rng: np.random.Generator) -> None:
        super().__init__(task.network, task.features, task.rows, task.is_validation, task.offset)
        self.bids = bids
        self._rng = rng
        self._unlabeled_queue = np.zeros(0, dtype=int)
        # A batch's weights are scaled to one expected click, so these must be scaled alike.
        click_weight = compute_dot(task.rows.weight, task.rows.click)
        self._unlabeled_weight = float(bids.weight[bids.unlabeled_indices].sum()) / click_weight

    @property
    def unlabeled_indices(self) -> np.ndarray:
        """The log indices of the auctioned rows that were lost or await their click."""
        return self.bids.unlabeled_indices

    def pretrain_first_stage(self, schedule: Schedule) -> None:
        """Train the first stage alone, for about two passes over the bids.

        Early stopping on clicks often ends joint training before pIMP has been learnt.
        """
        first_stage = self.network.first_stage
        if not (self.is_trainable and len(self.bids.unlabeled_indices)):
            return
        rows_per_step = schedule.batch_size * (1 + UNLABELED_ROWS_PER_IMPRESSION)
        step_count = int(np.clip(2 * len(self.bids.won) / rows_per_step, 64, 400))
        optimizer = create_optimizer(first_stage, 20 * schedule.learning_rate)
        self.network.train()
        batches = itertools.chain.from_iterable(
            iterate_batches(self, schedule.batch_size, self._rng) for _ in itertools.count()
        )
        for step, (indices, batch) in enumerate(itertools.islice(batches, step_count)):
            loss = self.run_sampled_first_stage(indices, batch).loss
            optimizer.minimize_loss(loss, rate_factor=1 - step / step_count)

    @cached_property
    def _scaled_bids(self) -> np.ndarray:
        """The first stage's bid inputs; valid once `fit_constants` has set their scale."""
        return self.network.first_stage.scale_bids(self.bids.bid)

    def compute_win_logits(self, log_indices: np.ndarray) -> Tensor:
        """Return the win logits of rows of the log. A row shown without an auction has pIMP 1."""
        first_stage = self.network.first_stage
        bids = self.bids
        logit = first_stage(bids.features[log_indices], self._scaled_bids[log_indices])
        is_auctioned = bids.is_auctioned[log_indices]
        if is_auctioned.all():
            return logit
        mask = first_stage.input_layer.to_tensor(is_auctioned, np.bool)
        return torch.where(mask, logit, _CERTAIN_WIN_LOGIT)

    def compute_click_loss(
        self, indices: np.ndarray, batch: Rows, output: FirstStageBatch
    ) -> Tensor:
        """Return the cross entropy of the clicks, given the first stage's `output` on the batch."""
        raise NotImplementedError

    def compute_published_losses(
        self, indices: np.ndarray, unlabeled_indices: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Return the click loss, and its sum with the first stage's loss."""
        log_indices = np.concatenate([self.bids.labeled_indices[indices], unlabeled_indices])
        output = self.run_first_stage(log_indices, self.bids.weight[log_indices])
        click_loss = self.compute_click_loss(indices, self.rows[indices], output)
        return click_loss, click_loss + output.loss

    def run_sampled_first_stage(self, indices: np.ndarray, batch: Rows) -> FirstStageBatch:
        """Run the first stage on the impressions `indices` and a sample of unlabeled rows."""
        unlabeled = self._sample_unlabeled_rows(UNLABELED_ROWS_PER_IMPRESSION * len(indices))
        log_indices = np.concatenate([self.bids.labeled_indices[indices], unlabeled])
        unlabeled_weight = np.full(len(unlabeled), self._unlabeled_weight / max(len(unlabeled), 1))
        return self.run_first_stage(log_indices, np.concatenate([batch.weight, unlabeled_weight]))

    def run_first_stage(self, log_indices: np.ndarray, weight: np.ndarray) -> FirstStageBatch:
        """Run the first stage on the log rows `log_indices`, whose losses have `weight`."""
        logit = self.compute_win_logits(log_indices)
        residual = expit(logit.numpy(force=True)) - self.bids.won[log_indices]
        loss = logit @ self.network.input_layer.to_tensor(weight * residual)
        return FirstStageBatch(log_indices, weight, logit, loss)

    def _sample_unlabeled_rows(self, count: int) -> np.ndarray:
        """Return the indices of `count` unlabeled rows, drawn in proportion to their weights."""
        indices = self.bids.unlabeled_indices
        if len(indices) and len(self._unlabeled_queue) < count:
            probability = self.bids.weight[indices] / self.bids.weight[indices].sum()
            queue_size = max(len(indices), 16 * count)
            self._unlabeled_queue = self._rng.choice(indices, queue_size, p=probability)
        sample = self._unlabeled_queue[:count]
        self._unlabeled_queue = self._unlabeled_queue[count:]
        return sample


class InstrumentTask(JointTask):
    """The click tower takes pIMP as an input, and runs on impressions only."""

    def compute_logits(self, indices: np.ndarray) -> Tensor:
        """Return the click logits of the rows `indices`, given pIMP at their logged bids."""
        pimp = torch.sigmoid(self.compute_win_logits(self.bids.labeled_indices[indices]))
        return self.network.compute_click_logits(self.features[indices], pimp)

    def compute_loss(self, indices: np.ndarray, batch: Rows, objective: Objective) -> Tensor:
        """Return the first stage's loss plus the surrogate of the click loss."""
        output = self.run_sampled_first_stage(indices, batch)
        logit = self._run_click_tower(indices, output)
        return output.loss + self.compute_surrogate_loss(logit, batch, objective)

    def compute_click_loss(
        self, indices: np.ndarray, batch: Rows, output: FirstStageBatch
    ) -> Tensor:
        """Return the cross entropy of the clicks of the impressions."""
        return self.compute_click_cross_entropy(self._run_click_tower(indices, output), batch)

    def _run_click_tower(self, indices: np.ndarray, output: FirstStageBatch) -> Tensor:
        pimp = torch.sigmoid(output.win_logit[: len(indices)])
        return self.network.compute_click_logits(self.features[indices], pimp)


class ProductTask(JointTask):
    """pIMP × position × pCTR is fitted to the click on all rows; a lost row has no click."""

    def __init__(self, task: TrainingTask, bids: BidData, rng: np.random.Generator) -> None:
        super().__init__(task, bids, rng)
        self._mean_position = float(np.average(task.rows.position, weights=task.rows.weight))
        # Wins with a pending click are excluded, so the same fraction of the losses must be.
        self._labeled_fraction = float(task.rows.weight.sum() / bids.weight[bids.won].sum())

    def compute_loss(self, indices: np.ndarray, batch: Rows, objective: Objective) -> Tensor:
        """Return the first stage's loss plus the cross entropy of the product."""
        output = self.run_sampled_first_stage(indices, batch)
        return output.loss + self.compute_click_loss(indices, batch, output)

    def compute_click_loss(
        self, indices: np.ndarray, batch: Rows, output: FirstStageBatch
    ) -> Tensor:
        """Return the cross entropy of the product, on the impressions and the lost rows."""
        to_tensor = self.network.input_layer.to_tensor
        is_lost = ~self.bids.won[output.log_indices[len(indices) :]]
        click = to_tensor(np.append(batch.click, np.zeros(len(is_lost))))
        position = to_tensor(np.append(batch.position, np.full(len(is_lost), self._mean_position)))
        weight_factor = np.append(np.ones(len(indices)), self._labeled_fraction * is_lost)
        weight = to_tensor(output.weight * weight_factor)
        logit = self.network(self.bids.features[output.log_indices]) + self.offset
        log_click = functional.logsigmoid(logit) + functional.logsigmoid(output.win_logit)
        return compute_cross_entropy(log_click + position.log(), click, weight)
