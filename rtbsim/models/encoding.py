"""The mapping from a log's features to the columns of a linear model."""

import itertools
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, NoReturn, Self

import numpy as np
import polars as pl

from rtbsim.errors import InputError
from rtbsim.models import encoding_kernels as kernels
from rtbsim.models.array_log import ArrayLog, Log, convert_to_frame
from rtbsim.models.categories import compute_offsets
from rtbsim.models.category_index import CategoryIndex, list_categories
from rtbsim.models.design import Design, SparseRows
from rtbsim.models.feature_table import FeatureTable
from rtbsim.models.feature_types import convert_to_categories, convert_to_numeric, get_feature_type

if TYPE_CHECKING:
    from scipy.sparse import csr_array

AD_SLOPE_SCALE = 0.5
"""The scale of the columns of an ad's own slopes, which shrinks them more than shared slopes."""
_NO_OFFSETS = np.zeros(0, np.int64)


@dataclass
class Encoder:
    """Standardises numeric features, and assigns a column to each category and tag.

    A null number is the mean. A null category is a category of its own, and an unseen one has no
    effect. A text feature `ad` gives each ad its own slopes, in addition to the shared ones. The
    columns are: the intercept, `numeric_features`, each of `categories`, and the ads' slopes.

    mean, scale: the mean and the standard deviation of each of `numeric_features`.
    categories: the sorted categories of each other feature.
    crosses_tags: whether each advertiser has its own tags, as it does if there are several.
    feature_types: the type that each of `categories` had in the fit, where that is known.
    """

    numeric_features: list[str]
    mean: np.ndarray
    scale: np.ndarray
    categories: dict[str, pl.Series]
    crosses_tags: bool
    feature_types: dict[str, str] = field(default_factory=dict)
    # The last schema that matched, which the blocks of one traffic source share.
    _matching_dtypes: object = field(default=None, init=False, repr=False, compare=False)

    def __getstate__(self) -> dict[str, object]:
        return {item.name: getattr(self, item.name) for item in fields(self) if item.init}

    @classmethod
    def fit(cls, log: Log) -> Self:
        """Return an encoder for the features of `log`."""
        log = _encode_features(log)
        dtypes = log.feature_dtypes
        numeric_features = [name for name, dtype in dtypes.items() if dtype.is_numeric()]
        moments = [
            kernels.compute_moments(values) for values in _list_numeric(log, numeric_features)
        ]
        mean, std = np.array(moments).reshape(-1, 2).T.copy()
        names = [name for name, dtype in dtypes.items() if not dtype.is_numeric()]
        crosses_tags = "advertiser" in dtypes and _count_advertisers(log) > 1
        return cls(
            numeric_features,
            mean,
            np.where(std > 1e-12 * np.abs(mean), std, 1.0),
            {name: list_categories(log.get_category(name), crosses_tags) for name in names},
            crosses_tags,
            {name: get_feature_type(dtypes[name]) for name in names if dtypes[name] != pl.Null},
        )

    @classmethod
    def fit_design(cls, log: Log) -> tuple[Self, Design]:
        """Return an encoder for the features of `log`, and their design."""
        log = _encode_features(log)
        encoder = cls.fit(log)
        return encoder, encoder.build_design(log)

    @property
    def category_count(self) -> int:
        """The number of categories and tags, over all features."""
        return sum(map(len, self.categories.values()))

    @cached_property
    def width(self) -> int:
        """The number of columns."""
        return self._ad_slopes_start + self._ad_count * len(self.numeric_features)

    def get_category_slices(self) -> dict[str, slice]:
        """Return the columns of each categorical feature."""
        return self._category_slices

    def has_same_features(self, other: Encoder) -> bool:
        """Return whether `other` has the same features, whatever their categories."""
        has_same_numeric = self.numeric_features == other.numeric_features
        return has_same_numeric and list(self.categories) == list(other.categories)

    def add_categories(self, log: Log) -> Encoder:
        """Return this encoder with the categories of `log` added."""
        log = self.encode_log(log)
        categories = {
            name: pl.concat([known, list_categories(log.get_category(name), self.crosses_tags)])
            .unique()
            .sort()
            for name, known in self.categories.items()
        }
        return replace(self, categories=categories)

    def encode_log(self, log: Log) -> ArrayLog:
        """Return `log` with a feature table of its own rows, in the types of the fit."""
        if isinstance(log, ArrayLog) and self._has_fitted_types(log):
            return log.gather_features()
        names = [*self.numeric_features, *self.categories]
        columns = set(log.columns)
        if missing := [name for name in names if name not in columns]:
            raise InputError(f"the log lacks features that the model was fitted on: {missing}")
        frame = match_feature_types(convert_to_frame(log), self)
        schema = frame.schema
        # A column of nulls has no type of its own.
        casts = [
            pl.col(name).cast(pl.Float64)
            for name in self.numeric_features
            if schema[name] == pl.Null
        ]
        casts += [
            pl.col(name).cast(pl.String) for name in self.categories if schema[name].is_numeric()
        ]
        frame = frame.with_columns(casts) if casts else frame
        selected = frame[names] if names else pl.DataFrame(height=frame.height)
        return _encode_features(selected)

    def build_design(self, log: Log) -> Design:
        """Return the single-precision design of `log`."""
        return Design(*self._build_columns(self.encode_log(log), np.float32))

    def build_matrices(self, log: Log) -> tuple[np.ndarray, csr_array | None]:
        """Return the standardised numeric features × rows, and the other columns, as float64."""
        from scipy.sparse import csr_array

        dense, sparse = self._build_columns(self.encode_log(log), np.float64)
        if sparse is None:
            return dense[1:], None
        values = sparse.values if len(sparse.values) else np.ones(len(sparse.columns))
        offsets = sparse.offsets.astype(np.int32) if len(values) < 2**31 else sparse.offsets
        arrays = (values, sparse.columns.view(np.int32), offsets)
        return dense[1:], csr_array(arrays, (dense.shape[1], sparse.width))

    def compute_predictor(self, log: Log, theta: np.ndarray) -> np.ndarray:
        """Return design·`theta` for `log` in double precision, independently for each row."""
        log = self.encode_log(log)
        total = np.full(len(log), theta[0])
        for index, values in enumerate(_list_numeric(log, self.numeric_features)):
            mean = self.mean[index]
            if kernels.add_numeric_terms(
                values, mean, 1 / self.scale[index], theta[1 + index], total
            ):
                self._refuse_infinity(index)
        for name, columns in self._category_slices.items():
            column = log.get_category(name)
            offsets = _NO_OFFSETS if column.offsets is None else column.offsets
            if columns.stop > columns.start:
                lookup = self._category_indices[name].get_lookup(column)
                kernels.add_category_terms(offsets, column.codes, lookup, theta[columns], total)
        if (ad_indices := self._find_ad_indices(log)) is not None:
            slopes = np.pad(self._get_ad_slopes(theta), ((0, 1), (0, 0))).T
            numeric = self._build_dense(log, np.float64)[1:]
            for ad_slopes, values in zip(slopes, numeric, strict=True):
                total += AD_SLOPE_SCALE * ad_slopes.take(ad_indices) * values
        return total

    def remap_coefficients(self, theta: np.ndarray, source: Encoder) -> np.ndarray:
        """Return `theta`, coefficients under `source`, in these columns; 0 for new categories."""
        dense_width = 1 + len(self.numeric_features)
        indices = {
            name: source._category_indices[name].find_labels(categories.to_list())
            for name, categories in self.categories.items()
        }
        parts = [theta[:dense_width]]
        for name, columns in source._category_slices.items():
            parts.append(np.append(theta[columns], 0.0)[indices[name]])
        if "ad" in indices:
            slopes = np.vstack([source._get_ad_slopes(theta), np.zeros(dense_width - 1)])
            parts.append(slopes[indices["ad"]].ravel())
        return np.concatenate(parts)

    def compute_raw_coefficients(
        self, theta: np.ndarray, names: list[str], ad: str | None
    ) -> np.ndarray | None:
        """Return the intercept and a slope for each of `names`, in raw units, for the ad `ad`.

        Returns None if those are not the whole model.
        """
        if set(self.categories) - {"ad"} or set(self.numeric_features) - set(names):
            return None
        intercept = theta[0]
        slopes = theta[1 : 1 + len(self.numeric_features)]
        if self.categories:
            if ad is None:
                return None
            if (index := self._category_indices["ad"].find_labels([ad])[0]) >= 0:
                intercept = intercept + theta[self._category_slices["ad"]][index]
                slopes = slopes + AD_SLOPE_SCALE * self._get_ad_slopes(theta)[index]
        slopes = slopes / self.scale
        slopes_by_name = dict(zip(self.numeric_features, slopes.tolist(), strict=True))
        intercept = intercept - (slopes * self.mean).sum()
        return np.array([intercept, *(slopes_by_name.get(name, 0.0) for name in names)])

    @cached_property
    def _category_indices(self) -> dict[str, CategoryIndex]:
        return {
            name: CategoryIndex(categories, self.crosses_tags)
            for name, categories in self.categories.items()
        }

    @cached_property
    def _category_slices(self) -> dict[str, slice]:
        sizes = map(len, self.categories.values())
        edges = itertools.accumulate(sizes, initial=1 + len(self.numeric_features))
        slices = itertools.starmap(slice, itertools.pairwise(edges))
        return dict(zip(self.categories, slices, strict=True))

    @cached_property
    def _ad_count(self) -> int:
        return len(self.categories.get("ad", ()))

    @cached_property
    def _ad_slopes_start(self) -> int:
        return 1 + len(self.numeric_features) + self.category_count

    def _get_ad_slopes(self, theta: np.ndarray) -> np.ndarray:
        return theta[self._ad_slopes_start :].reshape(self._ad_count, len(self.numeric_features))

    def _has_fitted_types(self, log: ArrayLog) -> bool:
        dtypes = log.feature_dtypes
        if dtypes is self._matching_dtypes:
            return True
        matches = all(
            name in dtypes and dtypes[name].is_numeric() for name in self.numeric_features
        ) and all(
            name in dtypes
            and not dtypes[name].is_numeric()
            and self.feature_types.get(name) in (None, get_feature_type(dtypes[name]))
            for name in self.categories
        )
        if matches:
            self._matching_dtypes = dtypes
        return matches

    def _find_ad_indices(self, log: ArrayLog) -> np.ndarray | None:
        """Return each row's index among the ads, or −1; None if ads have no slopes."""
        if self.width == self._ad_slopes_start:
            return None
        ads = log.get_category("ad")
        lookup = self._category_indices["ad"].get_lookup(ads)
        return lookup.take(ads.codes) if ads.offsets is None else None

    def _refuse_infinity(self, index: int) -> NoReturn:
        name = self.numeric_features[index]
        raise InputError(f"feature {name!r} is infinite in some rows; use null instead")

    def _build_dense(self, log: ArrayLog, dtype: type[np.floating]) -> np.ndarray:
        dense = np.empty((1 + len(self.numeric_features), len(log)), dtype)
        dense[0] = 1
        for index, values in enumerate(_list_numeric(log, self.numeric_features)):
            mean = self.mean[index]
            if kernels.fill_standardized(values, mean, 1 / self.scale[index], dense[1 + index]):
                self._refuse_infinity(index)
        return dense

    def _build_columns(
        self, log: ArrayLog, dtype: type[np.floating]
    ) -> tuple[np.ndarray, SparseRows | None]:
        dense = self._build_dense(log, dtype)
        if self.width == len(dense):
            return dense, None
        features = []
        for name, columns in self._category_slices.items():
            column = log.get_category(name)
            offsets = _NO_OFFSETS if column.offsets is None else column.offsets
            lookup = self._category_indices[name].get_lookup(column)
            features.append((offsets, column.codes, lookup, columns.start - len(dense)))
        counts = np.zeros(len(log), np.int64)
        for feature in features:
            kernels.append_entries(*feature, counts, np.zeros(0, np.uint32))
        if (ad_indices := self._find_ad_indices(log)) is not None:
            counts += (ad_indices >= 0) * len(self.numeric_features)
        offsets = compute_offsets(counts)
        entries = np.empty(offsets[-1], np.uint32)
        values = np.ones(0 if ad_indices is None else len(entries), dtype)
        cursors = offsets[:-1].copy()
        for feature in features:
            kernels.append_entries(*feature, cursors, entries)
        if ad_indices is not None:
            kernels.append_slope_entries(
                ad_indices, dense[1:], AD_SLOPE_SCALE, self.category_count, cursors, entries, values
            )
        return dense, SparseRows(offsets, entries, values, self.width - len(dense))


