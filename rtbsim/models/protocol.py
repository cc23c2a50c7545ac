"""The contract of a pCTR model. No other module reads a model's optional attributes."""

import functools
import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np
import polars as pl
from numpy.typing import ArrayLike

from rtbsim._core.validation import validate_float
from rtbsim.errors import InputError
from rtbsim.models.array_log import Log, convert_to_frame
from rtbsim.models.control_function import BidCTRFunction
from rtbsim.models.resampling import sample_evenly

DEFAULT_PRIOR = 0.002
DEFAULT_MIN_CLICKS = 20

# The methods that receive a market's log, or pass it to each other.
_LOG_METHOD_NAMES = ("fit", "predict", "compute_logits", "bid_ctr", "prepare_bid_ctr")
# A list, and not an attribute of each function, which `functools.wraps` would copy to a wrapper.
_ARRAY_LOG_FUNCTIONS: list[object] = []


@runtime_checkable
class CTRModel(Protocol):
    """The required methods of a pCTR model. `ModelCapabilities` lists the optional members."""

    def fit(self, log: pl.DataFrame, /) -> object:
        """Learn from the bid log `log`, in place or by returning a new model."""

    def predict(self, log: pl.DataFrame, /) -> ArrayLike:
        """Return the CTR at position effect 1 for each row of `log`."""


@dataclass(frozen=True, slots=True)
class ModelCapabilities:
    """A model's optional members at one time. A fit may change them.

    Each field holds the model's member of the same name, unless stated otherwise.

    learns: False if the model is never fitted.
    uses_weights: True if `fit` weights rows by `weight`. Otherwise it gets an even sample.
    fitted: whether the model can predict. None if undeclared: a market then infers it.
    prior: the pCTR at the beginning of a cold start. None if undeclared.
    min_clicks: the minimum number of clicks in a log on which a market fits the model.
    click_count: the model's `clicks`, the number of clicks in its last fit.
    wants_jitter: whether bids should be jittered. None if undeclared.
    weak: True if the model's instrument is too weak to correct for selection.
    budget: the spend limit on a training log, which a market refuses. None if undeclared.
    needs_logged_bid: True if `predict` reads each row's `bid`, which a market does not yet have.
    bid_scale: the bid multiplier that the model fitted for its `budget`. None without a budget.
    reseed: sets the seed of later fits.
    bid_ctr: returns the CTR to bid on, where that differs from `predict`.
    linear: returns the intercept and slopes of a logistic model equal to `predict`, or None.
    accepts_array_log: True if `fit`, `predict` and `bid_ctr` are a built-in's own, which give the
        same result for an `ArrayLog` as for a frame. It is derived, and cannot be declared.
    reads_prices: False if `accepts_array_log`, and `fit` reads only the features, `click`, `weight`
        and `position` of the rows that `won`.
    prepare_bid_ctr: if `accepts_array_log`, returns a log's `bid_ctr` as a function of click value.
    """

    learns: bool
    uses_weights: bool
    fitted: bool | None
    prior: float | None
    min_clicks: float
    click_count: int
    wants_jitter: bool | None
    weak: bool
    budget: float | None
    needs_logged_bid: bool
    bid_scale: float | None
    reseed: Callable[[int], object] | None
    bid_ctr: Callable[[pl.DataFrame], ArrayLike] | None
    linear: Callable[[Sequence[str], str | None], np.ndarray | None] | None
    accepts_array_log: bool
    reads_prices: bool
    prepare_bid_ctr: Callable[[Log], BidCTRFunction] | None


def get_model_capabilities(model: object) -> ModelCapabilities:
    """Read the optional members of `model`.

    A model may use the names `prior`, `clicks`, `weak`, `budget` and `linear` for other purposes,
    so they count only with the documented type.
    """
    prior = getattr(model, "prior", None)
    click_count = getattr(model, "clicks", 0)
    budget = getattr(model, "budget", None)
    is_built_in = declares_weights(model) and _has_only_array_log_methods(model)
    return ModelCapabilities(
        learns=bool(getattr(model, "learns", True)),
        uses_weights=declares_weights(model),
        fitted=_get_flag(model, "fitted"),
        prior=float(prior) if isinstance(prior, Real) and 0 < float(prior) <= 1 else None,
        min_clicks=validate_float("min_clicks", getattr(model, "min_clicks", DEFAULT_MIN_CLICKS)),
        click_count=int(click_count) if isinstance(click_count, Integral) else 0,
        wants_jitter=_get_flag(model, "wants_jitter"),
        weak=getattr(model, "weak", False) is True,
        budget=float(budget) if isinstance(budget, Real) else None,
        needs_logged_bid=getattr(model, "needs_logged_bid", False) is True,
        bid_scale=None if budget is None else getattr(model, "bid_scale", None),
        reseed=_get_method(model, "reseed"),
        bid_ctr=_get_method(model, "bid_ctr"),
        linear=_get_linear_method(model),
        accepts_array_log=is_built_in,
        reads_prices=not is_built_in or bool(getattr(model, "reads_prices", True)),
        prepare_bid_ctr=_get_method(model, "prepare_bid_ctr") if is_built_in else None,
    )


