"""Offline evaluation: fit models on one part of a log, and bid on the rest."""

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import polars as pl

from rtbsim import models as built_in_models
from rtbsim import pacing, strategies
from rtbsim._core import randomness
from rtbsim._core.validation import validate_float, validate_integer
from rtbsim.auction import get_pricing_rule
from rtbsim.columns import feature_names
from rtbsim.config.bidder import Bidder
from rtbsim.errors import InputError
from rtbsim.logs.formats.detection import LogSource
from rtbsim.market import Market
from rtbsim.models.protocol import CTRModel, fit_model, get_model_capabilities, validate_model
from rtbsim.pacing.protocol import Pacer
from rtbsim.results.result import Reportable, Result
from rtbsim.stats.estimation import Bootstrap
from rtbsim.studies.offline import log_split, replay_metrics
from rtbsim.studies.offline.log_split import LogStatistics
from rtbsim.studies.replication.run_warnings import (
    format_with_warnings,
    issue_warnings,
    suppress_run_warnings,
)
from rtbsim.traffic import LogTraffic
from rtbsim.traffic.sampling import SAMPLE_ROWS, sample_log

type Models = CTRModel | str | Sequence[CTRModel | str] | Mapping[str, CTRModel | str]

_PERIOD_COUNT = 200
_PACER_UPDATE_COUNT = 1000
_IMPUTATION_COLUMNS = ("imputed_spend_share", "imputed_click_share", "bids_past_log")
_MODEL_NAMES = (
    "CE",
    "SE",
    "EU",
    "RR",
    "IV",
    "Recommended",
    "Logged",
    "Naive",
    "IVBS",
    "IVFS",
    "IVSSFS",
    "UBIPS",
)


@dataclass(eq=False, repr=False)
class Replay(Reportable):
    """The result of `replay`.

    summary: one row of metrics per model.
    intervals: one row per model and metric.
    differences: the paired difference of each model from `baseline`. The intervals of one metric
        hold simultaneously.
    bootstrap: the summary of each resample of the log.
    results: each model's run.
    value, budget: the click value and the budget that every model had.
    train, test: weighted samples of the two parts of the log.
    facts: the `rows`, `clicks` and `spend` of the parts "train" and "test".
    warnings: properties of the log that bias the result.
    """

    summary: pl.DataFrame
    intervals: pl.DataFrame
    differences: pl.DataFrame
    baseline: str
    bootstrap: Bootstrap
    results: dict[str, Result]
    value: float
    budget: float
    train: pl.DataFrame
    test: pl.DataFrame
    facts: dict[str, LogStatistics]
    warnings: list[str]

    @property
    def models(self) -> dict[str, CTRModel]:
        """The models by name, as fitted on the training part."""
        return {name: result.models[name] for name, result in self.results.items()}

    def __repr__(self) -> str:
        title = f"Replay(value={self.value:.4g}, budget={self.budget:.4g})"
        return format_with_warnings(f"{title}\n{self.summary}", self.warnings)


def replay(
    log: LogSource,
    models: Models | None = None,
    *,
    train: LogSource | None = None,
    train_share: float | None = None,
    value: float | None = None,
    budget: float | None = None,
    budget_share: float | None = None,
    win_ties: bool = False,
    seed: int = 0,
    sample_rows: int = SAMPLE_ROWS,
    progress: Callable[[float], object] | None = None,
    **reading: Any,
) -> Replay:
    """Fit each model on the first `train_share` of `log`, or on `train`, and replay it on the rest.

    Each model bids value × pCTR as the only bidder, with the same budget and `pacing.Dual`, which
    knows only the spend so far and the number of remaining rows. A model with its own `budget` bids
    at the `bid_scale` that it found in training. One row arrives per second, whatever its time.

    log, train: paths or frames.
    models: a list of models or built-in names, or a dict by name. By default CE, SE, EU, RR, a
        constant, and the log's own pCTR if it has one.
    train_share: without `train`, the fraction of the rows to train on; by default 2/3.
    value: the value of a click; by default the training part's cost per click.
    budget: an amount, or `math.inf` for no budget.
    budget_share: the budget as a fraction of the replayed rows' logged cost; by default a half.
    win_ties: whether a bid equal to the logged price wins.
    seed: the seed of imputation, networks and the bootstrap.
    sample_rows: fitting, AUC and RMSE use at most about this many rows each of clicks, other wins
        and lost bids.
    progress: a function that is called with the completed fraction.
    reading: the options of `read_log`, for both `log` and `train`.
    """
    if budget is not None and budget_share is not None:
        raise InputError(f"give budget={budget!r} or budget_share={budget_share!r}, not both")
    if train is not None and train_share is not None:
        raise InputError(f"train_share={train_share!r} has no effect with train: give one of them")
    budget_share = validate_float("budget_share", 0.5 if budget_share is None else budget_share)
    seed = validate_integer("seed", seed)
    sample_rows = validate_integer("sample_rows", sample_rows, 100)
    value = None if value is None else validate_float("value", value)
    budget = budget if budget in (None, math.inf) else validate_float("budget", budget)
    models_by_name = None if models is None else _resolve_models(models)

    train_share = 2 / 3 if train_share is None else train_share
    train_log, test_log = log_split.split_log(log, train, train_share, reading)
    train_statistics = log_split.compute_log_statistics(train_log)
    test_statistics = log_split.compute_log_statistics(test_log)
    if not train_statistics["clicks"]:
        raise InputError(
            f"the {train_statistics['rows']:,} training rows have no clicks to learn from: "
            "use a longer log, or train on more of it"
        )
    if value is None:
        value = train_statistics["spend"] / train_statistics["weighted_clicks"]
    if budget is None:
        budget = budget_share * test_statistics["spend"]
    train_sample = sample_log(train_log, sample_rows).with_columns(
        click_value=pl.lit(value, pl.Float64)
    )
    test_sample = sample_log(test_log, sample_rows)
    traffic = LogTraffic(test_log, win_ties)
    log_split.validate_single_pricing(traffic)
    models_by_name = models_by_name or _create_default_models(
        train_sample, train_statistics, test_statistics
    )

    results = {}
    for index, (name, model) in enumerate(models_by_name.items()):
        fitted_model = _fit_copy(name, model, train_sample, seed)
        market = _create_market(traffic, name, fitted_model, train_sample, value, budget)

        def report_progress(run_fraction: float, completed_count: int = index) -> None:
            if progress:
                progress((completed_count + run_fraction) / len(models_by_name))

        with suppress_run_warnings():
            results[name] = market.run(seed, progress=report_progress)
        report_progress(1.0)

    click_weight = train_statistics["weighted_clicks"] / train_statistics["clicks"]
    summary, bootstrap = replay_metrics.score_models(
        results, test_sample, value, click_weight, seed
    )
    baseline = "CE" if "CE" in results else next(iter(results))
    intervals, differences = replay_metrics.compute_intervals(summary, bootstrap, baseline)
    runs = pl.concat(result.summary for result in results.values())
    summary = summary.hstack(runs.select(name for name in _IMPUTATION_COLUMNS if name in runs))
    log_warnings = log_split.collect_log_warnings(train_statistics, test_statistics, traffic)
    run_warnings = [warning for result in results.values() for warning in result.warnings]
    warnings = list(dict.fromkeys([*log_warnings, *run_warnings]))
    issue_warnings(warnings)
    return Replay(
        summary=summary,
        intervals=intervals,
        differences=differences,
        baseline=baseline,
        bootstrap=bootstrap,
        results=results,
        value=value,
        budget=budget,
        train=train_sample,
        test=test_sample,
        facts={"train": train_statistics, "test": test_statistics},
        warnings=warnings,
    )


