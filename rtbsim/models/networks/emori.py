"""The five networks of Emori et al., "Leveraging Instrumental Variables in Online Advertising
Auctions" (AdKDD 2024). They share one click tower, one training loop and one stopping rule."""

from typing import Unpack, cast

import numpy as np
import polars as pl
import torch

from rtbsim._core.validation import validate_choice, validate_flag, validate_float
from rtbsim.errors import InputError
from rtbsim.models.censoring import read_numeric_column
from rtbsim.models.encoding import Encoder
from rtbsim.models.networks.base import BaseNetworkModel, NetworkSettings
from rtbsim.models.networks.inputs import EMBEDDING_GAIN, FlatInputLayer, NetworkInput
from rtbsim.models.networks.layers import Tower, build_tower
from rtbsim.models.networks.published import PublishedFirstStage, train_as_published
from rtbsim.models.networks.training import (
    ClickNetwork,
    TrainingTask,
    evaluate_network,
    isolate_torch_state,
)
from rtbsim.models.networks.two_stage import (
    BidData,
    FirstStage,
    InstrumentTask,
    JointTask,
    ProductTask,
    TwoStageNetwork,
)
from rtbsim.models.objectives import compute_sigmoid

HIDDEN_SIZES = (256, 256, 256)
FIRST_STAGE_HIDDEN_SIZES = (128,)


class PaperModel(BaseNetworkModel):
    """The base class of the paper's five networks.

    as_published: whether to train as the paper states: on every row in each epoch, with no
        validation split, calibration, pretraining or warm start, until the training loss of the
        clicks stops falling. `losses` then holds that loss. This is slower, and it overfits.
    settings: the parameters of `BaseNetworkModel`.
    """

    def __init__(self, *, as_published: bool = False, **settings: Unpack[NetworkSettings]) -> None:
        super().__init__(**settings)
        self.as_published = validate_flag("as_published", as_published)
        if self.as_published:
            if "hold_back" in settings:
                raise InputError(
                    f"hold_back={settings['hold_back']!r} has no effect with as_published=True, "
                    "which has no validation split"
                )
            self.hold_back = 0.0

    def _build_layers(
        self, encoder: Encoder, hidden_sizes: tuple[int, ...], has_query: bool, has_attention: bool
    ) -> tuple[FlatInputLayer, Tower]:
        """Return an input layer and its tower. With `has_query`, the tower takes one more input."""
        input_layer = FlatInputLayer(encoder, 1.0 if self.as_published else EMBEDDING_GAIN)
        width = input_layer.width + has_query
        return input_layer, build_tower(width, hidden_sizes, has_attention, not self.as_published)

    def _get_warm_start_weights(self, encoder: Encoder, click_count: int) -> dict[str, np.ndarray]:
        return {} if self.as_published else super()._get_warm_start_weights(encoder, click_count)

    def _run_training(
        self, task: TrainingTask, is_cold_start: bool, rng: np.random.Generator
    ) -> list[float]:
        if self.as_published:
            return train_as_published(task, self.schedule, rng)
        return super()._run_training(task, is_cold_start, rng)


class Naive(PaperModel):
    """Features → 256 swish → 256 ReLU → 256 ReLU → pCTR, trained on won rows.

    The parameters are those of `PaperModel`.
    """

    def _build_network(self, encoder: Encoder) -> ClickNetwork:
        layers = self._build_layers(encoder, HIDDEN_SIZES, has_query=False, has_attention=False)
        return ClickNetwork(*layers)


class _TwoStageModel(PaperModel):
    """A network with a first stage, which also learns from lost rows."""

    network: TwoStageNetwork
    task_class: type[JointTask]
    has_pimp_input = False
    has_first_stage_attention = False
    has_second_stage_attention = False

    def win_probability(self, log: pl.DataFrame) -> np.ndarray:
        """Return pIMP, the first stage's probability that each row of `log` wins at its `bid`."""
        first_stage = self.network.first_stage
        bid = self._scale_logged_bids(log)
        features = NetworkInput.from_log(log, cast(Encoder, self.encoder))
        with isolate_torch_state(0, first_stage.base_logit.device):
            logit = evaluate_network(
                first_stage,
                lambda indices: first_stage(features[indices], bid[indices]),
                np.arange(log.height),
            )
        return compute_sigmoid(logit)

    def _scale_logged_bids(self, log: pl.DataFrame) -> np.ndarray:
        bid = read_numeric_column(log, "bid", np.nan)
        if missing_count := np.count_nonzero(np.isnan(bid)):
            raise InputError(
                f"every row needs a `bid`, but {missing_count} of {len(bid)} have none. "
                "A market predicts before it bids: use bid='usual'"
            )
        return self.network.first_stage.scale_bids(bid)

    def _build_network(self, encoder: Encoder) -> ClickNetwork:
        click_layers = self._build_layers(
            encoder, HIDDEN_SIZES, self.has_pimp_input, self.has_second_stage_attention
        )
        first_stage_layers = self._build_layers(
            encoder,
            FIRST_STAGE_HIDDEN_SIZES,
            has_query=True,
            has_attention=self.has_first_stage_attention,
        )
        first_stage_class = PublishedFirstStage if self.as_published else FirstStage
        return TwoStageNetwork(*click_layers, first_stage_class(*first_stage_layers))

    def _extend_task(
        self,
        task: TrainingTask,
        log: pl.DataFrame,
        encoder: Encoder,
        is_cold_start: bool,
        rng: np.random.Generator,
    ) -> TrainingTask:
        joint_task = self.task_class(task, BidData.from_log(log, encoder), rng)
        if is_cold_start:
            joint_task.network.first_stage.fit_constants(joint_task.bids)
        if is_cold_start and not self.as_published:
            joint_task.pretrain_first_stage(self.schedule)
        return joint_task


