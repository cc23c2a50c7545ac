"""Which parts of its ground truth a traffic knows."""

from rtbsim.errors import InputError
from rtbsim.traffic.base import Traffic
from rtbsim.traffic.log_traffic import LogTraffic
from rtbsim.traffic.synthetic import SyntheticTraffic


def has_ad_ctr(traffic: Traffic) -> bool:
    """Return whether the true CTR of `traffic` depends on the ad."""
    return isinstance(traffic, SyntheticTraffic) or traffic.defines_method("compute_ad_ctr")


def require_mean_ctr(traffic: Traffic, consumer: str) -> None:
    """Raise an `InputError` unless `traffic` knows the mean CTR given the features.

    consumer: the start of the message, which names what needs that mean.
    """
    if isinstance(traffic, SyntheticTraffic) or traffic.defines_method("compute_mean_ctr"):
        return
    if "click" in traffic.get_column_names():
        raise InputError(f"{consumer}, but a log holds no true CTR: use SyntheticTraffic.fit(log)")
    raise InputError(
        f"{consumer}, but {type(traffic).__name__} gives only `true_ctr`, not the mean CTR given "
        "the features: define its method compute_mean_ctr(self, requests, ad)"
    )


def validate_truth_methods(traffic: Traffic) -> None:
    """Refuse a `compute_ad_ctr` or `compute_mean_ctr` that no run of `traffic` would call."""
    for name in filter(traffic.defines_method, ("compute_ad_ctr", "compute_mean_ctr")):
        prefix = f"{type(traffic).__name__} defines {name}"
        if isinstance(traffic, SyntheticTraffic | LogTraffic):
            raise InputError(
                f"{prefix}, which its base class never calls: subclass Traffic instead"
            )
        if "click" in traffic.get_column_names():
            raise InputError(
                f"{prefix}, but its frames have a column `click`, which decides every click: "
                "yield `true_ctr` instead"
            )
