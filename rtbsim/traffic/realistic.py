"""The levels of `SyntheticTraffic.realistic`.

They were measured on a sample of nine iPinYou campaigns (Liao et al., 2014). docs/market.md lists
how, and which of them are assumptions.
"""

from typing import Any

from rtbsim.traffic.settings import Outside, Users
from rtbsim.traffic.structure import Bots, Category, Nonlinearity, Segments

MEDIAN_PRICE_PER_CTR = 0.77
"""The median price over the mean CTR, if a click's value is the mean cost per click and is 1."""
LATENT_CORRELATION = 0.17


def create_realistic_settings(ctr: float, correlation: float) -> dict[str, Any]:
    """Return parameters of `SyntheticTraffic` for a mean CTR of `ctr`.

    correlation: that of the outside demand with the latent factor.
    """
    return {
        "features": 6,
        "signal": 0.72,
        "outside": Outside(
            MEDIAN_PRICE_PER_CTR * ctr,
            spread=0.55,
            correlation=correlation,
            signal=0.11,
            signal_correlation=0.27,
        ),
        "users": Users(20_000_000, taste=0, skew=1),
        "user_features": 6,
        "categories": (
            Category("slot", 4500, skew=0.96, signal=0.58, price_signal=0.52),
            Category("city", 364, skew=0.78, signal=0.23, price_signal=0.08, per_user=True),
            Category("user_agent", 25, skew=2.32, signal=0.33, price_signal=0.02, per_user=True),
        ),
        "segments": Segments(5, signal=0.28, price_ratio=1.8),
        "nonlinearity": Nonlinearity(interactions=0.3),
        "bots": Bots(0.024, price_factor=0.07),
    }
