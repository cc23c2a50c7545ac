"""Simulated traffic with a known ground truth: parametric, or calibrated to a log."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, field, fields, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from rtbsim._core import randomness
from rtbsim._core.validation import (
    set_frozen_fields,
    validate_choice,
    validate_float,
    validate_integer,
    validate_sequence,
    validate_type,
)
from rtbsim.columns import feature_names
from rtbsim.errors import InputError
from rtbsim.traffic.arrivals import ArrivalProcess
from rtbsim.traffic.base import Traffic
from rtbsim.traffic.calendar import DAY_SECONDS
from rtbsim.traffic.calibration import calibrate_traffic, solve_pool_intercept
from rtbsim.traffic.curve import Curve
from rtbsim.traffic.feature_model import FeatureModel, FeatureSettings, get_feature_model
from rtbsim.traffic.generator import FittedStream, StructuredStream, SyntheticStream
from rtbsim.traffic.realistic import LATENT_CORRELATION, create_realistic_settings
from rtbsim.traffic.resampling import RequestPool
from rtbsim.traffic.sampling import READ_OPTION_NAMES, LogSource, open_log
from rtbsim.traffic.settings import (
    CLICK_DELAY,
    Burst,
    Conversions,
    Delay,
    Drift,
    Floors,
    Outside,
    Users,
)
from rtbsim.traffic.structure import (
    MAX_LOGIT_STD,
    Bots,
    Category,
    Nonlinearity,
    Segments,
    validate_categories,
)
from rtbsim.traffic.world import World, draw_slopes, solve_intercept, solve_mixture_intercept
from rtbsim.units import Duration

MAX_FEATURES = 1000
MAX_BURSTS = 10_000

_VALUES_FIXED_BY_LOG = {
    "outside": None,
    "floors": None,
    "hidden_shape": "normal",
    "categories": (),
    "segments": None,
    "nonlinearity": None,
    "bots": None,
    "user_features": 0,
}
_FIELDS_FIXED_BY_LOG = ("features", "pool", "pricing", *_VALUES_FIXED_BY_LOG)


@dataclass(frozen=True)
class SyntheticTraffic(Traffic):
    """Poisson arrivals on a daily and weekly curve, with standard normal features x0, x1, ...

    The click logit is the sum of an intercept, a linear term in the features, a latent factor, the
    user's taste and fatigue, a named ad's own intercept and slopes, and any drift. `categories`,
    `segments` and `nonlinearity` add further terms; `realistic` sets them from real data.

    requests_per_day: the mean over a cycle of `curve`.
    features: the number of numeric features.
    ctr: the mean CTR of the default ad, which determines the intercept.
    outside: the demand of other buyers, or None.
    world_seed: the seed of the coefficients; a run's seed draws the noise. With None, a run's seed
        draws both.
    signal: the standard deviation of the linear term.
    hidden, hidden_shape: the standard deviation and the distribution of the latent factor.
    ad_spread: the standard deviation of a named ad's intercept, and of its linear term.
    curve: the relative request rate over time.
    bursts: changes of the rate that are absent from the bidders' forecast.
    drift: trends in the click logit and the outside demand.
    floors, users, conversions: per-request floors, returning users and conversions, or None.
    click_delay: a `Delay`, or a duration for a fixed delay.
    categories: categorical features, each a `Category`.
    segments, nonlinearity, bots: types of inventory with their own slopes, nonlinear terms of the
        click logit and traffic that never clicks, or None.
    user_features: how many numeric features, from x0 on, are constant for each of `users`.
    """

    requests_per_day: float = 1_000_000
    features: int = 8
    ctr: float = 0.003
    outside: Outside | None = field(default_factory=Outside)
    world_seed: int | None = 0
    _: KW_ONLY
    signal: float = 0.8
    hidden: float = 1.0
    hidden_shape: str = "normal"
    ad_spread: float = 0.3
    curve: Curve = field(default_factory=Curve.typical)
    bursts: Sequence[Burst] = ()
    drift: Drift = field(default_factory=Drift)
    floors: Floors | None = None
    users: Users | None = None
    conversions: Conversions | None = None
    # Validation converts a duration to the `Delay` that the base class declares.
    click_delay: Delay | Duration = CLICK_DELAY  # type: ignore[assignment]
    categories: Sequence[Category] = ()
    segments: Segments | None = None
    nonlinearity: Nonlinearity | None = None
    bots: Bots | None = None
    user_features: int = 0

    def __post_init__(self) -> None:
        validate_float("requests_per_day", self.requests_per_day, 0, 1e12)
        validate_float("ctr", self.ctr, 0, 1)
        for name in ("signal", "hidden", "ad_spread"):
            validate_float(name, getattr(self, name), 0, MAX_LOGIT_STD)
        validate_choice("hidden_shape", self.hidden_shape, *randomness.SHAPES)
        validate_type("drift", self.drift, Drift)
        validate_type("outside", self.outside, Outside, optional=True)
        validate_type("floors", self.floors, Floors, optional=True)
        bursts = validate_sequence("bursts", self.bursts, 0, MAX_BURSTS)
        for burst in bursts:
            validate_type("each of bursts", burst, Burst)
        if self.world_seed is not None:
            set_frozen_fields(self, world_seed=validate_integer("world_seed", self.world_seed))
        set_frozen_fields(
            self,
            features=validate_integer("features", self.features, 0, MAX_FEATURES),
            bursts=bursts,
            click_delay=Delay.from_value("click_delay", self.click_delay),
        )
        self.validate_attributes()
        self._validate_structure()
        if type(self).frames is not Traffic.frames:
            raise InputError(
                f"{type(self).__name__} overrides frames, which SyntheticTraffic never calls: "
                "subclass Traffic instead"
            )

    @classmethod
    def realistic(
        cls,
        requests_per_day: float = 1_000_000,
        ctr: float = 0.003,
        correlation: float = LATENT_CORRELATION,
        **settings: Any,
    ) -> Self:
        """Return traffic whose categories, users, prices and bots have the levels of iPinYou.

        requests_per_day, ctr: as in the constructor. Prices suit a click value near 1.
        correlation: that of the outside demand with the latent factor.
        settings: other parameters of this class, which replace the measured ones.
        """
        if "outside" in settings and correlation != LATENT_CORRELATION:
            raise InputError(
                f"correlation={correlation!r} has no effect with outside={settings['outside']!r}"
            )
        levels = create_realistic_settings(validate_float("ctr", ctr, 0, 1), correlation)
        return cls(requests_per_day, ctr=ctr, **(levels | settings))

    @classmethod
    def fit(cls, log: LogSource, **settings: Any) -> SyntheticTraffic:
        """Return unbounded traffic with the volume, features, prices, floors and CTR of a log.

        log: a frame, a LazyFrame or a path.
        settings: options of `read_log`, or parameters of this class that replace the fitted
            values, such as `requests_per_day` and `users`.
        """
        read_options = {name: settings.pop(name) for name in READ_OPTION_NAMES if name in settings}
        field_names = [parameter.name for parameter in fields(FittedTraffic)]
        valid_names = [name for name in field_names if name not in _FIELDS_FIXED_BY_LOG]
        for name, value in settings.items():
            if name not in valid_names:
                raise InputError(
                    f"fitted traffic has no setting {name!r} (given {value!r:.60}): "
                    f"use {', '.join(valid_names)}"
                )
        calibration = calibrate_traffic(open_log(log, **read_options))
        return FittedTraffic(
            requests_per_day=settings.pop("requests_per_day", calibration.requests_per_day),
            features=len(calibration.pool.covariates),
            ctr=settings.pop("ctr", calibration.ctr),
            outside=None,
            signal=settings.pop("signal", min(calibration.signal, MAX_LOGIT_STD)),
            hidden=settings.pop("hidden", min(calibration.hidden, MAX_LOGIT_STD)),
            curve=settings.pop("curve", calibration.curve),
            pool=calibration.pool,
            pricing=calibration.pricing,
            **settings,
        )

    def open(self, seed: int, end: float) -> SyntheticStream:
        """Return the stream of requests for a run on `seed` that lasts `end` seconds."""
        world = self._create_world(seed)
        arrivals = self._create_arrivals(seed, end)
        if model := self.resolve_world(seed)._get_feature_model():
            return StructuredStream(world, arrivals, seed, model)
        return SyntheticStream(world, arrivals, seed)

    def find_span(self, seed: int) -> float:
        """Return `span`, or else one day, for any `seed`."""
        return self.span or float(DAY_SECONDS)

    def get_column_names(self) -> list[str]:
        """Return the names of the role columns that the traffic supplies."""
        optional = {"price": self.outside, "user": self.users, "conversion": self.conversions}
        return ["time", "true_ctr", *(name for name, settings in optional.items() if settings)]

    def estimate_request_count(self, end: float) -> float:
        """Return the expected number of requests before the time `end`, without bursts."""
        return self.requests_per_day * self.curve.integrate_until(end) / DAY_SECONDS

    def estimate_feature_bytes(self) -> float:
        """Return the size of one request's features, at single precision."""
        return 4 * (self.features + len(self.categories) + bool(self.segments))

    def resolve_world(self, seed: int) -> Self:
        """Return this traffic with the `world_seed` that a run on `seed` uses."""
        if self.world_seed is not None:
            return self
        return replace(self, world_seed=int(randomness.derive_key(seed, "world")) >> 33)

    def coefficients(self) -> np.ndarray:
        """Return the intercept and then each feature's slope in the default ad's click logit.

        The terms of `categories`, `segments` and `nonlinearity` are not included.
        """
        taste = self.users.taste if self.users else 0.0
        human_ctr = self.ctr / (1 - self.bots.share) if self.bots else self.ctr
        if model := self._get_feature_model():
            intercept = solve_mixture_intercept(
                human_ctr, *model.logit_distribution, taste, self.hidden, self.hidden_shape
            )
        else:
            normal_std = float(np.hypot(self.signal if self.features else 0.0, taste))
            intercept = solve_intercept(human_ctr, normal_std, self.hidden, self.hidden_shape)
        slopes = draw_slopes(self._get_world_seed(), self.features, self.signal, "ctr")
        return np.append(intercept, slopes)

    def _validate_structure(self) -> None:
        validate_type("segments", self.segments, Segments, optional=True)
        validate_type("nonlinearity", self.nonlinearity, Nonlinearity, optional=True)
        validate_type("bots", self.bots, Bots, optional=True)
        categories = validate_sequence("categories", self.categories, 0, MAX_FEATURES)
        user_features = validate_integer("user_features", self.user_features, 0, self.features)
        set_frozen_fields(self, categories=categories, user_features=user_features)
        validate_categories(categories, self.features, bool(self.segments), bool(self.users))
        if user_features and not self.users:
            raise InputError(f"user_features={user_features} requires users, but users=None")
        if self.nonlinearity and self.features < (2 if self.nonlinearity.interactions else 1):
            raise InputError(
                f"nonlinearity={self.nonlinearity!r} requires a numeric feature, or two for "
                f"interactions, but features={self.features}"
            )
        if self.bots and self.ctr > 1 - self.bots.share:
            raise InputError(f"ctr={self.ctr} must not exceed 1 - Bots share ({self.bots.share})")

    def _get_feature_model(self) -> FeatureModel | None:
        """Return None if the features are independent normal draws with a linear effect on CTR."""
        outside = self.outside or Outside()
        settings = (self.categories, self.segments, self.nonlinearity, self.user_features)
        if not (any(settings) or outside.signal):
            return None
        return get_feature_model(
            FeatureSettings(
                world_seed=self._get_world_seed(),
                feature_count=self.features,
                signal=self.signal,
                price_signal=outside.signal,
                signal_correlation=outside.signal_correlation,
                categories=tuple(self.categories),
                segments=self.segments,
                nonlinearity=self.nonlinearity,
                users=self.users,
                user_features=self.user_features,
            )
        )

    def _get_world_seed(self) -> int:
        if self.world_seed is None:
            raise InputError(
                "with world_seed=None the coefficients differ in each run: "
                "call resolve_world(seed) first"
            )
        return self.world_seed

    def _create_arrivals(self, seed: int, end: float) -> ArrivalProcess:
        return ArrivalProcess(self.requests_per_day, self.curve, self.bursts, end, seed)

    def _create_world(self, seed: int) -> World:
        resolved = self.resolve_world(seed)
        world_seed = resolved._get_world_seed()
        cvr_coefficients = None
        if self.conversions:
            signal = self.conversions.signal if self.features else 0.0
            intercept = solve_intercept(self.conversions.rate, signal, 0.0, "normal")
            slopes = draw_slopes(world_seed, self.features, signal, "cvr")
            cvr_coefficients = np.append(intercept, slopes)
        return World(
            seed=world_seed,
            mean_ctr=self.ctr,
            ctr_coefficients=resolved.coefficients(),
            cvr_coefficients=cvr_coefficients,
            hidden=self.hidden,
            hidden_shape=self.hidden_shape,
            ad_spread=self.ad_spread,
            outside=self.outside,
            floors=self.floors,
            users=self.users,
            drift=self.drift,
            bots=self.bots,
        )