class UBIPS(_TwoStageModel):
    """Fits pIMP × pCTR to the click on all rows. pCTR is `Naive`'s tower, with no bid as input.

    The parameters are those of `PaperModel`.
    """

    task_class = ProductTask


class IVBS(_TwoStageModel):
    """IV-BS: (features, bid) → 128 swish → pIMP, then `Naive`'s tower on (features, pIMP).

    It trains on the logged bids, but a market needs the pCTR before there is a bid.

    bid: the bid that `predict` passes to the first stage. It may be changed after a fit.
        "usual": the expected winning bid, from a linear regression on the input layer. It depends
            on the features alone, and keeps the tower's inputs within the training distribution.
        "logged": the row's own `bid`, for offline evaluation.
        "certain": a bid that always wins, so pIMP = 1, as for an ad shown at random.
        A number: that bid, in score units, for every row.
    as_published, settings: the parameters of `PaperModel`.
    """

    task_class = InstrumentTask
    has_pimp_input = True

    def __init__(
        self,
        *,
        bid: str | float = "usual",
        as_published: bool = False,
        **settings: Unpack[NetworkSettings],
    ) -> None:
        super().__init__(as_published=as_published, **settings)
        self.bid = _validate_bid(bid)
        self._bid_coefficients = np.zeros(0)
        self._bid_range = (0.0, 0.0)

    @property
    def needs_logged_bid(self) -> bool:
        """Whether `predict` reads each row's `bid`."""
        return self.bid == "logged"

    def _finish_fit(self, task: TrainingTask) -> None:
        """Regress the winning bids on the first stage's input layer."""
        bids = cast(JointTask, task).bids
        first_stage = cast(JointTask, task).network.first_stage
        indices = np.flatnonzero(bids.won & bids.is_auctioned)
        self._bid_coefficients = np.zeros(first_stage.input_layer.width + 1)
        self._bid_range = (0.0, 0.0)
        if len(indices):
            bid = first_stage.scale_bids(bids.bid[indices])
            sqrt_weight = np.sqrt(bids.weight[indices])
            regressors = _compute_regressors(first_stage, bids.features[indices])
            result = torch.linalg.lstsq(
                torch.from_numpy(sqrt_weight[:, None] * regressors),
                torch.from_numpy(sqrt_weight * bid),
                driver="gelsd",
            )
            self._bid_coefficients = result.solution.numpy().copy()
            self._bid_range = (float(bid.min()), float(bid.max()))

    def _compute_logits(self, features: NetworkInput, log: pl.DataFrame) -> np.ndarray:
        network = self.network
        setting = _validate_bid(self.bid)
        if setting == "usual":
            regressors = _compute_regressors(network.first_stage, features)
            bid = np.clip((regressors * self._bid_coefficients).sum(axis=1), *self._bid_range)
        elif setting == "logged":
            bid = self._scale_logged_bids(log)
        elif setting != "certain":
            bid = network.first_stage.scale_bids(np.full(log.height, setting))

        def compute_batch_logits(indices: np.ndarray) -> torch.Tensor:
            batch = features[indices]
            if setting == "certain":
                pimp = network.input_layer.to_tensor(np.ones(len(indices)))
            else:
                pimp = torch.sigmoid(network.first_stage(batch, bid[indices]))
            return network.compute_click_logits(batch, pimp)

        return evaluate_network(network, compute_batch_logits, np.arange(log.height))


class IVFS(IVBS):
    """IV-FS: `IVBS` whose first stage attends to its inputs, with the bid as the query.

    The parameters are those of `IVBS`.
    """

    has_first_stage_attention = True


class IVSSFS(IVFS):
    """IV-SSFS: `IVFS` whose click tower also attends to its inputs, with pIMP as the query.

    The parameters are those of `IVBS`.
    """

    has_second_stage_attention = True


def _validate_bid(bid: str | float) -> str | float:
    if isinstance(bid, str):
        return validate_choice("bid, unless a number,", bid, "usual", "logged", "certain")
    return validate_float("bid", bid)


def _compute_regressors(first_stage: FirstStage, features: NetworkInput) -> np.ndarray:
    """Return the output of the input layer, followed by a column of ones."""
    with torch.no_grad():
        inputs = first_stage.input_layer(features).cpu().numpy()
    return np.column_stack([inputs, np.ones(len(features))])
