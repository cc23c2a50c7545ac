"""Minibatch training with early stopping, shared by all networks."""

import contextlib
import copy
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rtbsim.errors import InputError
from rtbsim.models.arrays import compute_dot
from rtbsim.models.fitting import fit_intercept
from rtbsim.models.networks.inputs import InputLayer, NetworkInput
from rtbsim.models.networks.optimizer import create_optimizer
from rtbsim.models.networks.sampling import downsample_rows
from rtbsim.models.objectives import CrossEntropy, Objective
from rtbsim.models.schedule import Schedule
from rtbsim.models.training_data import Rows

MIN_EPOCH_STEPS = 16
MIN_IMPROVEMENT = 0.5
"""The decrease in total loss, in nats, below which an epoch's gain counts as noise."""
NON_CLICKS_PER_CLICK = 15
_MIN_NON_CLICKS = 4096
_MIN_CALIBRATION_NON_CLICKS = 16_384
_EVALUATION_BATCH_SIZE = 2048
_TORCH_STATE_LOCK = threading.RLock()


@contextlib.contextmanager
def isolate_torch_state(seed: int, device: torch.device) -> Iterator[None]:
    """Run torch on one thread from `seed`, and then restore its generators and thread count.

    Layers draw only from torch's global generator, and sums vary with the thread count.
    """
    gpu_indices = range(torch.cuda.device_count()) if device.type == "cuda" else []
    with _TORCH_STATE_LOCK, torch.random.fork_rng(devices=gpu_indices), torch.enable_grad():
        thread_count = torch.get_num_threads()
        torch.set_num_threads(1)
        torch.default_generator.manual_seed(seed)
        if gpu_indices:
            torch.cuda.manual_seed_all(seed)
        try:
            yield
        finally:
            torch.set_num_threads(thread_count)


class ClickNetwork(nn.Module):
    """An input layer, and a `tower` that maps its output to one click logit a row."""

    def __init__(self, input_layer: InputLayer, tower: nn.Module) -> None:
        super().__init__()
        self.input_layer = input_layer
        self.tower = tower

    def forward(self, features: NetworkInput) -> Tensor:
        """Return the click logit of each row."""
        return self.tower(self.input_layer(features))


def evaluate_network(
    network: nn.Module, forward: Callable[[np.ndarray], Tensor], indices: np.ndarray
) -> np.ndarray:
    """Return `forward(indices)` as float64, with `network` in evaluation mode."""
    network.eval()
    with torch.no_grad():
        batches = [
            forward(indices[start : start + _EVALUATION_BATCH_SIZE]).cpu().numpy()
            for start in range(0, len(indices), _EVALUATION_BATCH_SIZE)
        ]
    outputs = np.concatenate(batches, dtype=float) if batches else np.zeros(0)
    if not np.isfinite(outputs).all():
        raise InputError(
            f"the network's output is not finite on {np.sum(~np.isfinite(outputs))} of "
            f"{len(outputs)} rows: lower `learning_rate`, or remove extreme feature values"
        )
    return outputs


def compute_cross_entropy(log_probability: Tensor, click: Tensor, weight: Tensor) -> Tensor:
    """Return the weighted sum of the cross entropies of `click`, given its log probability."""
    log_probability = log_probability.clamp(max=-1e-7)
    log_complement = torch.log(-torch.expm1(log_probability))
    return -(weight @ (click * log_probability + (1 - click) * log_complement))