def match_feature_types[LogType: Log](
    log: LogType, encoder: Encoder | None
) -> LogType | pl.DataFrame:
    """Return `log` with the features that `encoder` knows in the types that they had in its fit."""
    if encoder is None or not isinstance(log, pl.DataFrame | ArrayLog):
        return log
    if isinstance(log, ArrayLog) and encoder._has_fitted_types(log):
        return log
    frame = convert_to_frame(log)
    schema = frame.schema
    converted = [
        convert_to_numeric(frame[name])
        for name in encoder.numeric_features
        if name in schema and not schema[name].is_numeric()
    ]
    for name, categories in encoder.categories.items():
        fitted_type = encoder.feature_types.get(name)
        if name in schema and get_feature_type(schema[name]) != fitted_type:
            converted.append(convert_to_categories(frame[name], fitted_type, categories))
    return frame.with_columns(converted) if converted else frame


def _encode_features(log: Log) -> ArrayLog:
    """Return the features of `log` in a table of its own rows."""
    if isinstance(log, ArrayLog):
        return log.gather_features()
    return ArrayLog({}, FeatureTable.from_frame(log))


def _list_numeric(log: ArrayLog, names: list[str]) -> list[np.ndarray]:
    columns = dict(zip(log.features.dense_names, log.features.dense, strict=True))
    return [columns[name] for name in names]


def _count_advertisers(log: ArrayLog) -> int:
    if "advertiser" in log.features.categories:
        return int(np.count_nonzero(np.bincount(log.get_category("advertiser").codes)))
    return len(np.unique(_list_numeric(log, ["advertiser"])[0]))