@dataclass(frozen=True)
class FittedTraffic(SyntheticTraffic):
    """The traffic that `SyntheticTraffic.fit` returns.

    A request has the features of a logged row, and the price of a row in the same stratum. The
    latent factor is the normal score of that price within the stratum. The click logit is linear
    in the features and that factor. Ad effects and conversions depend on the pool's covariates,
    which `features` counts and `coefficients` refers to.

    pool: the logged rows.
    pricing: the log's auction type, or None if it has wins of both types.
    """

    pool: RequestPool = field(kw_only=True, repr=False)
    pricing: str | None = field(kw_only=True, default="gsp")

    def __post_init__(self) -> None:
        super().__post_init__()
        expected_values = {"features": len(self.pool.covariates), **_VALUES_FIXED_BY_LOG}
        for name, expected in expected_values.items():
            if (value := getattr(self, name)) != expected:
                raise InputError(
                    f"fitted traffic takes {name} from its log: remove {name}={value!r}"
                )
        set_frozen_fields(self, has_mixed_pricing=self.pricing is None)

    def get_column_names(self) -> list[str]:
        """Return the names of the role columns that the traffic supplies."""
        return [*super().get_column_names(), "price"]

    def estimate_feature_bytes(self) -> float:
        """Return the size of one request's features, at double precision."""
        return 8 * len(feature_names(self.pool.features))

    def open(self, seed: int, end: float) -> FittedStream:
        """Return the stream of requests for a run on `seed` that lasts `end` seconds."""
        arrivals = self._create_arrivals(seed, end)
        return FittedStream(self._create_world(seed), arrivals, seed, self.pool)

    def coefficients(self) -> np.ndarray:
        """Return the intercept and then each covariate's slope in the default ad's click logit."""
        return np.array([self._intercept, self.signal] + [0.0] * (self.features - 1))

    @cached_property
    def _intercept(self) -> float:
        noise_std = np.hypot(self.hidden, self.users.taste if self.users else 0.0)
        return solve_pool_intercept(self.pool, self.ctr, self.signal, noise_std)
