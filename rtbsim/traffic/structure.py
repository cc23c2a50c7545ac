"""Settings that take synthetic traffic beyond a logistic CTR and feature-independent prices."""

from collections.abc import Sequence
from dataclasses import dataclass

from rtbsim._core.validation import (
    set_frozen_fields,
    validate_flag,
    validate_float,
    validate_integer,
    validate_type,
)
from rtbsim.columns import ROLES
from rtbsim.errors import InputError

MAX_LOGIT_STD = 5.0
MAX_CATEGORY_COUNT = 1_000_000
MAX_SEGMENT_COUNT = 100
SEGMENT_FEATURE = "segment"


@dataclass(frozen=True)
class Category:
    """A categorical feature, with the values NAME_0, NAME_1, ... in order of frequency.

    name: the name of the feature.
    count: the number of values.
    skew: the Zipf exponent: the frequency of the k-th value is proportional to 1 / k ** skew.
    signal: the standard deviation, over requests, of its effect on the click logit.
    price_signal: the same for its effect on the log of the outside demand.
    per_user: whether a user has the same value in every request. It requires `Users`.
    """

    name: str
    count: int = 1000
    skew: float = 1.0
    signal: float = 0.3
    price_signal: float = 0.0
    per_user: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name or self.name in (*ROLES, "ad"):
            raise InputError(
                "Category name must be non-empty text other than 'ad' and the role columns of a "
                f"log, not {self.name!r:.60}"
            )
        validate_float("Category skew", self.skew, 0, 3)
        validate_float("Category signal", self.signal, 0, MAX_LOGIT_STD)
        validate_float("Category price_signal", self.price_signal, 0, MAX_LOGIT_STD)
        set_frozen_fields(
            self,
            count=validate_integer("Category count", self.count, 2, MAX_CATEGORY_COUNT),
            per_user=validate_flag("Category per_user", self.per_user),
        )


@dataclass(frozen=True)
class Segments:
    """Equally frequent types of inventory with their own slopes: the feature `segment`.

    count: the number of segments.
    signal: the standard deviation of the linear term that each segment adds to the click logit.
    price_ratio: the outside demand in the last segment over that in the first. The segments are
        evenly spaced in the log of the price.
    """

    count: int = 2
    signal: float = 0.8
    price_ratio: float = 1.0

    def __post_init__(self) -> None:
        validate_float("Segments signal", self.signal, 0, MAX_LOGIT_STD)
        validate_float("Segments price_ratio", self.price_ratio, 1, 1e6)
        count = validate_integer("Segments count", self.count, 2, MAX_SEGMENT_COUNT)
        set_frozen_fields(self, count=count)


@dataclass(frozen=True)
class Nonlinearity:
    """Terms of the click logit that are nonlinear in the numeric features. Each has mean 0.

    interactions: the standard deviation of a weighted sum of x0·x1, x1·x2, ...
    curvature: that of the sum of the squared features. A negative value makes the term concave.
    network: that of a random network with one hidden layer of 8 tanh units.
    price_slope: the slope of the log of the outside demand on the sum of the three terms.
    """

    interactions: float = 0.0
    curvature: float = 0.0
    network: float = 0.0
    price_slope: float = 0.0

    def __post_init__(self) -> None:
        validate_float("Nonlinearity interactions", self.interactions, 0, MAX_LOGIT_STD)
        validate_float("Nonlinearity curvature", self.curvature, -MAX_LOGIT_STD, MAX_LOGIT_STD)
        validate_float("Nonlinearity network", self.network, 0, MAX_LOGIT_STD)
        validate_float("Nonlinearity price_slope", self.price_slope, -5, 5)
        if not (self.interactions or self.curvature or self.network):
            raise InputError(
                f"{self!r} has no effect: set one of interactions, curvature and network"
            )


@dataclass(frozen=True)
class Bots:
    """Invalid traffic that never clicks. No feature identifies it, but outside demand does.

    share: the fraction of requests.
    price_factor: the multiplier of the outside demand on those requests.
    """

    share: float = 0.2
    price_factor: float = 1.0

    def __post_init__(self) -> None:
        validate_float("Bots share", self.share, 0, 0.99)
        validate_float("Bots price_factor", self.price_factor, 1e-6, 1e6)


def validate_categories(
    categories: Sequence[Category], feature_count: int, has_segments: bool, has_users: bool
) -> None:
    """Refuse an item that is no `Category`, repeats a feature's name, or needs absent users."""
    names = {f"x{index}" for index in range(feature_count if categories else 0)}
    if has_segments:
        names.add(SEGMENT_FEATURE)
    for category in categories:
        validate_type("each of categories", category, Category)
        if category.name in names:
            raise InputError(f"categories repeats the feature name {category.name!r}")
        names.add(category.name)
        if category.per_user and not has_users:
            raise InputError(f"Category {category.name!r} has per_user=True, but users=None")
