"""Validates that built-in pacers and strategies have the budget, data and market that they need."""

from collections.abc import Iterator
from dataclasses import fields, is_dataclass

from rtbsim import pacing, strategies
from rtbsim.config.bidder import Bidder, Budget
from rtbsim.config.click_value import ClickValue, depends_on_request
from rtbsim.config.market import MarketConfig
from rtbsim.errors import InputError
from rtbsim.pacing.protocol import get_goal

# Types are compared exactly, since a user's subclass may read what its base class does not.
_THROTTLES = (pacing.AsFastAsPossible, pacing.Throttle, pacing.Smart)
_BUDGET_PARAMETERS: dict[type, tuple[str, ...]] = {
    pacing.Dual: ("step",),
    pacing.ReturnOnSpend: ("step", "coupling"),
    pacing.ModelPredictive: ("step", "memory"),
    pacing.Recommended: ("drift", "gain"),
    pacing.PID: ("kp", "ki", "kd", "low", "high"),
}
"""For each pacer that takes a goal, the parameters that act only on a budget."""
_QUALITY_INDEPENDENT_STRATEGIES = (
    strategies.Truthful,
    strategies.Linear,
    strategies.Logged,
    strategies.ORTB,
    strategies.Shading,
)


def validate_goal(market: MarketConfig, bidder: Bidder) -> None:
    """Raise an `InputError` if a goal of `bidder` refers to outcomes that `market` lacks."""
    conversions = market.traffic.conversions
    for component in (bidder.pacer, bidder.strategy):
        goal = get_goal(component)
        if goal is None or not (goal.cpa or goal.maximise == "conversions"):
            continue
        if not conversions:
            raise InputError(
                f"bidder {bidder.name!r} has goal={goal!r}, but the traffic has no conversions: "
                "pass conversions=Conversions(...) to the traffic"
            )
        if goal.ros and not conversions.value:
            raise InputError(
                f"bidder {bidder.name!r} has goal={goal!r}, but conversions have value=0: "
                "limit cpa instead of ros"
            )


def validate_goal_for_value(bidder: Bidder, value: ClickValue) -> None:
    """Refuse to maximise clicks with bids that follow a `value` that depends on the request."""
    strategy = bidder.strategy
    follows_value = (
        type(strategy) in (strategies.Truthful, pacing.DualDescent) or strategy.paces_click_value
    )
    if not (follows_value and depends_on_request(value)):
        return
    for goal in map(get_goal, (bidder.pacer, strategy)):
        if goal is not None and goal.maximise == "clicks":
            raise InputError(
                f"bidder {bidder.name!r} has goal={goal!r}, but its bids follow a value that "
                'depends on the request: use Goal("value"), or a constant value'
            )


def find_unused_quality(market: MarketConfig) -> Iterator[str]:
    """Yield a message if no score and no price depends on the exchange's `quality` model."""
    exchange = market.exchange
    if exchange.quality is None or not exchange.rules.is_quality_independent:
        return
    if all(
        type(bidder.strategy) in _QUALITY_INDEPENDENT_STRATEGIES
        or isinstance(bidder.strategy, strategies.PerAuction)
        for bidder in market.bidders
    ):
        yield (
            f"quality={exchange.quality!r:.60} has no effect with billing='impression', where "
            "every strategy in this market scores by its own pCTR: pass billing='click', or bid "
            "with strategies.PerClick(lambda requests: requests.click_value)"
        )


def find_unused_bidding_settings(market: MarketConfig, bidder: Bidder) -> Iterator[str]:
    """Yield a message for each setting of the pacer or strategy of `bidder` that has no effect."""
    budget = Budget.from_value(bidder.budget)
    if not budget.has_limit and not market.processes:
        for setting in _find_settings_that_need_a_budget(bidder):
            yield f"{setting} has no effect without a budget: pass budget=..."
    if bidder.retrain_every is None and bidder.warm_start is None:
        for setting in _find_settings_that_need_a_log(bidder):
            yield f"{setting} never learns with retrain_every=None and warm_start=None"
    strategy = bidder.strategy
    strategy_plan = strategy.plan if type(strategy) is pacing.DualDescent else None
    if strategy_plan is not None and bidder.plan not in ("traffic", strategy_plan):
        yield f"plan={bidder.plan!r} has no effect, since DualDescent has plan={strategy_plan!r}"


def _find_settings_that_need_a_budget(bidder: Bidder) -> Iterator[str]:
    pacer = bidder.pacer
    strategy = bidder.strategy
    if type(strategy) is pacing.DualDescent:
        yield "strategy=DualDescent(...)"
    if type(strategy) is strategies.RLB and (not strategy.learns or strategy.episode is not None):
        yield "strategy=RLB(...) with prices or episode"
    if type(pacer) in _THROTTLES:
        yield f"pacer={type(pacer).__name__}(...)"
    if type(pacer) not in _BUDGET_PARAMETERS or (goal := get_goal(pacer)) is None:
        return
    if isinstance(pacer, pacing.PID) and pacer.target is not None:
        return
    if not goal.limited:
        yield f"pacer={type(pacer).__name__}(...), whose goal has no cost limit,"
        return
    assert is_dataclass(pacer)
    for field in fields(pacer):
        value = getattr(pacer, field.name)
        if field.name in _BUDGET_PARAMETERS[type(pacer)] and value != field.default:
            yield f"{type(pacer).__name__} {field.name}={value!r}"


def _find_settings_that_need_a_log(bidder: Bidder) -> Iterator[str]:
    strategy = bidder.strategy
    if type(bidder.pacer) is pacing.ModelPredictive:
        yield "pacer=ModelPredictive(...)"
    if type(strategy) is strategies.Shading and strategy.landscape is None:
        yield f"strategy={strategy!r}"
    if type(strategy) is strategies.ORTB and strategy.c is None:
        yield f"strategy={strategy!r}"
    if type(strategy) is strategies.RLB and strategy.learns:
        yield "strategy=RLB(prices=None)"
    if type(strategy) is strategies.TargetCPA and strategy.has_custom_model:
        yield f"TargetCPA model={strategy.model!r:.60}"
