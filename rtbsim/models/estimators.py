"""Calls into a user's scikit-learn-style estimator, which need not import scikit-learn."""

import contextlib
import copy
import inspect
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Protocol

import numpy as np
from numpy.typing import ArrayLike

from rtbsim.errors import InputError

if TYPE_CHECKING:
    from scipy.sparse import csr_matrix

type FeatureMatrix = np.ndarray | csr_matrix

_GLOBAL_RNG_LOCK = threading.RLock()


class Estimator(Protocol):
    """The required methods of a scikit-learn-style binary classifier."""

    def fit(self, matrix: FeatureMatrix, labels: np.ndarray, /) -> object:
        """Train on `matrix`, of rows × features, and `labels` of 0 and 1."""

    def predict_proba(self, matrix: FeatureMatrix, /) -> ArrayLike:
        """Return the probabilities of the labels 0 and 1 for each row of `matrix`."""


def is_estimator(value: object) -> bool:
    """Return whether `value` is an instance with `predict_proba`, now or once it is fitted."""
    if isinstance(value, type):
        return False
    return any(callable(getattr(owner, "predict_proba", None)) for owner in (value, type(value)))


def validate_estimator(estimator: Estimator) -> None:
    """Refuse an `estimator` that lacks `fit` or `predict_proba`, or is already fitted."""
    if not (is_estimator(estimator) and callable(getattr(estimator, "fit", None))):
        raise InputError(
            "Classifier needs an object with fit(X, y) and predict_proba(X), such as "
            f"LogisticRegression(): got {estimator!r:.60}"
        )
    for component in (estimator, *_get_parameters(estimator).values()):
        if is_estimator(component) and getattr(component, "classes_", None) is not None:
            raise InputError(
                f"estimator holds a fitted {type(component).__name__}, whose training would be "
                "discarded: Classifier trains a copy on its own encoding of the log. Pass an "
                "unfitted one, such as sklearn.base.clone(estimator). To bid on the fitted one, "
                "wrap it in a class with fit(log), predict(log) and learns = False"
            )


def accepts_sparse_input(estimator: Estimator) -> bool:
    """Return False if the scikit-learn tags of `estimator` say that it requires dense input."""
    try:
        return bool(estimator.__sklearn_tags__().input_tags.sparse)  # type: ignore[attr-defined]
    except AttributeError:  # it has no tags, or wraps an object without them
        return True


def fit_copy(
    estimator: Estimator,
    matrix: FeatureMatrix,
    class_weights: tuple[np.ndarray, np.ndarray],
    seed: int,
) -> tuple[Estimator, float]:
    """Return a fitted copy of `estimator`, and the factor on its odds that undoes any resampling.

    matrix: the features, dense or CSR.
    class_weights: each row's weight as a non-click, and as a click.
    seed: seeds the row order, the resampling and every `random_state` that is None.
    """
    rng = np.random.default_rng(seed)
    estimator = copy.deepcopy(estimator)
    _seed_parameters(estimator, rng)
    indices = [np.flatnonzero(weight) for weight in class_weights]
    weights = [weight[index] for weight, index in zip(class_weights, indices, strict=True)]
    labels = np.repeat([0, 1], [len(index) for index in indices])
    order = rng.permutation(len(labels))
    options = {}
    odds_factor = 1.0
    if "sample_weight" in inspect.signature(estimator.fit).parameters:
        options["sample_weight"] = np.concatenate(weights)[order]
    else:
        indices = [_resample_rows(*pair, rng) for pair in zip(indices, weights, strict=True)]
        odds_factor = float(weights[1].mean() / weights[0].mean())
    with _seed_global_rng(int(rng.integers(2**31))):
        estimator.fit(matrix[np.concatenate(indices)[order]], labels[order], **options)
    return estimator, odds_factor


def predict_clicks(estimator: Estimator, matrix: FeatureMatrix) -> np.ndarray:
    """Return the click probability that the fitted `estimator` gives each row of `matrix`."""
    name = type(estimator).__name__
    if not hasattr(estimator, "predict_proba"):
        raise InputError(f"{name} has no predict_proba with these settings: {estimator!r:.80}")
    probabilities = np.asarray(estimator.predict_proba(matrix), dtype=float)
    is_in_range = ((probabilities >= 0) & (probabilities <= 1)).all()
    if probabilities.shape != (matrix.shape[0], 2) or not is_in_range:
        raise InputError(
            f"{name}.predict_proba must return two probabilities a row, of no click and of a "
            f"click: got shape {probabilities.shape} for {matrix.shape[0]} rows"
        )
    return probabilities[:, 1]


def _get_parameters(estimator: Estimator) -> dict[str, object]:
    return estimator.get_params() if hasattr(estimator, "get_params") else {}


def _resample_rows(indices: np.ndarray, weight: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.choice(indices, len(indices), p=weight / weight.sum()) if np.ptp(weight) else indices


def _seed_parameters(estimator: Estimator, rng: np.random.Generator) -> None:
    unseeded = sorted(
        name
        for name, value in _get_parameters(estimator).items()
        if name.split("__")[-1] == "random_state" and value is None
    )
    if unseeded and hasattr(estimator, "set_params"):
        estimator.set_params(**{name: int(rng.integers(2**31)) for name in unseeded})


@contextlib.contextmanager
def _seed_global_rng(seed: int) -> Iterator[None]:
    """Seed NumPy's global generator for the block, and then restore its state.

    Objects that `get_params` does not reach, such as a shuffled `KFold`, draw from it.
    """
    with _GLOBAL_RNG_LOCK:
        state = np.random.get_state()
        np.random.seed(seed)
        try:
            yield
        finally:
            np.random.set_state(state)