def _resolve_models(models: Models) -> dict[str, CTRModel]:
    """Return `models` by name. Those in a list are named after their classes."""
    if isinstance(models, Mapping):
        pairs = [(name, _resolve_model(model)) for name, model in models.items()]
    else:
        is_list = isinstance(models, Sequence) and not isinstance(models, str)
        entries = cast("Sequence[CTRModel | str]", models if is_list else [models])
        pairs = [(type(model).__name__, model) for model in map(_resolve_model, entries)]
    if not pairs or len(dict(pairs)) < len(pairs):
        raise InputError(
            f"models must list at least one model, each once, not {[name for name, _ in pairs]}: "
            "use a dict to name models of the same class"
        )
    for name, model in pairs:
        validate_model(f"model {name!r}", model)
        if isinstance(model, built_in_models.Oracle):
            raise InputError(f"model {name!r} is an Oracle, but a log has no true CTR")
    return dict(pairs)


def _resolve_model(model: CTRModel | str) -> CTRModel:
    """Return `model`, or the built-in model of that name with its default settings."""
    if not isinstance(model, str):
        return model
    for name in _MODEL_NAMES:
        if name.lower() == model.lower():
            return getattr(built_in_models, name)()
    raise InputError(f"there is no model {model!r}: choose from {', '.join(_MODEL_NAMES)}")


def _create_default_models(
    train_sample: pl.DataFrame, train_statistics: LogStatistics, test_statistics: LogStatistics
) -> dict[str, CTRModel]:
    models: list[CTRModel | str] = ["CE", "SE", "EU", "RR"]
    if feature_names(train_sample):
        models.append(built_in_models.Constant(log_split.compute_mean_ctr(train_statistics)))
    if test_statistics["has_pctr"]:
        models.append("Logged")
    return _resolve_models(models)


def _fit_copy(name: str, model: CTRModel, train: pl.DataFrame, seed: int) -> CTRModel:
    model = copy.deepcopy(model)
    capabilities = get_model_capabilities(model)
    if capabilities.reseed is not None:
        capabilities.reseed(int(randomness.derive_key(seed, "model", name)) >> 33)
    try:
        return fit_model(model, train) if capabilities.learns else model
    except InputError as error:
        raise InputError(f"model {name!r}: {error}") from error


@dataclass(frozen=True)
class _ConstantPacer:
    interval: float
    multiplier: float

    def update(self, status: pacing.Status) -> float:
        """Return the fixed multiplier."""
        return self.multiplier


def _create_market(
    traffic: LogTraffic,
    name: str,
    model: CTRModel,
    train: pl.DataFrame,
    value: float,
    budget: float,
) -> Market:
    duration = traffic.span or 1.0
    has_budget = budget < math.inf
    pacer: Pacer | None = None
    if (bid_scale := get_model_capabilities(model).bid_scale) is not None:
        pacer = _ConstantPacer(duration, bid_scale)
    elif has_budget:
        pacer = pacing.Dual(math.ceil(duration / _PACER_UPDATE_COUNT))
    strategy: strategies.Strategy = strategies.Truthful()
    if get_pricing_rule(traffic.pricing).pays_own_bid:  # a truthful bid would make no profit
        strategy = shading = strategies.Shading(explore=0)
        pctr = replay_metrics.predict_sampled_rows(name, model, train)
        shading.learn(train.with_columns(pctr=pctr), 0.0)
    bidder = Bidder(
        name, model, value, strategy, pacer, budget if has_budget else None, retrain_every=None
    )
    report_interval = math.ceil(duration / _PERIOD_COUNT)
    return Market(traffic, [bidder], report_every=report_interval, allow_unused=True)
