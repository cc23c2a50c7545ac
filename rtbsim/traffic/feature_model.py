"""The features of structured synthetic traffic, and their effects on clicks and on prices."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import polars as pl

from rtbsim._core import numerics, randomness
from rtbsim._core.jit import compile_loop
from rtbsim.models.feature_table import CategoryColumn, FeatureTable, Vocabularies
from rtbsim.traffic.block import BLOCK_SIZE, Block
from rtbsim.traffic.resampling import WeightedGroups
from rtbsim.traffic.settings import Users
from rtbsim.traffic.structure import SEGMENT_FEATURE, Category, Nonlinearity, Segments
from rtbsim.traffic.world import compute_linear, draw_slopes, draw_users

type KeyFunction = Callable[..., np.uint64]
"""Returns the key of the random stream with the given labels."""

_CALIBRATION_BLOCK_COUNT = 64
_NETWORK_WIDTH = 8
_NETWORK_WEIGHT_NORM = 2.0
_MODEL_CACHE_SIZE = 32
_SINGLE_GROUP = np.zeros(BLOCK_SIZE, np.int64)


@dataclass(frozen=True)
class FeatureSettings:
    """The inputs of a `FeatureModel`: parameters of `SyntheticTraffic` and `Outside`."""

    world_seed: int
    feature_count: int
    signal: float
    price_signal: float
    signal_correlation: float
    categories: tuple[Category, ...]
    segments: Segments | None
    nonlinearity: Nonlinearity | None
    users: Users | None
    user_features: int


class FeatureDraw(NamedTuple):
    """The features of a block, and their terms in the click logit and in the log price."""

    dense: np.ndarray
    codes: dict[str, np.ndarray]
    logit: np.ndarray
    log_price: np.ndarray


class _CategoryTable(NamedTuple):
    sampler: WeightedGroups
    click_effects: np.ndarray
    price_effects: np.ndarray
    per_user: bool


class FeatureModel:
    """Draws features. Its coefficients depend only on `settings`."""

    def __init__(self, settings: FeatureSettings) -> None:
        self.settings = settings
        count = settings.feature_count
        self._click_slopes = np.append(0, self._draw_slopes(settings.signal, "ctr"))
        price_direction = _correlate_direction(
            self._draw_slopes(1, "ctr"), self._draw_slopes(1, "price"), settings.signal_correlation
        )
        self._price_slopes = np.append(0, settings.price_signal * price_direction)
        self._tables = {each.name: self._create_table(each) for each in settings.categories}
        self._segment_slopes: list[np.ndarray] = []
        if segments := settings.segments:
            self._tables[SEGMENT_FEATURE] = _create_segment_table(segments)
            self._segment_slopes = [
                np.append(0, self._draw_slopes(segments.signal, "segment", str(index)))
                for index in range(segments.count)
            ]
        nonlinearity = settings.nonlinearity
        if nonlinearity and nonlinearity.interactions:
            norm = nonlinearity.interactions
            weights = draw_slopes(settings.world_seed, count - 1, norm, "interactions")
            self._interaction_weights = np.append(0, weights)
        if nonlinearity and nonlinearity.network:
            self._create_network(nonlinearity.network)

    def create_vocabularies(self) -> Vocabularies:
        """Return the labels of each categorical feature, in the order of its codes."""
        vocabularies = Vocabularies()
        for name, table in self._tables.items():
            labels = [f"{name}_{index}" for index in range(len(table.click_effects))]
            vocabularies[name].encode_values(pl.Series(labels), labels)
        return vocabularies

    def draw_block(self, get_key: KeyFunction, start: int, user: np.ndarray | None) -> FeatureDraw:
        """Draw `BLOCK_SIZE` requests from index `start`, whose users have the indices `user`."""
        settings = self.settings
        count = settings.feature_count
        dense = randomness.draw_tabulated(get_key("features"), start * count, BLOCK_SIZE * count)
        dense = dense.reshape(-1, BLOCK_SIZE)
        for index in range(settings.user_features):
            assert user is not None
            key = randomness.derive_key(settings.world_seed, "user feature", index)
            dense[index] = randomness.draw_normals(key, user)
        logit = compute_linear(self._click_slopes, dense)
        log_price = compute_linear(self._price_slopes, dense)
        codes = {}
        for name, table in self._tables.items():
            if table.per_user:
                uniforms = np.empty(BLOCK_SIZE)
                key = randomness.derive_key(settings.world_seed, "user category", name)
                _fill_uniforms_at(key, user, uniforms)
            else:
                uniforms = randomness.draw_uniforms(get_key("category", name), start, BLOCK_SIZE)
            indices = table.sampler.select_rows(_SINGLE_GROUP, uniforms)
            logit += table.click_effects.take(indices)
            log_price += table.price_effects.take(indices)
            codes[name] = indices.astype(np.int32)
        for index, slopes in enumerate(self._segment_slopes):
            logit += compute_linear(slopes, dense) * (codes[SEGMENT_FEATURE] == index)
        if nonlinearity := settings.nonlinearity:
            term = self._compute_nonlinear_term(nonlinearity, dense)
            logit += term
            log_price += np.float32(nonlinearity.price_slope) * term
        return FeatureDraw(dense, codes, logit, log_price)

    @functools.cached_property
    def logit_distribution(self) -> tuple[np.ndarray, np.ndarray]:
        """The values of the features' term of the click logit, and their probabilities.

        They come from a fixed sample of 524,288 requests, rounded to 0.01.
        """
        get_key = functools.partial(randomness.derive_key, self.settings.world_seed, "calibration")
        users = self.settings.users
        logits = []
        for start in range(0, _CALIBRATION_BLOCK_COUNT * BLOCK_SIZE, BLOCK_SIZE):
            user = draw_users(users, get_key, start) if users else None
            logits.append(self.draw_block(get_key, start, user).logit)
        steps = np.rint(100 * np.concatenate(logits)).astype(np.int64)
        counts = np.bincount(steps - steps.min())
        return (steps.min() + np.arange(len(counts))) / 100, counts / len(steps)

    def _draw_slopes(self, norm: float, *purpose: str) -> np.ndarray:
        return draw_slopes(self.settings.world_seed, self.settings.feature_count, norm, *purpose)

    def _create_table(self, category: Category) -> _CategoryTable:
        """Draw effects whose mean, variance and correlation over requests are exact."""
        frequency = np.arange(1.0, category.count + 1) ** -category.skew
        frequency /= frequency.sum()
        directions = []
        for purpose in ("category ctr", "category price"):
            values = draw_slopes(
                self.settings.world_seed, category.count, 1, purpose, category.name
            )
            weighted = (values - (frequency * values).sum()) * np.sqrt(frequency)
            directions.append(weighted / np.linalg.norm(weighted))
        click_direction, other_direction = directions
        price_direction = _correlate_direction(
            click_direction, other_direction, self.settings.signal_correlation
        )
        return _CategoryTable(
            WeightedGroups.from_rows(np.zeros(category.count, np.int64), frequency, 1),
            (category.signal * click_direction / np.sqrt(frequency)).astype(np.float32),
            (category.price_signal * price_direction / np.sqrt(frequency)).astype(np.float32),
            category.per_user,
        )

    def _create_network(self, output_std: float) -> None:
        """Draw the network's weights, and standardise its output on a fixed sample."""
        seed = self.settings.world_seed
        biases = draw_slopes(seed, _NETWORK_WIDTH, _NETWORK_WIDTH**0.5, "network bias")
        # tanh(z) is an affine function of sigmoid(2z).
        self._hidden_weights = [
            2 * np.append(bias, self._draw_slopes(_NETWORK_WEIGHT_NORM, "network", str(index)))
            for index, bias in enumerate(biases)
        ]
        weights = draw_slopes(seed, _NETWORK_WIDTH, 1, "network output")
        key = randomness.derive_key(seed, "network sample")
        sample = randomness.draw_tabulated(key, 0, BLOCK_SIZE * self.settings.feature_count)
        activations = self._compute_activations(sample.reshape(-1, BLOCK_SIZE))
        output = compute_linear(np.append(0, weights), activations).astype(float)
        self._output_weights = np.append(-output.mean(), weights) * output_std / output.std()

    def _compute_activations(self, dense: np.ndarray) -> np.ndarray:
        activations = np.empty((_NETWORK_WIDTH, BLOCK_SIZE))
        for weights, row in zip(self._hidden_weights, activations, strict=True):
            numerics.fill_sigmoid(compute_linear(weights, dense), row)
        return activations.astype(np.float32)

    def _compute_nonlinear_term(self, nonlinearity: Nonlinearity, dense: np.ndarray) -> np.ndarray:
        term = np.zeros(BLOCK_SIZE, np.float32)
        if nonlinearity.interactions:
            term += compute_linear(self._interaction_weights, dense[:-1] * dense[1:])
        if nonlinearity.curvature:
            count = len(dense)
            weights = (
                np.append(-count, np.ones(count)) * nonlinearity.curvature / (2 * count) ** 0.5
            )
            term += compute_linear(weights, dense * dense)
        if nonlinearity.network:
            term += compute_linear(self._output_weights, self._compute_activations(dense))
        return term


