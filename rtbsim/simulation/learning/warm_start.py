"""Loads a warm-start log and makes its features agree with the traffic's."""

import polars as pl

from rtbsim.columns import feature_names
from rtbsim.errors import InputError, format_parameter


def load_warm_start(source: object, traffic_schema: pl.Schema, with_ad: bool) -> pl.DataFrame:
    """Return the checked log, with exactly the features in `traffic_schema`.

    source: a path or a frame. with_ad: whether to keep the feature `ad`.
    """
    from rtbsim import logs

    log = logs.load_log(source).lazy().collect()
    traffic_features = feature_names(pl.DataFrame(schema=traffic_schema))
    if missing := [name for name in traffic_features if name not in log]:
        raise InputError(f"the log lacks the feature {missing[0]!r}, which the traffic has")
    retained = {*traffic_features, *["ad"] * with_ad}
    log = log.drop(name for name in feature_names(log) if name not in retained)
    log = logs.align_feature_types(log, traffic_schema)
    for name in traffic_features:
        _check_feature_type(name, log.schema[name], traffic_schema[name])
    return log


def _check_feature_type(name: str, log_dtype: pl.DataType, traffic_dtype: pl.DataType) -> None:
    log_type = _describe_feature_type(log_dtype)
    traffic_type = _describe_feature_type(traffic_dtype)
    if log_type != traffic_type and pl.Null not in (log_dtype, traffic_dtype):
        raise InputError(
            f"the feature {name!r} holds {log_type} in the log but {traffic_type} in the traffic: "
            f"give it one type, as by reading both with "
            f"{format_parameter('columns', {name: 'category'})}"
        )


def _describe_feature_type(dtype: pl.DataType) -> str:
    if dtype.is_numeric():
        return "numbers"
    if dtype == pl.Boolean:
        return "Booleans"
    return "lists" if dtype.is_nested() else "text"
