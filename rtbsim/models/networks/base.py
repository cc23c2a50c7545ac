"""The base class of the networks: settings, seeds, warm starts, and weights as NumPy arrays."""

from dataclasses import replace
from functools import cached_property
from typing import Self, TypedDict

import numpy as np
import polars as pl
import torch

from rtbsim._core.validation import validate_float, validate_integer
from rtbsim.errors import InputError
from rtbsim.models.encoding import Encoder, match_feature_types
from rtbsim.models.fitting import fit_intercept
from rtbsim.models.networks.inputs import (
    EMBEDDING_SUFFIX,
    NetworkInput,
    fit_encoder,
    remap_embedding,
)
from rtbsim.models.networks.sampling import select_validation_rows
from rtbsim.models.networks.training import (
    ClickNetwork,
    TrainingTask,
    evaluate_network,
    isolate_torch_state,
    train_network,
)
from rtbsim.models.objectives import CrossEntropy, Objective, compute_sigmoid, normalize_objective
from rtbsim.models.price_model import LandscapeType
from rtbsim.models.schedule import Schedule
from rtbsim.models.training_data import refuse_unused_value, select_training_rows

REFIT_PATIENCE = 2


class CommonSettings(TypedDict, total=False):
    """The parameters of `BaseNetworkModel` whose defaults all networks share."""

    batch_size: int
    max_epochs: int
    patience: int
    hold_back: float
    device: str | None
    seed: int
    prior: float
    min_clicks: int


class NetworkSettings(CommonSettings, total=False):
    """All parameters of `BaseNetworkModel`."""

    learning_rate: float


