"""The ground-truth parameters of synthetic traffic, and how they follow from its settings."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from rtbsim._core import numerics, randomness
from rtbsim._core.jit import compile_loop
from rtbsim.traffic.block import BLOCK_SIZE
from rtbsim.traffic.settings import Drift, Floors, Outside, Users
from rtbsim.traffic.structure import Bots

SATURATED_LOGIT = 100.0
"""The magnitude of the logit that represents a probability of 0 or 1."""
_AD_CACHE_SIZE = 1024
_BISECTION_STEP_COUNT = 24
_MAX_GRID_LOGIT = 90
_GRID_STEPS_PER_LOGIT = 20
_GRID_STEP_COUNT = 2 * _MAX_GRID_LOGIT * _GRID_STEPS_PER_LOGIT


@dataclass(frozen=True, eq=False)
class World:
    """The parameters from which a stream draws requests. Most are those of `SyntheticTraffic`.

    seed: the resolved `world_seed`.
    ctr_coefficients: the intercept and slopes of the default ad's click logit.
    cvr_coefficients: the same for conversions, or None if the traffic has none.
    """

    seed: int
    mean_ctr: float
    ctr_coefficients: np.ndarray
    cvr_coefficients: np.ndarray | None
    hidden: float
    hidden_shape: str
    ad_spread: float
    outside: Outside | None
    floors: Floors | None
    users: Users | None
    drift: Drift
    bots: Bots | None

    @property
    def feature_count(self) -> int:
        """The number of variables in `Block.dense`."""
        return len(self.ctr_coefficients) - 1

    def draw_ad_effect(self, ad: str | None) -> np.ndarray:
        """Return the intercept and slopes that `ad` adds to the click logit."""
        if ad is None:
            return np.zeros(1 + self.feature_count, np.float32)
        return _draw_named_ad_effect(self.seed, self.feature_count, self.ad_spread, ad).copy()

    def fill_mean_ctr(self, visible_logit: np.ndarray, shift: np.ndarray, out: np.ndarray) -> None:
        """Fill `out` with the CTR at `visible_logit + shift`, averaged over the latent terms."""
        taste = self.users.taste if self.users else 0.0
        log_means = _tabulate_log_mean_float32(taste, self.hidden, self.hidden_shape)
        _interpolate_mean_ctr(log_means, visible_logit, shift, out)
        if self.bots:
            out *= 1 - self.bots.share


@functools.lru_cache(_AD_CACHE_SIZE, typed=True)
def _draw_named_ad_effect(
    world_seed: int, feature_count: int, spread: float, ad: str
) -> np.ndarray:
    key = randomness.derive_key(world_seed, "ad level", ad)
    intercept = spread * randomness.draw_tabulated(key, 0, 4)[0]
    slopes = draw_slopes(world_seed, feature_count, spread, "ad", ad)
    return np.append(intercept, slopes).astype(np.float32)


def draw_slopes(world_seed: int, count: int, norm: float, *purpose: str) -> np.ndarray:
    """Return `count` slopes of Euclidean `norm`, in a direction keyed by the seed and `purpose`."""
    rng = np.random.default_rng(int(randomness.derive_key(world_seed, *purpose)))
    direction = rng.standard_normal(count)
    return direction * norm / (np.linalg.norm(direction) or 1.0)


def draw_users(users: Users, get_key: Callable[[str], np.uint64], start: int) -> np.ndarray:
    """Return the user index of each of `BLOCK_SIZE` requests from index `start`."""
    uniforms = randomness.draw_uniforms(get_key("user"), start, BLOCK_SIZE)
    return (uniforms**users.skew * users.count).astype(np.int64)


def compute_linear(coefficients: np.ndarray, dense: np.ndarray) -> np.ndarray:
    """Return an intercept plus slopes times `dense`, for a block, in single precision."""
    result = np.empty(BLOCK_SIZE, np.float32)
    numerics.fill_linear(coefficients.astype(np.float32), dense, result)
    return result


@functools.cache
def _tabulate_log_mean_probability(
    normal_std: float, hidden_std: float, hidden_shape: str
) -> tuple[np.ndarray, np.ndarray]:
    """Return a uniform grid of logits z, and log E[sigmoid(z + noise)] at each.

    The noise is the sum of a normal term and a latent factor with these standard deviations.
    """
    logits = np.linspace(-_MAX_GRID_LOGIT, _MAX_GRID_LOGIT, _GRID_STEP_COUNT + 1)
    means = 1 / (1 + np.exp(-logits))
    for scale, quantiles in (
        (normal_std, randomness.get_quantiles()),
        (hidden_std, randomness.get_quantiles(hidden_shape)),
    ):
        steps = np.rint(scale * quantiles / (logits[1] - logits[0])).astype(int)
        padded = np.pad(means, (-steps[0], steps[-1]), mode="edge")
        means = np.correlate(padded, np.bincount(steps - steps[0]) / len(steps))
    return logits, np.log(np.minimum(means, 1.0))


@functools.cache
def _tabulate_log_mean_float32(
    normal_std: float, hidden_std: float, hidden_shape: str
) -> np.ndarray:
    _, log_means = _tabulate_log_mean_probability(normal_std, hidden_std, hidden_shape)
    return log_means.astype(np.float32)


@compile_loop
def _interpolate_mean_ctr(
    log_means: np.ndarray, visible_logit: np.ndarray, shift: np.ndarray, out: np.ndarray
) -> None:
    """Interpolate `log_means` linearly at each logit, and write its exponential to `out`."""
    for i in range(len(out)):
        logit = min(max(np.float64(visible_logit[i] + shift[i]), -_MAX_GRID_LOGIT), _MAX_GRID_LOGIT)
        position = (logit + _MAX_GRID_LOGIT) * _GRID_STEPS_PER_LOGIT
        index = min(np.uint64(np.int32(position)), np.uint64(_GRID_STEP_COUNT - 1))
        lower = log_means[index]
        slope = log_means[index + np.uint64(1)] - lower
        out[i] = lower + np.float32(position - np.int32(index)) * slope
    for i in range(len(out)):  # a separate loop, because one without table lookups vectorizes
        out[i] = numerics.exp32(np.float32(min(out[i], 0.0)))


def solve_intercept(mean: float, normal_std: float, hidden_std: float, hidden_shape: str) -> float:
    """Return the logit z for which E[sigmoid(z + noise)] is `mean`."""
    if mean in (0, 1):
        return SATURATED_LOGIT if mean else -SATURATED_LOGIT
    logits, log_means = _tabulate_log_mean_probability(normal_std, hidden_std, hidden_shape)
    return float(np.interp(np.log(mean), log_means, logits))


def solve_mixture_intercept(
    mean: float,
    terms: np.ndarray,
    probabilities: np.ndarray,
    normal_std: float,
    hidden_std: float,
    hidden_shape: str,
) -> float:
    """Return the z for which E[sigmoid(z + term + noise)] is `mean`, over discrete `terms`."""
    if mean in (0, 1):
        return SATURATED_LOGIT if mean else -SATURATED_LOGIT
    logits, log_means = _tabulate_log_mean_probability(normal_std, hidden_std, hidden_shape)
    lower = -SATURATED_LOGIT
    upper = SATURATED_LOGIT
    for _ in range(_BISECTION_STEP_COUNT):
        middle = (lower + upper) / 2
        if (probabilities * np.exp(np.interp(middle + terms, logits, log_means))).sum() < mean:
            lower = middle
        else:
            upper = middle
    return (lower + upper) / 2
