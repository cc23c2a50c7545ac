"""Score pCTR models on slices of a test set, as Emori et al. (AdKDD 2024) do."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from rtbsim import models
from rtbsim._core.validation import validate_choice
from rtbsim.errors import InputError
from rtbsim.results.result import Reportable
from rtbsim.stats.intervals import summarise
from rtbsim.stats.seeds import replication_seeds
from rtbsim.studies.offline.replay_metrics import compute_test_weights
from rtbsim.studies.runner import Runner

NETWORKS = {
    "Naive": "Naive",
    "IV-BS": "IVBS",
    "IV-FS": "IVFS",
    "IV-SSFS": "IVSSFS",
    "UBIPS": "UBIPS",
}
"""The paper's name for each network, and the name of its class in `models`."""
BASELINE = "Naive"
METRICS = ("log_loss", "auc", "relative_log_loss", "relative_auc", "calibration")


def network_predictions(
    log: pl.DataFrame, test: pl.DataFrame, names: Sequence[str] = tuple(NETWORKS), **settings: Any
) -> dict[str, np.ndarray]:
    """Fit each network on `log`, and return its pCTR for the rows of `test`.

    names: keys of `NETWORKS`.
    settings: keyword arguments for every network.

    The paper does not say which bid a randomly shown ad has, so IV-BS predicts with each option:
    the usual bid, a bid that is certain to win and, if `test` has a `bid` column, the row's own.
    """
    predictions = {}
    for name in names:
        cls = getattr(models, NETWORKS[validate_choice("each of names", name, *NETWORKS)])
        model = cls(**settings).fit(log)
        predictions[name] = model.predict(test)
        if name == "IV-BS":
            for bid in ["certain", "logged"] if "bid" in test.columns else ["certain"]:
                model.bid = bid
                predictions[f"IV-BS, {bid} bid"] = model.predict(test)
    return predictions


def lowest(values: ArrayLike, step: int) -> dict[int, np.ndarray]:
    """Return a mask of the `values` up to each percentile `step`, 2 × `step`, ... 100."""
    numbers = np.asarray(values, dtype=float)
    return {
        percent: numbers <= np.percentile(numbers, percent) for percent in range(step, 101, step)
    }


def outermost(values: ArrayLike, step: int = 10) -> dict[int, np.ndarray]:
    """Return a mask of the most extreme `step`, 2 × `step`, ... 100 percent of `values`.

    Half of each slice comes from either tail.
    """
    numbers = np.asarray(values, dtype=float)
    masks = {}
    for percent in range(step, 101, step):
        low, high = np.percentile(numbers, [percent / 2, 100 - percent / 2])
        masks[percent] = (numbers <= low) | (numbers >= high)
    return masks


def slice_scores(
    test: pl.DataFrame, predictions: Mapping[str, np.ndarray], slices: Mapping[int, np.ndarray]
) -> pl.DataFrame:
    """Return a row of `METRICS` for each model and `quantile`.

    test: rows with `click`, which may be the true CTR to remove click noise. A test set of
        exploration wins is weighted by the inverse of its `propensity`.
    predictions: the pCTR of each row, by model name. They must include "Naive".
    slices: a mask of rows by quantile, as from `lowest` or `outermost`.

    The relative scores are the paper's: the gain over Naive in percent, with AUC counted from ½.
    `calibration` is mean pCTR over mean click.
    """
    if BASELINE not in predictions:
        raise InputError(
            f"predictions must include {BASELINE!r}, the baseline of the relative scores, but "
            f"has only {list(predictions)}"
        )
    click = test["click"].cast(pl.Float64).to_numpy()
    weight = compute_test_weights(test)
    rows = [
        (name, quantile, *_score_slice(click[mask], pctr[mask], weight[mask]))
        for name, pctr in predictions.items()
        for quantile, mask in slices.items()
    ]
    scores = pl.DataFrame(
        rows, ["model", "quantile", "log_loss", "auc", "calibration"], orient="row"
    )
    return scores.with_columns(
        relative_log_loss=100 * (1 - _divide_by_baseline(pl.col("log_loss"))),
        relative_auc=100 * (_divide_by_baseline(pl.col("auc") - 0.5) - 1),
    )


def _score_slice(
    click: np.ndarray, pctr: np.ndarray, weight: np.ndarray
) -> tuple[float, float, float]:
    calibration = float(weight @ pctr / (weight @ click)) if click.any() else np.nan
    return models.log_loss(click, pctr, weight), models.auc(click, pctr, weight), calibration


def _divide_by_baseline(score: pl.Expr) -> pl.Expr:
    return score / score.filter(pl.col("model") == BASELINE).first().over("quantile")


@dataclass(eq=False)
class Accuracy(Reportable):
    """Replicated scores of pCTR models.

    title: the title of the report.
    slicing: a description of the quantity whose quantiles define the slices.
    rows: the `slice_scores` of each replication.
    """

    title: str
    slicing: str
    rows: pl.DataFrame

    @classmethod
    def replicate(
        cls,
        title: str,
        slicing: str,
        play: Callable[[int], pl.DataFrame],
        runner: Runner,
        seed: int,
        replications: int,
    ) -> Accuracy:
        """Call `play` through `runner` on `replications` seeds derived from `seed`.

        title, slicing: as in the class.
        play: a function from a seed to the `slice_scores` of one replication.
        """
        scores = runner.map(play, replication_seeds(seed, replications))
        rows = (frame.with_columns(replication=index) for index, frame in enumerate(scores))
        return cls(title, slicing, pl.concat(rows))

    @property
    def summary(self) -> pl.DataFrame:
        """The mean and its 95% interval, for each model, quantile and metric."""
        return summarise(self.rows, ["model", "quantile"], METRICS)