class BaseNetworkModel:
    """A torch pCTR model, trained with Adamax on click = position × pCTR.

    Training keeps the epoch with the lowest validation loss; `losses` holds that curve. A refit
    starts from the last fit, unless the features have changed or the clicks have doubled or halved.

    learning_rate: Adamax's learning rate.
    batch_size: the impressions in one step.
    max_epochs: the maximum number of epochs.
    patience: the number of epochs without improvement after which training stops.
    hold_back: the fraction of impressions used for validation.
    device: "cpu", "cuda" or "cuda:N". A GPU is used only on request; None is "cpu".
    seed: seeds the initial weights, the validation split and the batches.
    prior: the pCTR before any fit.
    min_clicks: a market does not fit on fewer clicks.
    """

    uses_weights = True
    objective: Objective = CrossEntropy()
    value: float | None = None
    landscape: LandscapeType = "marginal"
    max_noise: float | None = None

    def __init__(
        self,
        *,
        learning_rate: float = 0.001,
        batch_size: int = 256,
        max_epochs: int = 100,
        patience: int = 5,
        hold_back: float = 0.2,
        device: str | None = "cpu",
        seed: int = 0,
        prior: float = 0.002,
        min_clicks: int = 20,
    ) -> None:
        self.schedule = Schedule(
            validate_float("learning_rate", learning_rate, 1e-12),
            validate_integer("batch_size", batch_size, 2),
            validate_integer("max_epochs", max_epochs, 1),
            validate_integer("patience", patience, 1),
        )
        self.hold_back = validate_float("hold_back", hold_back, 0.01, 0.9)
        self.device = str(_resolve_device("cpu" if device is None else device))
        self.prior = validate_float("prior", prior, 1e-12, 1 - 1e-12)
        self.min_clicks = validate_integer("min_clicks", min_clicks, 1)
        self._base_seed = validate_integer("seed", seed)
        self.reseed(0)
        self.encoder: Encoder | None = None
        self.weights: dict[str, np.ndarray] = {}
        self.offset = 0.0
        self.clicks = 0
        self.losses: list[float] = []
        self._click_count_at_cold_start = 0
        self._split_seed = 0

    def __repr__(self) -> str:
        return f"{type(self).__name__}({f'fitted on {self.clicks} clicks' if self.fitted else ''})"

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "network"}

    @property
    def fitted(self) -> bool:
        """Whether `fit` has succeeded."""
        return self.encoder is not None

    @cached_property
    def network(self) -> ClickNetwork:
        """The fitted torch module, on its device."""
        if self.encoder is None:
            raise InputError(f"{self!r} has no network until it is fitted")
        with isolate_torch_state(0, _resolve_device(self.device)):
            return self._load_network(self.encoder, self.weights)

    def reseed(self, seed: int) -> None:
        """Seed later fits with `seed`, combined with the constructor's. The last fit is kept."""
        self.seed = validate_integer("seed", seed) ^ self._base_seed
        self._fit_count = 0

    def restore_network(self) -> None:
        """Rebuild the torch module of a loaded model, on the CPU if its own device is absent.

        Raises `InputError` if the module does not match the weights.
        """
        if self.device not in _list_devices():
            self.device = "cpu"
        if self.encoder is not None:
            with isolate_torch_state(0, _resolve_device(self.device)):
                self.network = self._load_network(self.encoder, self.weights)

    def fit(self, log: pl.DataFrame) -> Self:
        """Train on the bid log `log`. An error leaves the model unchanged."""
        log = match_feature_types(log, self.encoder)
        impressions, rows = select_training_rows(log, self.value, landscape=self.landscape)
        if not self.fitted:
            refuse_unused_value(rows, self.value)
        encoder = fit_encoder(impressions)
        if not (encoder.numeric_features or encoder.categories):
            raise InputError("the log has no features for a network to learn from; use models.CE")
        initial_weights = self._get_warm_start_weights(encoder, rows.clicks)
        is_cold_start = not initial_weights
        seeds = np.random.SeedSequence([self.seed, self._fit_count]).generate_state(4).tolist()
        split_seed = seeds[0] if is_cold_start else self._split_seed
        with isolate_torch_state(seeds[1], _resolve_device(self.device)):
            network = self._load_network(encoder, initial_weights)
            is_validation = select_validation_rows(impressions, self.hold_back, split_seed)
            features = NetworkInput.from_log(impressions, encoder)
            task = TrainingTask(network, features, rows, is_validation, self.offset)
            task_rng, training_rng = map(np.random.default_rng, seeds[2:])
            task = self._extend_task(task, log, encoder, is_cold_start, task_rng)
            self.losses = self._run_training(task, is_cold_start, training_rng)
            self._finish_fit(task)
        self.weights = {
            name: tensor.cpu().numpy().copy() for name, tensor in network.state_dict().items()
        }
        self.encoder = encoder
        self.network = network
        self.offset = task.offset
        self.clicks = rows.clicks
        if is_cold_start:
            self._click_count_at_cold_start = rows.clicks
        self._split_seed = split_seed
        self._fit_count += 1
        return self

    def predict(self, log: pl.DataFrame) -> np.ndarray:
        """Return the CTR at position effect 1 for each row of `log`."""
        if self.encoder is None:
            return np.full(log.height, self.prior)
        with isolate_torch_state(0, _resolve_device(self.device)):
            logit = self._compute_logits(NetworkInput.from_log(log, self.encoder), log)
        return compute_sigmoid(logit + self.offset)

    def _build_network(self, encoder: Encoder) -> ClickNetwork:
        """Return an untrained network."""
        raise NotImplementedError

    def _extend_task(
        self,
        task: TrainingTask,
        log: pl.DataFrame,
        encoder: Encoder,
        is_cold_start: bool,
        rng: np.random.Generator,
    ) -> TrainingTask:
        """Return `task` with any further targets that the network learns from `log`."""
        return task

    def _finish_fit(self, task: TrainingTask) -> None:
        """Fit any parameters that depend on the trained network."""

    def _compute_logits(self, features: NetworkInput, log: pl.DataFrame) -> np.ndarray:
        network = self.network
        return evaluate_network(
            network, lambda indices: network(features[indices]), np.arange(log.height)
        )

    def _load_network(self, encoder: Encoder, weights: dict[str, np.ndarray]) -> ClickNetwork:
        network = self._build_network(encoder).float()
        if weights:
            try:
                network.load_state_dict(
                    {name: torch.tensor(values) for name, values in weights.items()}
                )
            except RuntimeError as error:
                raise InputError(f"the module does not fit the learnt weights: {error}") from error
        return network.to(_resolve_device(self.device))

    def _get_warm_start_weights(self, encoder: Encoder, click_count: int) -> dict[str, np.ndarray]:
        """Return the initial weights: none for a cold start, which discards a poor early fit."""
        previous = self.encoder
        if previous is None or not encoder.has_same_features(previous):
            return {}
        cold_start_count = self._click_count_at_cold_start
        if not cold_start_count / 2 < click_count < 2 * cold_start_count:
            return {}
        return {
            name: remap_embedding(values, previous, encoder)
            if name.endswith(EMBEDDING_SUFFIX)
            else values
            for name, values in self.weights.items()
        }

    def _run_training(
        self, task: TrainingTask, is_cold_start: bool, rng: np.random.Generator
    ) -> list[float]:
        schedule = self.schedule
        if is_cold_start:
            task.offset = fit_intercept(*task.sample_logits(rng))
        else:
            schedule = replace(schedule, patience=min(schedule.patience, REFIT_PATIENCE))
        is_cross_entropy = isinstance(self.objective, CrossEntropy)
        losses = []
        # The other losses are not convex, and stall unless the bids start near the prices.
        if is_cold_start or is_cross_entropy:
            losses = train_network(task, CrossEntropy(), schedule, rng)
            task.offset = task.calibrate_offset(rng)
        if not is_cross_entropy:
            logit, rows = task.sample_logits(rng)
            objective = normalize_objective(
                self.objective, logit + task.offset, rows, self.max_noise
            )
            losses = train_network(task, objective, schedule, rng)
        return losses


def _list_devices() -> list[str]:
    gpu_count = torch.cuda.device_count()
    return ["cpu", *["cuda"] * bool(gpu_count), *(f"cuda:{index}" for index in range(gpu_count))]


def _resolve_device(name: str) -> torch.device:
    if name != "cpu" and str(name) not in (choices := _list_devices()):
        raise InputError(f"device must be one of {choices} on this machine, not {name!r}")
    return torch.device(name)
