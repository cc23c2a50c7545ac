"""Run one design of an A/B test on one seed, and total a metric over each arm."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from rtbsim._core import randomness
from rtbsim.config.bidder import Bidder, Budget
from rtbsim.config.click_value import depends_on_request
from rtbsim.errors import InputError
from rtbsim.market import Market
from rtbsim.results.result import Result
from rtbsim.strategies import Strategy
from rtbsim.studies.ab_testing.assignment import (
    Assignment,
    SplitStrategy,
    assign_all,
    assign_by_period,
    assign_by_user,
)
from rtbsim.studies.replication.run_warnings import suppress_run_warnings

DESIGNS = ("user", "campaign", "switchback", "budget-split")
FULL_LAUNCH = "full launch"
METRICS = ("spend", "clicks", "impressions", "profit")
_TREATED_SUFFIX = " (treated)"


@dataclass(frozen=True)
class ABTest:
    """The validated arguments of `experiment` that every design shares."""

    market: Market
    treatment: Strategy | float
    campaigns: list[str]
    metric: str
    period: float

    def __call__(self, task: tuple[str, int]) -> tuple[tuple[float, float], list[list[str]]]:
        """Run a (design, seed) pair.

        Return the control and treated totals and, for the full launch, its two runs' warnings.
        """
        design, seed = task
        if design != FULL_LAUNCH:
            return self._estimate_totals(design, seed), []
        (control, control_warnings), (treated, treated_warnings) = (
            self._run_market(seed, functools.partial(assign_all, is_treated), design)
            for is_treated in (False, True)
        )
        totals = float(control["amount"].sum()), float(treated["amount"].sum())
        return totals, [control_warnings, treated_warnings]

    def _estimate_totals(self, design: str, seed: int) -> tuple[float, float]:
        """Return the control and treated totals of one split run, scaled to the whole market."""
        key = randomness.derive_key(seed, "experiment", design)
        assignment = functools.partial(assign_by_user, key)
        if design == "switchback":
            assignment = functools.partial(assign_by_period, key, self.period)
        if design == "campaign":
            shuffled = np.random.default_rng(seed).permutation(sorted(self.campaigns)).tolist()
            treated_campaigns = shuffled[: len(shuffled) // 2]
            wins, _ = self._run_market(seed, assignment, design, treated_campaigns)
            treated_fraction = len(treated_campaigns) / len(shuffled)
            is_treated = wins["bidder"].is_in(treated_campaigns).to_numpy()
        else:
            wins, _ = self._run_market(seed, assignment, design)
            treated_fraction = 0.5
            is_treated = assignment(wins["user"].to_numpy(), wins["time"].to_numpy())
        amount = wins["amount"].to_numpy()
        return (
            float(amount[~is_treated].sum() / (1 - treated_fraction)),
            float(amount[is_treated].sum() / treated_fraction),
        )

    def _run_market(
        self, seed: int, assignment: Assignment, design: str, treated_campaigns: Sequence[str] = ()
    ) -> tuple[pl.DataFrame, list[str]]:
        """Return the tested campaigns' wins with their `amount` of the metric, and the warnings."""
        tested = []
        untested = []
        for bidder in self.market.bidders:
            if bidder.name not in self.campaigns:
                untested.append(bidder)
            elif design == "budget-split":
                tested += self._split_budget(bidder, assignment)
            elif design == "campaign":
                whole_campaign = functools.partial(assign_all, bidder.name in treated_campaigns)
                tested.append(self._split_strategy(bidder, whole_campaign))
            else:
                tested.append(self._split_strategy(bidder, assignment))
        market = replace(self.market, bidders=[*tested, *untested])
        # The values of a bidder whose value depends on the request are read from its trace.
        reads_values = self.metric == "profit" or bool(market.processes)
        watch = [each.name for each in tested if reads_values and depends_on_request(each.value)]
        with suppress_run_warnings():
            result = market.run(seed, record=True, watch=watch)
        self._validate_process_changes(result, tested, design)
        return self._read_wins(result, tested), result.warnings

    def _split_strategy(
        self, bidder: Bidder, assignment: Assignment, factors: tuple[float, float] = (1, 1)
    ) -> Bidder:
        rules = self.market.exchange.rules
        strategy = SplitStrategy(bidder.strategy, self.treatment, rules, assignment, factors)
        return replace(bidder, strategy=strategy)

    def _split_budget(self, bidder: Bidder, assignment: Assignment) -> list[Bidder]:
        """Return a control and a treated copy of `bidder`, each with half its budget."""
        control = replace(bidder, budget=Budget.from_value(bidder.budget) * 0.5)
        treated = replace(control, name=bidder.name + _TREATED_SUFFIX)
        return [
            self._split_strategy(control, assignment, (1, 0)),
            self._split_strategy(treated, assignment, (0, 1)),
        ]

    def _read_wins(self, result: Result, tested: list[Bidder]) -> pl.DataFrame:
        sales = result.scan_auctions()
        columns = sales.collect_schema()
        values = {
            bidder.name: bidder.value if isinstance(bidder.value, float) else None
            for bidder in tested
        }
        click_value = pl.col("bidder").replace_strict(values, return_dtype=pl.Float64)
        if result.traces:
            clicked = pl.concat(
                result.trace(name)
                .filter(click=1)
                .select("request", "own_value", bidder=pl.lit(name))
                for name in result.traces
            )
            sales = sales.join(clicked, ["request", "bidder"], "left", maintain_order="left")
            click_value = pl.coalesce(click_value, "own_value", 0.0)
        weight = pl.col("weight") if "weight" in columns else pl.lit(1.0)
        clicks = pl.col("click") * weight
        cost = pl.col("cost") * _get_billed_fraction(result)
        amounts = {
            "spend": cost,
            "clicks": clicks,
            "impressions": weight,
            "profit": clicks * click_value - cost,
        }
        wins = sales.filter(
            pl.col("bidder").is_in(list(values)), pl.col("time") >= self.market.burn_in
        )
        user = "user" if "user" in columns else "request"
        return wins.select("bidder", "time", user=user, amount=amounts[self.metric]).collect()

    def _validate_process_changes(self, result: Result, tested: list[Bidder], design: str) -> None:
        """Refuse a process's change to a tested campaign that the estimate cannot follow."""
        if not self.market.processes:
            return
        totals = result.summary.rows_by_key("bidder", named=True, unique=True)
        for bidder in tested:
            row = totals[bidder.name]
            is_value_changed = isinstance(bidder.value, float) and not math.isclose(
                row["value"], row["clicks"] * bidder.value, rel_tol=1e-6, abs_tol=1e-6
            )
            if is_value_changed and self.metric == "profit":
                raise InputError(
                    f'measure="profit" requires a constant click value, but a process changed that '
                    f"of {bidder.name!r}: use another measure, or leave it out of campaigns"
                )
            if design != "budget-split" or bidder.name not in self.campaigns:
                continue
            if bidder.name in result.traces:
                control_values, treated_values = (
                    result.trace(name).select("own_value").collect()
                    for name in (bidder.name, bidder.name + _TREATED_SUFFIX)
                )
                is_value_changed = not control_values.equals(treated_values)
            is_budget_changed = (
                Budget.from_value(result.bidders[bidder.name].budget) != bidder.budget
            )
            is_removed = (
                row["not_targeted"] != totals[bidder.name + _TREATED_SUFFIX]["not_targeted"]
            )
            if is_value_changed or is_budget_changed or is_removed:
                raise InputError(
                    f"a process changed {bidder.name!r}, but not its treated copy in the design "
                    "'budget-split': leave that design out of designs, or it out of campaigns"
                )


def _get_billed_fraction(result: Result) -> pl.Expr:
    """Return the fraction of each bidder's recorded cost that was billed.

    Under click billing, clicks that arrive after a budget is exhausted are not billed. Arms that
    share the budget share that discount in proportion to their cost.
    """
    if "over_delivery" not in result.summary.columns:
        return pl.lit(1.0)
    fraction = pl.col("spend") / (pl.col("spend") + pl.col("over_delivery"))
    fractions = dict(result.summary.select("bidder", fraction.fill_nan(1.0)).iter_rows())
    return pl.col("bidder").replace_strict(fractions, return_dtype=pl.Float64)