def accepts_array_log[Function](function: Function) -> Function:
    """Register a built-in model's method as one that takes an `ArrayLog` in place of a frame."""
    _ARRAY_LOG_FUNCTIONS.append(function)
    return function


def declares_weights(component: object) -> bool:
    """Return whether a model, strategy or pacer declares `uses_weights`."""
    return bool(getattr(component, "uses_weights", False))


def validate_model(owner: str, model: object) -> None:
    """Raise an `InputError` that names `owner` unless `model` is a `CTRModel`."""
    if isinstance(model, type):
        raise InputError(f"{owner} is the class {model.__name__}: call it, as {model.__name__}()")
    if hasattr(model, "predict_proba"):
        raise InputError(f"{owner} is a classifier: wrap it, as models.Classifier(...)")
    if not (_get_method(model, "fit") and _get_method(model, "predict")):
        raise InputError(f"{owner} needs the methods fit(log) and predict(log): got {model!r:.60}")


def fit_model(model: CTRModel, log: Log) -> CTRModel:
    """Fit `model` on `log`, sampled evenly unless the model declares `uses_weights`.

    Returns the model that `fit` returned, or `model` itself if `fit` returned anything else.
    """
    if not declares_weights(model):
        log = sample_evenly(convert_to_frame(log))
    elif not _has_only_array_log_methods(model):
        log = convert_to_frame(log)
    returned = model.fit(cast(pl.DataFrame, log))
    if type(returned) is type(model):
        return cast(CTRModel, returned)
    # A wrapper that ends in `return self.estimator.fit(...)` still predicts through itself.
    is_member = any(returned is member for member in getattr(model, "__dict__", {}).values())
    if is_member or hasattr(returned, "predict_proba") or not _get_method(returned, "predict"):
        return model
    return cast(CTRModel, returned)


def can_refit(model: object) -> bool:
    """Return whether `model`, which `fit_model` returned, learns from a further fit."""
    return _get_method(model, "fit") is not None and get_model_capabilities(model).learns


def finish_loading(model: object) -> None:
    """Let `model`, just read from a file, rebuild the state that is not stored."""
    if restore := _get_method(model, "restore_network"):
        restore()


def _has_only_array_log_methods(model: object) -> bool:
    """Return whether each method of `_LOG_METHOD_NAMES` that `model` has is registered."""
    methods = [method for name in _LOG_METHOD_NAMES if (method := _get_method(model, name))]
    return bool(methods) and all(
        inspect.ismethod(method)
        and method.__self__ is model
        and method.__func__ in _ARRAY_LOG_FUNCTIONS
        for method in methods
    )


def _get_flag(model: object, name: str) -> bool | None:
    return bool(getattr(model, name)) if hasattr(model, name) else None


def _get_method(model: object, name: str) -> Callable[..., Any] | None:
    method = getattr(model, name, None)
    return method if callable(method) else None


def _get_linear_method(model: object) -> Callable[..., Any] | None:
    """Return `linear(names, ad)`, unless a subclass overrides the `predict` that it describes."""
    for cls in type(model).__mro__:
        if "linear" in vars(cls):
            method = _get_method(model, "linear")
            return method if method and _list_parameters(method) == ("names", "ad") else None
        if "predict" in vars(cls):
            break
    return None


def _list_parameters(method: Callable[..., object]) -> tuple[str, ...]:
    if inspect.ismethod(method):
        return _list_function_parameters(method.__func__)[1:]
    return tuple(inspect.signature(method).parameters)


@functools.lru_cache(maxsize=64)
def _list_function_parameters(function: Callable[..., object]) -> tuple[str, ...]:
    """Cached, as a market reads the capabilities of each of thousands of bidders."""
    return tuple(inspect.signature(function).parameters)
