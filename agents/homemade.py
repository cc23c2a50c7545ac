"""A custom strategy and pacer: the template for your own agent."""

import rtbsim as rtb
from rtbsim import models, strategies


def compute_bids(requests):
    """Bid 90% of the expected value. Each bid must depend only on its own request."""
    return 0.9 * requests.click_value * requests.pctr


class StepPacer:
    """Lowers the multiplier by 10% if spend is above the plan, and otherwise raises it by 10%."""

    interval = "10min"

    def update(self, status):
        """Return the next multiplier."""
        factor = 0.9 if status.spend > status.planned_spend else 1.1
        return min(1.0, status.multiplier * factor)


def agent():
    """Return the bidder."""
    return rtb.Bidder(
        "homemade",
        model=models.CE(),
        strategy=strategies.PerImpression(compute_bids),
        pacer=StepPacer(),
        retrain_every="4h",
    )
