"""Finds the price and slope settings of synthetic traffic that have nothing to act on."""

from collections.abc import Iterator

from rtbsim.traffic import SyntheticTraffic


def find_unused_structure(traffic: SyntheticTraffic) -> Iterator[str]:
    """Yield a message for each such setting of `traffic`."""
    outside = traffic.outside
    segments = traffic.segments
    if not traffic.features and segments and segments.signal:
        yield f"Segments signal={segments.signal!r} has no effect with features=0"
    if outside is None:
        for name, value in _list_price_effects(traffic):
            yield f"{name}={value!r} has no effect with outside=None"
        return
    if not traffic.features and outside.signal:
        yield f"Outside signal={outside.signal!r} has no effect with features=0"
    has_price_signal = outside.signal or any(each.price_signal for each in traffic.categories)
    if outside.signal_correlation and not has_price_signal:
        yield (
            f"Outside signal_correlation={outside.signal_correlation!r} has no effect without "
            "Outside signal or a Category price_signal"
        )


def _list_price_effects(traffic: SyntheticTraffic) -> Iterator[tuple[str, float]]:
    for category in traffic.categories:
        if category.price_signal:
            yield f"Category {category.name!r} price_signal", category.price_signal
    if traffic.segments and traffic.segments.price_ratio != 1:
        yield "Segments price_ratio", traffic.segments.price_ratio
    if traffic.nonlinearity and traffic.nonlinearity.price_slope:
        yield "Nonlinearity price_slope", traffic.nonlinearity.price_slope
    if traffic.bots and traffic.bots.price_factor != 1:
        yield "Bots price_factor", traffic.bots.price_factor
