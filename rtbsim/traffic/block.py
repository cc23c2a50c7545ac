"""A block of consecutive requests. Block boundaries never depend on events."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from rtbsim.columns import feature_names
from rtbsim.models.feature_table import FeatureTable, Vocabularies
from rtbsim.units import MILLION

BLOCK_SIZE = 8192

ZEROS = np.zeros(BLOCK_SIZE)
"""The shared column of a block without outside demand, floors or conversions."""
_UNIT_WEIGHTS = np.full(BLOCK_SIZE, MILLION)


@dataclass(eq=False)
class Block:
    """Up to `BLOCK_SIZE` requests in time order. A default column may be longer than the block.

    start: the index in the run of the first request.
    time: the arrival times, in seconds.
    ctr: the true CTR of the default ad or, on a log, the logged click.
    outside, floor: the outside demand and the floor, in whole billionths.
    cvr: the probability of a conversion after a click.
    weight: the number of requests that each row represents, in whole millionths.
    dense: the variables (variables × requests) on which ad effects depend. In parametric
        synthetic traffic they are the features, named by `names`.
    rows: the rows of a log or of a user's frames.
    vocabularies: the category codes of the features in `rows`, shared by the blocks of a run.
    hidden: the latent factor, where it is known.
    visible_logit: the click logit without the terms that bidders cannot observe.
    find_users: returns the index of each request's user. None if the traffic has no users.
    population: the number of users, if it is known in advance.
    imputed: on a censored log, the masks of the imputed prices and of the imputed clicks.
    """

    start: int
    time: np.ndarray
    ctr: np.ndarray
    outside: np.ndarray = field(default_factory=lambda: ZEROS)
    floor: np.ndarray = field(default_factory=lambda: ZEROS)
    cvr: np.ndarray = field(default_factory=lambda: ZEROS)
    weight: np.ndarray = field(default_factory=lambda: _UNIT_WEIGHTS)
    dense: np.ndarray = field(default_factory=lambda: np.zeros((0, 0), np.float32))
    names: tuple[str, ...] = ()
    rows: pl.DataFrame | None = None
    vocabularies: Vocabularies | None = None
    hidden: np.ndarray | None = None
    visible_logit: np.ndarray | None = None
    find_users: Callable[[], np.ndarray] | None = None
    population: int | None = None
    imputed: tuple[np.ndarray, np.ndarray] | None = None

    def __len__(self) -> int:
        return len(self.time)

    @property
    def has_users(self) -> bool:
        """Whether the traffic identifies users."""
        return self.find_users is not None

    @cached_property
    def user(self) -> np.ndarray:
        """The index of each request's user. Without `has_users`, each request has its own."""
        return self.find_users() if self.find_users else self.start + np.arange(len(self))

    @cached_property
    def feature_table(self) -> FeatureTable:
        """The features as arrays, with categories as integer codes, for all models to share."""
        if self.rows is None:
            return FeatureTable.from_dense(self.names, self.dense)
        return FeatureTable.from_frame(self.frame, self.vocabularies)

    @cached_property
    def frame(self) -> pl.DataFrame:
        """The input of a model's `predict`: `time`, the features, and a log's own `pctr`."""
        if (rows := self._source_rows) is None:
            columns = dict(zip(self.names, self.dense, strict=True))
        else:
            names = ("pctr", *feature_names(rows))
            columns = {name: rows[name] for name in names if name in rows.columns}
        return pl.DataFrame({"time": self.time} | columns)

    @cached_property
    def features(self) -> np.ndarray:
        """The features as one array, requests × features."""
        if (rows := self._source_rows) is None:
            return self.dense.T.astype(float)
        names = feature_names(rows)
        return rows.select(names).to_numpy() if names else np.empty((len(self), 0))

    @cached_property
    def _source_rows(self) -> pl.DataFrame | None:
        """A frame that holds the features, or None if they are `dense`."""
        return self.rows