get_feature_model = functools.lru_cache(_MODEL_CACHE_SIZE)(FeatureModel)
"""Returns the model for some `FeatureSettings`, which the runs of a process share."""


@dataclass(eq=False, kw_only=True)
class StructuredBlock(Block):
    """A block from a `FeatureModel`.

    codes: the codes of each categorical feature, in `vocabularies`.
    log_price_shift: the features' term in the log of the outside demand.
    """

    codes: dict[str, np.ndarray]
    log_price_shift: np.ndarray

    @functools.cached_property
    def feature_table(self) -> FeatureTable:
        """The numeric features, followed by the categorical ones as codes."""
        assert self.vocabularies is not None
        dtypes = dict.fromkeys(self.names, pl.Float32()) | dict.fromkeys(self.codes, pl.String())
        categories = {
            name: CategoryColumn(self.vocabularies[name], codes)
            for name, codes in self.codes.items()
        }
        return FeatureTable(dtypes, self.names, self.dense, categories, self.vocabularies)

    @functools.cached_property
    def _source_rows(self) -> pl.DataFrame | None:
        if not self.codes:
            return None
        categories = self.feature_table.categories
        labels = {name: column.to_series(pl.String()) for name, column in categories.items()}
        return pl.DataFrame(dict(zip(self.names, self.dense, strict=True)) | labels)


def _create_segment_table(segments: Segments) -> _CategoryTable:
    count = segments.count
    price_effects = np.log(segments.price_ratio) * np.linspace(-0.5, 0.5, count)
    return _CategoryTable(
        WeightedGroups.from_rows(np.zeros(count, np.int64), np.ones(count), 1),
        np.zeros(count, np.float32),
        price_effects.astype(np.float32),
        per_user=False,
    )


def _correlate_direction(target: np.ndarray, other: np.ndarray, cosine: float) -> np.ndarray:
    """Return the unit vector in the plane of two unit vectors that has this `cosine` with `target`.

    If they are parallel, as in one dimension, only the sign of `cosine` applies.
    """
    orthogonal = other - (other * target).sum() * target
    norm = np.linalg.norm(orthogonal)
    if norm < 1e-9:
        return np.sign(cosine) * target if cosine else other
    return cosine * target + (1 - cosine**2) ** 0.5 * orthogonal / norm


@compile_loop
def _fill_uniforms_at(key: np.uint64, counters: np.ndarray, out: np.ndarray) -> None:
    for i in range(len(out)):
        out[i] = numerics.draw_uniform(key, counters[i])
