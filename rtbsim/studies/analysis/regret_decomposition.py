"""Regret against a bidder that knows the true CTR, decomposed by cause."""

from dataclasses import asdict, dataclass

import numpy as np
import polars as pl

from rtbsim.auction import AuctionRules
from rtbsim.config.bidder import Bidder
from rtbsim.errors import InputError
from rtbsim.results.result import Result
from rtbsim.studies.analysis import traces

_CTR_COLUMNS = ("best_ctr", "true_ctr", "pctr")


@dataclass(frozen=True)
class Regret:
    """The expected profit that was `possible` and `achieved`. The causes add up to `total`.

    ad_choice: entering an ad other than the best one.
    estimation: targeting the slot, or no slot, that is best by pCTR and not by the true CTR.
    pacing: targeting the slot that is best at the paced click value.
    overbidding: winning a better slot than that, or paying more for it than the price to beat.
    underbidding: winning a worse slot or none, also when throttled, capped or out of budget.
    fatigue: showing the ad to users whose CTR earlier impressions had lowered.

    Each cause is conditional on those before it, so one that offsets an earlier error is negative.
    """

    possible: float
    achieved: float
    ad_choice: float
    estimation: float
    pacing: float
    overbidding: float
    underbidding: float
    fatigue: float

    @property
    def total(self) -> float:
        """`possible` minus `achieved`."""
        return self.possible - self.achieved

    @property
    def causes(self) -> pl.DataFrame:
        """The columns `cause` and `regret`, with one row per cause."""
        rows = list(asdict(self).items())[2:]
        return pl.DataFrame(rows, schema=["cause", "regret"], orient="row")


def regret(result: Result, bidder: str) -> Regret:
    """Return the profit that `bidder` lost against one that knows the true CTR and every price.

    That bidder has the same ads, flight, targeting and rivals' bids, and no budget. The burn-in and
    explored requests are excluded.

    result: a finished run on simulated traffic. If `bidder` was not watched, the run is repeated.
    bidder: the bidder's name.
    """
    settings = traces.get_bidder(result, bidder)
    rules = result.market.exchange.rules
    rows = _read_requests(result, rules, settings)
    effects, payments = _list_slot_options(rules, rows)

    def compute_profits(ctr_column: str, value_column: str = "own_value") -> np.ndarray:
        """Return the expected profit of each option on each request."""
        factor = rows[f"{ctr_column}_factor"].fill_nan(np.inf).to_numpy()
        cost = np.multiply(payments, factor, out=np.zeros_like(payments), where=payments > 0)
        return effects[:, None] * (rows[ctr_column] * rows[value_column]).to_numpy() - cost

    weight = rows["request_weight"].to_numpy()
    request_index = np.arange(len(rows))
    true_profits = compute_profits("true_ctr")
    predicted_option = compute_profits("pctr").argmax(axis=0)
    paced_option = compute_profits("pctr", "click_value").argmax(axis=0)
    profit_with_best_ad = compute_profits("best_ctr").max(axis=0) @ weight
    profit_with_chosen_ad = true_profits.max(axis=0) @ weight
    profit_with_pctr = true_profits[predicted_option, request_index] @ weight
    paced_profits = true_profits[paced_option, request_index] * weight
    bidding_loss = paced_profits - rows["profit_without_fatigue"].to_numpy()
    is_underbid = rows["position"].to_numpy() < effects[paced_option] - 1e-9
    achieved = float(rows["profit"].sum())
    return Regret(
        possible=float(profit_with_best_ad),
        achieved=achieved,
        ad_choice=float(profit_with_best_ad - profit_with_chosen_ad),
        estimation=float(profit_with_chosen_ad - profit_with_pctr),
        pacing=float(profit_with_pctr - paced_profits.sum()),
        overbidding=float(bidding_loss @ ~is_underbid),
        underbidding=float(bidding_loss @ is_underbid),
        fatigue=float(rows["profit_without_fatigue"].sum()) - achieved,
    )


def _read_requests(result: Result, rules: AuctionRules, bidder: Bidder) -> pl.DataFrame:
    (trace,) = traces.load_traces(result, bidder.name)
    if "best_ctr" not in trace.collect_schema():
        raise InputError("regret needs the true CTR, which a log lacks: use hindsight(truth=True)")
    payment_factors = {
        f"{column}_factor": traces.compute_payment_factor(rules, bidder, pl.col(column))
        for column in _CTR_COLUMNS
    }
    return (
        trace.filter(traces.select_evaluated_requests(result) & pl.col("eligible"))
        .select(
            *_CTR_COLUMNS,
            "rivals",
            "own_value",
            "click_value",
            "request_weight",
            **payment_factors,
            position=pl.col("position").fill_null(0),
            min_score=traces.compute_min_score(rules, bidder),
            profit_without_fatigue=_compute_expected_profit(rules, bidder, "true_ctr"),
            profit=_compute_expected_profit(rules, bidder, "shown_ctr"),
        )
        .collect()
    )


def _compute_expected_profit(rules: AuctionRules, bidder: Bidder, ctr_column: str) -> pl.Expr:
    ctr = pl.col(ctr_column).fill_nan(0).fill_null(0)
    return ctr * pl.col("own_value") * traces.EXPOSURE - traces.compute_payment(rules, bidder, ctr)


def _list_slot_options(rules: AuctionRules, rows: pl.DataFrame) -> tuple[np.ndarray, np.ndarray]:
    """Return the position effects, from no slot to the best, and each one's minimum payments."""
    slots = np.array(rules.slots)
    scores = np.maximum(rows["rivals"].to_numpy(), rows["min_score"].to_numpy()[:, None])
    payments = rules.pricing.compute_slot_payments(scores, slots).T[::-1]
    return np.append(0, slots[::-1]), np.vstack([np.zeros(len(rows)), payments])