@dataclass
class TrainingTask:
    """A network and its training impressions. Every `indices` parameter indexes `rows`.

    is_validation: the mask of the rows that are held out for early stopping.
    offset: the constant added to the network's logits.
    """

    network: ClickNetwork
    features: NetworkInput
    rows: Rows
    is_validation: np.ndarray
    offset: float = 0.0

    @property
    def is_trainable(self) -> bool:
        """Whether the training rows and the validation rows each hold a click."""
        click = self.rows.click
        return bool(click[self.is_validation].any() and click[~self.is_validation].any())

    @property
    def unlabeled_indices(self) -> np.ndarray:
        """The log indices of the rows without a click label that the network also learns from."""
        return np.zeros(0, dtype=int)

    def compute_logits(self, indices: np.ndarray) -> Tensor:
        """Return the click logits of the rows `indices`, without `offset`."""
        return self.network(self.features[indices])

    def compute_loss(self, indices: np.ndarray, batch: Rows, objective: Objective) -> Tensor:
        """Return a scalar whose gradient is that of the weighted loss of `batch`."""
        return self.compute_surrogate_loss(self.compute_logits(indices), batch, objective)

    def compute_surrogate_loss(self, logit: Tensor, batch: Rows, objective: Objective) -> Tensor:
        """Return a function linear in `logit` with the gradient of `objective`, a NumPy loss."""
        values = logit.detach().cpu().double().numpy() + self.offset
        gradient = objective.compute_gradient(values, batch)
        return logit @ self.network.input_layer.to_tensor(batch.weight * gradient)

    def compute_published_losses(
        self, indices: np.ndarray, unlabeled_indices: np.ndarray
    ) -> tuple[Tensor, Tensor]:
        """Return the click loss of a batch, and a scalar with the gradient of its total loss.

        The batch is the impressions `indices` and the log rows `unlabeled_indices`, at their
        logged weights.
        """
        click_loss = self.compute_click_cross_entropy(
            self.compute_logits(indices), self.rows[indices]
        )
        return click_loss, click_loss

    def compute_click_cross_entropy(self, logit: Tensor, batch: Rows) -> Tensor:
        """Return the weighted cross entropy of the clicks of `batch`, given their logits."""
        to_tensor = self.network.input_layer.to_tensor
        log_click = functional.logsigmoid(logit + self.offset) + to_tensor(batch.position).log()
        return compute_cross_entropy(log_click, to_tensor(batch.click), to_tensor(batch.weight))

    def sample_rows(
        self, mask: np.ndarray, min_non_clicks: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, Rows]:
        """Return every click in `mask` and a reweighted sample of its other rows, with indices.

        The sample has `NON_CLICKS_PER_CLICK` rows for each click, and at least `min_non_clicks`.
        More would add little information, and leave most batches without a click.
        """
        is_click = self.rows.click > 0
        weight = self.rows.weight
        clicks = np.flatnonzero(mask & is_click)
        max_count = max(min_non_clicks, NON_CLICKS_PER_CLICK * len(clicks))
        non_clicks, non_click_weight = downsample_rows(
            np.flatnonzero(mask & ~is_click), weight, max_count, rng
        )
        indices = np.concatenate([clicks, non_clicks])
        sample_weight = np.concatenate([weight[clicks], non_click_weight])
        return indices, replace(self.rows[indices], weight=sample_weight)

    def sample_logits(self, rng: np.random.Generator) -> tuple[np.ndarray, Rows]:
        """Return the logits, without `offset`, of a weighted sample of all rows, and the sample."""
        mask = np.ones_like(self.is_validation)
        indices, rows = self.sample_rows(mask, _MIN_CALIBRATION_NON_CLICKS, rng)
        return evaluate_network(self.network, self.compute_logits, indices), rows

    def calibrate_offset(self, rng: np.random.Generator) -> float:
        """Return the offset fitted to all rows, shrunk toward that of the validation rows.

        The estimate from training rows is biased, and that from validation rows is noisy.
        """
        offset = fit_intercept(*self.sample_logits(rng))
        if not self.is_trainable:
            return offset
        indices, validation = self.sample_rows(self.is_validation, _MIN_NON_CLICKS, rng)
        logit = evaluate_network(self.network, self.compute_logits, indices)
        difference = fit_intercept(logit, validation) - offset
        variance = 1 / validation.clicks + 1 / (len(validation) - validation.clicks + 1)
        return offset + difference * max(0.0, 1 - 2 * variance / max(difference**2, 1e-300))


def train_network(
    task: TrainingTask, objective: Objective, schedule: Schedule, rng: np.random.Generator
) -> list[float]:
    """Train with Adamax, restore the best epoch, and return the validation loss from epoch 0 on."""
    if not task.is_trainable:
        return []
    network = task.network
    validation_indices, validation = task.sample_rows(task.is_validation, _MIN_NON_CLICKS, rng)
    min_improvement = MIN_IMPROVEMENT * validation.click_weight

    def compute_validation_loss() -> float:
        logit = evaluate_network(network, task.compute_logits, validation_indices)
        # Cross entropy's offset is refitted after training, so its drift must not count.
        is_cross_entropy = isinstance(objective, CrossEntropy)
        offset = fit_intercept(logit, validation) if is_cross_entropy else task.offset
        return compute_dot(validation.weight, objective.compute_loss(logit + offset, validation))

    optimizer = create_optimizer(network, schedule.learning_rate)

    def train_epoch() -> float:
        for indices, batch in iterate_batches(task, schedule.batch_size, rng):
            optimizer.minimize_loss(task.compute_loss(indices, batch, objective))
        return compute_validation_loss()

    losses = run_epochs(network, train_epoch, compute_validation_loss(), schedule, min_improvement)
    return [loss / float(validation.weight.sum()) for loss in losses]


def run_epochs(
    network: nn.Module,
    train_epoch: Callable[[], float],
    initial_loss: float,
    schedule: Schedule,
    min_improvement: float,
) -> list[float]:
    """Call `train_epoch` until the loss that it returns stops falling, and restore the best epoch.

    Returns `initial_loss`, followed by the loss of each epoch.
    """
    losses = [initial_loss]
    best_epoch = 0
    best_state = copy.deepcopy(network.state_dict())
    for epoch in range(1, schedule.max_epochs + 1):
        network.train()
        losses.append(train_epoch())
        if losses[-1] < losses[best_epoch] - min_improvement:
            best_epoch = epoch
            best_state = copy.deepcopy(network.state_dict())
        elif epoch - best_epoch >= schedule.patience:
            break
    network.load_state_dict(best_state)
    return losses


def iterate_batches(
    task: TrainingTask, batch_size: int, rng: np.random.Generator
) -> Iterator[tuple[np.ndarray, Rows]]:
    """Yield one epoch's indices and batches, weighted so that each batch expects one click."""
    step_count = 0
    while step_count < MIN_EPOCH_STEPS:
        indices, rows = task.sample_rows(~task.is_validation, _MIN_NON_CLICKS, rng)
        # Batch normalisation needs two rows.
        order = np.resize(rng.permutation(len(indices)), max(len(indices), 2))
        batch_count = max(len(indices) // batch_size, 1)
        scale = batch_count / compute_dot(rows.weight, rows.click)
        rows = replace(rows, weight=rows.weight * scale)
        for selection in np.array_split(order, batch_count):
            yield indices[selection], rows[selection]
        step_count += batch_count
