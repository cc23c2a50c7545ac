"""A plain simulator with one SimPy event for each request, click and conversion.

It shares the engine's traffic and single-precision arithmetic, and nothing of its event order,
clearing, ledger or bookkeeping: money here is Python integers and fractions. It builds its own
arguments for strategies, settings and pacers. Its models do not learn.
"""

import copy
import itertools
import math
from collections import Counter
from dataclasses import replace
from fractions import Fraction
from types import SimpleNamespace

import numpy as np
import polars as pl
import simpy

import rtbsim as rtb
from rtbsim import models, pacing, strategies
from rtbsim._core import numerics, randomness
from tests.market.reference_horizon import (
    END,
    FEEDBACK,
    PACER,
    REQUEST,
    RESET,
    Environment,
    PlanPerSecond,
    compute_horizon,
)

BILLION = 10**9
MILLION = 10**6


def to_fraction(amount):
    return Fraction(repr(float(amount)))


def hash_counter(key, counter):
    state = (int(key) + (counter + 1) * 0x9E3779B97F4A7C15) % 2**64
    state = (state ^ (state >> 30)) * 0xBF58476D1CE4E5B9 % 2**64
    state = (state ^ (state >> 27)) * 0x94D049BB133111EB % 2**64
    return state ^ (state >> 31)


def compute_exp32(x):
    out = np.empty(1)
    numerics.fill_exp(1.0, np.array([x], np.float32), out)
    return out[0]


def compute_delay(setting, uniform):
    if not setting.scale:
        return setting.limit
    return min(
        setting.limit,
        -setting.scale * math.log1p(uniform * math.expm1(-setting.limit / setting.scale)),
    )


def compute_price(pricing, scores, positions):
    """Return a slot's price and payment. `scores` and `positions` start at that slot."""
    if pricing == "vcg":
        lost_effects = [upper - lower for upper, lower in itertools.pairwise([*positions, 0])]
        displaced = zip(lost_effects, scores[1 : len(positions) + 1], strict=True)
        payment = math.floor(sum(effect * score for effect, score in displaced))
        return math.floor(payment / positions[0]), payment
    price = {"first": scores[0], "gsp": scores[1]}[pricing]
    return price, math.floor(price * positions[0])


class SingleRequest(SimpleNamespace):
    def __len__(self):
        return 1


class ReferenceBidder:
    def __init__(self, sim, bidder):
        self.sim = sim
        self.bidder = bidder
        self.name = bidder.name
        self.value = bidder.value
        self.strategy = copy.deepcopy(bidder.strategy)
        self.pacer = copy.deepcopy(bidder.pacer)
        self.start = max(sim.env.now, bidder.start, min(ad.start for ad in bidder.ads))
        self.end = bidder.end or math.inf
        self.multiplier = self.throttle = 1.0
        self.stats = Counter()
        self.impression_counts = Counter()
        self.charges = []
        self.wins = []
        self.plan = PlanPerSecond(bidder, sim.market)
        self.period_budget = {"spend": 0, "index": 0}
        self.stop_at = math.inf
        self.totals_at_last_bid = (0, 0)
        self.period = None
        self.assigned_budget = None
        self.budget = bidder.budget
        if self.pacer:
            sim.env.process(self.run_pacer())

    @property
    def budget(self):
        return self.assigned_budget

    @budget.setter
    def budget(self, budget):
        if isinstance(self.assigned_budget, rtb.Budget) and isinstance(budget, int | float):
            amount_name = "total" if self.assigned_budget.per_period is None else "per_period"
            budget = replace(self.assigned_budget, **{amount_name: budget})
        self.assigned_budget = budget
        self.limits = rtb.Budget.from_value(budget)
        period = None if self.limits.per_period is None else self.limits.period
        if period != self.period:
            self.period = period
            self.open_period()
            self.reset_process = period and self.sim.env.process(self.run_resets())
        self.set_limits()

    def get_value(self):
        """Return the click value of the current request."""
        if isinstance(self.value, int | float):
            return self.value
        return self.compute_values(
            self.sim.block, slice(self.sim.row_index, self.sim.row_index + 1)
        )[0]

    def compute_values(self, block, rows):
        frame = block.frame[rows]
        if isinstance(self.value, pl.Expr):
            return frame.with_columns(value=self.value)["value"].cast(pl.Float64).to_numpy()
        requests = SimpleNamespace(
            frame=frame,
            time=block.time[rows],
            features=frame.select("x0", "x1").to_numpy().astype(float),
            user=block.user[rows],
            floor=block.floor[rows] / BILLION,
        )
        return self.value(requests)

    def compute_mean_value(self):
        if isinstance(self.value, int | float):
            return self.value
        block = self.sim.block or self.sim.previous_block
        rows = slice(0, len(block))
        is_counted = block.time < self.sim.market.end
        if self.bidder.targeting is not None:
            is_targeted = block.frame.select(self.bidder.targeting).to_series().to_numpy()
            is_counted &= is_targeted if (is_counted & is_targeted).any() else True
        weights = block.weight[rows] * is_counted
        return self.compute_values(block, rows) @ weights / max(weights.sum(), 1)

    def open_period(self):
        self.period_budget = {
            "spend": 0,
            "index": self.period_budget["index"] + 1,
            "opened_at": self.sim.env.now,
            "prior_spend": self.stats["spend"],
            "prior_requests": self.stats["flight_requests"],
        }

    def set_limits(self):
        def to_billionths(amount):
            return (
                round(to_fraction(amount) * BILLION)
                if amount is not None and self.limits.enforce
                else math.inf
            )

        self.limit = to_billionths(self.limits.total)
        self.period_budget["limit"] = to_billionths(self.limits.per_period)
        if self.compute_remaining(self.period_budget):
            self.stop_at = math.inf
        else:
            latency = (
                self.limits.stop_latency if min(self.limit, self.period_budget["limit"]) else 0
            )
            self.stop_at = min(self.stop_at, self.sim.env.now + latency)

    def run_resets(self):
        env = self.sim.env
        for index in itertools.count(1):
            if max(env.now, self.start) < index * self.period < self.end:
                yield env.schedule_at(index * self.period, RESET)
                if self.reset_process is not env.active_process or env.now >= self.end:
                    return
                self.open_period()
                self.set_limits()
            elif index * self.period >= self.end:
                return

    def compute_remaining(self, period_budget):
        return max(
            0,
            min(self.limit - self.stats["spend"], period_budget["limit"] - period_budget["spend"]),
        )

    def charge_budget(self, period_budget, amount):
        if not self.limits.stop_latency:
            amount = min(amount, self.compute_remaining(period_budget))
        self.stats["spend"] += amount
        now = self.sim.env.now
        self.charges.append(
            ((now, now == self.sim.last_request_time), period_budget["index"], amount)
        )
        period_budget["spend"] += amount
        if self.limits.stop_latency and not self.compute_remaining(self.period_budget):
            self.stop_at = min(self.stop_at, self.sim.env.now + self.limits.stop_latency)
        return amount

    def create_auction(self, **request_fields):
        horizon = compute_horizon(self)
        spend = self.stats["spend"]
        impressions = self.stats["impressions"]
        last_spend, last_impressions = self.totals_at_last_bid
        self.totals_at_last_bid = spend, impressions
        prior_spend = self.period_budget["prior_spend"] if self.period else 0
        prior_requests = self.period_budget["prior_requests"] if self.period else 0
        return SimpleNamespace(
            time=self.sim.env.now,
            time_left=horizon.end - self.sim.env.now,
            value=self.get_value(),
            budget=horizon.budget,
            remaining=max(0.0, horizon.budget - (spend - prior_spend) / BILLION),
            seen=(self.stats["flight_requests"] - prior_requests) / MILLION,
            last_won=impressions > last_impressions,
            last_cost=(spend - last_spend) / BILLION,
            **request_fields,
        )

    def sum_reported_spend(self, period_index=None):
        """Sum the charges before the requests of the instant `report_lag` ago."""
        cutoff = self.sim.env.now - self.sim.settings.report_lag, True
        return sum(
            amount
            for instant, index, amount in self.charges
            if instant < cutoff and period_index in (None, index)
        )

    def create_status(self, previous_time, changes):
        now = self.sim.env.now
        start, end, budget = compute_horizon(self)

        def compute_share(since, until):
            horizon_area = self.plan.integrate_rate(start, end)
            return self.plan.integrate_rate(since, until) / horizon_area if horizon_area else 0.0

        share_done = compute_share(start, now)
        spend = self.sum_reported_spend(self.period and self.period_budget["index"]) / BILLION
        wins = np.array(self.wins, [(name, float) for name in ("time", "pctr", "cost", "weight")])
        self.wins = []
        return SimpleNamespace(
            time=now,
            time_left=end - now,
            period=self.period_budget["index"],
            budget=budget,
            spend=spend,
            remaining=max(0.0, budget - spend),
            planned_spend=budget * share_done if share_done else 0.0,
            share_done=share_done,
            share_last=compute_share(previous_time, now),
            share_next=compute_share(now, min(end, now + self.pacer.interval)),
            multiplier=self.multiplier,
            click_value=self.compute_mean_value(),
            elapsed=now - previous_time,
            requests=changes["flight_requests"] / MILLION,
            bids=changes["bids"] / MILLION,
            wins=changes["impressions"] / MILLION,
            cost=changes["spend"] / BILLION,
            clicks=changes["reported_clicks"] / MILLION,
            value=changes["reported_value"],
            conversions=changes["reported_conversions"] / MILLION,
            conversion_value=changes["reported_conversion_value"],
            predicted_clicks=changes["predicted_clicks"],
            predicted_value=changes["predicted_value"],
            won=wins if self.pacer.itemised else None,
            relative_eligibility=self.plan.compute_eligibility(previous_time, now),
        )

    def run_pacer(self):
        env = self.sim.env
        previous_time = self.start
        previous_totals = Counter()
        for index in itertools.count():
            yield env.schedule_at(self.start + index * self.pacer.interval, PACER)
            if env.now >= self.end:
                return
            totals = self.stats.copy()
            totals["spend"] = self.sum_reported_spend()
            status = self.create_status(previous_time, totals - previous_totals)
            previous_time = env.now
            previous_totals = totals
            output = self.pacer.update(status)
            control = output if isinstance(output, pacing.Control) else pacing.Control(output)
            self.multiplier = control.multiplier
            self.throttle = control.throttle


class ReferenceSimulator:
    def __init__(self, market, seed):
        self.market = market
        self.seed = seed
        self.settings = market.exchange
        self.env = Environment()
        self.traffic_settings = market.traffic
        self.has_own_ad_ctr = "compute_ad_ctr" in vars(type(market.traffic))
        self.stream = market.traffic.open(seed, market.end)
        self.positions = [to_fraction(position) for position in self.settings.slots]
        self.exchange = SimpleNamespace(reserve=self.settings.reserve)
        self.traffic = self
        self.bidders = {}
        self.sales = []
        self.fatigue_expiry_times = {}
        self.outside_revenue = 0
        self.block = self.stream.read_block()
        self.row_index = 0
        self._rate = 1.0
        self.cache = {}
        self.in_flight = []
        self.last_request_time = None
        for bidder in market.bidders:
            self.add(bidder)
        self.arrivals = self.env.process(self.run_arrivals())
        for script in market.processes:
            self.env.process(script(self))
        self.env.run(self.env.schedule_at(market.end, END))
        for _, _, deliver in sorted(self.in_flight):
            deliver()

    def add(self, bidder):
        self.bidders[bidder.name] = ReferenceBidder(self, bidder)

    def remove(self, name):
        self.bidders[name].end = min(self.bidders[name].end, self.env.now)

    @property
    def rate(self):
        return self._rate

    @rate.setter
    def rate(self, rate):
        if rate != self._rate:
            self._rate = rate
            self.cache = {}
            self.block = self.stream.redraw_at_rate(self.block, self.row_index, self.env.now, rate)
            self.arrivals.interrupt()

    def run_arrivals(self):
        while self.block is not None:
            try:
                yield self.env.schedule_at(float(self.block.time[self.row_index]), REQUEST)
            except simpy.Interrupt:
                continue
            self.request_id = self.block.start + self.row_index
            self.last_request_time = self.env.now
            self.run_auction()
            self.row_index += 1
            if self.row_index == len(self.block):
                self.previous_block = self.block
                self.block = self.stream.read_block()
                self.row_index = 0
                self.cache = {}

    def get_key(self, *labels):
        if labels not in self.cache:
            self.cache[labels] = randomness.derive_key(self.seed, *labels)
        return self.cache[labels]

    def draw_uniform(self, counter, *labels):
        return ((hash_counter(self.get_key(*labels), counter) >> 12) + 0.5) / 2**52

    def draw_normal(self, counter, *labels):
        return float(randomness.get_quantiles()[hash_counter(self.get_key(*labels), counter) >> 48])

    def predict_block(self, model, ad):
        if (model, ad) not in self.cache:
            if isinstance(model, models.Oracle) and self.has_own_ad_ctr:
                pctr = self.compute_own_ctr(ad, model.hidden)
            elif isinstance(model, models.Oracle):
                pctr = self.stream.compute_true_ctr(self.block, ad, model.hidden)
            elif isinstance(model, models.Logistic) and self.stream.names is not None:
                logit = np.empty(len(self.block), np.float32)
                pctr = np.empty(len(self.block))
                numerics.fill_linear(np.float32(model.coefficients), self.block.dense, logit)
                numerics.fill_sigmoid(logit, pctr)
            else:
                pctr = model.predict(self.block.frame)
            self.cache[model, ad] = pctr
        return self.cache[model, ad]

    def compute_own_ctr(self, ad, hidden):
        rows = self.block.rows
        if not hidden:
            return np.array(self.traffic_settings.compute_mean_ctr(rows, ad))
        return np.array(self.traffic_settings.compute_ad_ctr(rows, ad) if ad else rows["true_ctr"])

    def is_targeted(self, bidder):
        if bidder.targeting is None:
            return True
        key = "targeted", bidder.name
        if key not in self.cache:
            self.cache[key] = self.block.frame.select(bidder.targeting).to_series()
        return self.cache[key][self.row_index]

    def create_requests(self, runtime, pctr, quality, click_value):
        frame = self.block.frame.slice(self.row_index, 1)
        row = frame.row(0, named=True)
        fields = {
            "time": self.env.now,
            "features": [row["x0"], row["x1"]],
            "user": self.block.user[self.row_index],
            "floor": self.block.floor[self.row_index] / BILLION,
            "pctr": pctr,
            "quality": quality,
            "click_value": click_value,
            "random": self.draw_uniform(self.request_id, "strategy", runtime.name),
        }
        arrays = {name: np.array([value]) for name, value in fields.items()}
        return SingleRequest(frame=frame, **arrays)

    def compute_bid(self, runtime):
        """Return the bidder's bid, or the reason why it has none."""
        bidder = runtime.bidder
        block = self.block
        row_index = self.row_index
        now = self.env.now
        settings = self.settings
        if not runtime.start <= now < runtime.end:
            return "not_targeted"
        ad = max(
            (ad.name for ad in bidder.ads if ad.start <= now),
            key=lambda name: (
                self.predict_block(bidder.model, name)[row_index],
                self.draw_uniform(self.request_id, "choice", runtime.name, name or "") * 2**20 % 1,
            ),
        )
        pctrs = self.predict_block(bidder.model, ad)
        qualities = self.predict_block(settings.quality, ad) if settings.quality else pctrs
        pctr = pctrs[row_index]
        quality = qualities[row_index]
        strategy = runtime.strategy
        weight = float(np.array([quality]).__pow__(settings.squash)[0]) if quality else 0.0
        value = runtime.get_value()
        scale = value * runtime.multiplier
        if isinstance(strategy, strategies.Truthful):
            if settings.billing == "click" or not settings.quality:
                unscaled = weight
            else:
                unscaled = pctr if settings.squash == 1 else pctr / (quality or math.inf) * weight
        elif isinstance(strategy, strategies.PerAuction):
            auction = runtime.create_auction(
                pctr=pctr,
                floor=block.floor[row_index] / BILLION,
                random=self.draw_uniform(self.request_id, "strategy", runtime.name),
                is_targeted=self.is_targeted(bidder),
            )
            unscaled = strategy.rule(strategy.state, auction)
            scale = runtime.multiplier
        else:
            is_paced = strategy.paces_click_value
            requests = self.create_requests(runtime, pctr, quality, scale if is_paced else value)
            unscaled = float(np.ravel(strategy.bids(requests))[0]) * (
                weight if strategy.per_click else 1
            )
            scale = float(runtime.multiplier > 0) if is_paced else runtime.multiplier
        score = round(unscaled * (scale * BILLION))
        jitter = bidder.jitter
        if jitter and self.draw_uniform(2 * self.request_id, "jitter", runtime.name) < jitter.share:
            normal = self.draw_normal(2 * self.request_id + 1, "jitter", runtime.name)
            score = round(score * compute_exp32(jitter.spread * normal))

        if not self.is_targeted(bidder):
            return "not_targeted"
        cap_key = bidder.cap and (block.user[row_index], now // (bidder.cap.period or math.inf))
        if cap_key and runtime.impression_counts[cap_key] >= bidder.cap.impressions:
            return "capped"
        probability = (
            runtime.throttle(np.array([pctr]))[0]
            if callable(runtime.throttle)
            else runtime.throttle
        )
        if self.draw_uniform(self.request_id, "throttle", runtime.name) >= probability:
            return "throttled"

        remaining = runtime.compute_remaining(runtime.period_budget)
        score_limit = math.inf
        if runtime.limits.stop_latency:
            score_limit = 0 if remaining == 0 and now >= runtime.stop_at else score_limit
        elif remaining < math.inf and (settings.billing == "impression" or remaining == 0):
            score_limit = math.floor(remaining / self.positions[0])
        if score_limit == 0:
            return "out_of_budget"
        if score == 0:
            return "no_bid"
        min_score = round(
            settings.click_reserve * BILLION * (weight if strategy.per_click else quality)
        )
        return SimpleNamespace(
            runtime=runtime,
            score=min(score, score_limit),
            is_budget_limited=score > score_limit,
            min_score=min_score,
            ad=ad,
            cap_key=cap_key,
            weight=weight,
            quality=quality,
            tie_break=hash_counter(self.get_key("lot", runtime.name), self.request_id),
            pctr=pctr,
        )

    def run_auction(self):
        block = self.block
        row_index = self.row_index
        settings = self.settings
        weight = int(block.weight[row_index])
        eligible_bids = []
        reserve = max(
            int(block.floor[row_index]), round(to_fraction(self.exchange.reserve) * BILLION)
        )
        explored = self.draw_uniform(self.request_id, "explore") < settings.explore
        for runtime in self.bidders.values():
            bid = self.compute_bid(runtime)
            runtime.stats["requests"] += weight
            runtime.stats["flight_requests"] += weight * (self.env.now >= runtime.start)
            if isinstance(bid, str):
                runtime.stats[bid] += weight
                continue
            runtime.stats["bids"] += weight
            if bid.score < bid.min_score or (bid.score < reserve and not explored):
                reason = "out_of_budget" if bid.is_budget_limited else "below_reserve"
                runtime.stats[reason] += weight
            else:
                eligible_bids.append(bid)
        if block.outside[row_index] >= max(reserve, 1) and not explored:
            tie_break = -1 if self.traffic_settings.win_ties else 2**64
            eligible_bids.append(
                SimpleNamespace(
                    runtime=None,
                    score=int(block.outside[row_index]),
                    tie_break=tie_break,
                    min_score=0,
                )
            )
        eligible_bids.sort(
            key=lambda bid: (0 if explored else bid.score, bid.tie_break), reverse=True
        )
        scores = [bid.score for bid in eligible_bids] + [0] * (len(self.positions) + 1)
        propensity = None
        if explored and eligible_bids:
            propensity = settings.explore * min(1.0, len(self.positions) / len(eligible_bids))
        for slot, bid in enumerate(eligible_bids):
            if slot >= len(self.positions):
                if bid.runtime:
                    reason = "out_of_budget" if bid.is_budget_limited else "outbid"
                    bid.runtime.stats[reason] += weight
                continue
            min_score = max(reserve, bid.min_score)
            if explored:
                price = min(min_score, bid.score)
                payment = math.floor(price * self.positions[slot])
            else:
                ranked_scores = [
                    bid.score,
                    *(max(score, min_score) for score in scores[slot + 1 :]),
                ]
                price, payment = compute_price(
                    settings.pricing, ranked_scores, self.positions[slot:]
                )
            self.settle_slot(bid, slot, price, payment, weight, propensity)

    def settle_slot(self, bid, slot, price, payment, weight, propensity):
        runtime = bid.runtime
        settings = self.settings
        now = self.env.now
        cost = payment * weight // MILLION
        click = False
        if runtime is None:
            self.outside_revenue += cost
        else:
            if settings.billing == "impression":
                if settings.squash != 1 and runtime.strategy.per_click:
                    payment = math.floor(payment * (bid.quality / bid.weight))
                uncapped_cost = payment * weight // MILLION
                if (
                    cost := runtime.charge_budget(runtime.period_budget, uncapped_cost)
                ) < uncapped_cost:
                    bought_weight = math.floor(weight * (cost / uncapped_cost))
                    runtime.stats["out_of_budget"] += weight - bought_weight
                    weight = bought_weight
            runtime.stats["impressions"] += weight
            runtime.impression_counts[bid.cap_key] += 1
            probability = self.compute_true_ctr(bid.ad) * float(self.positions[slot])
            runtime.stats["expected_clicks"] += probability * weight / MILLION
            exposure = float(self.positions[slot]) * weight / MILLION
            runtime.stats["predicted_clicks"] += bid.pctr * exposure
            runtime.stats["predicted_value"] += bid.pctr * exposure * runtime.get_value()
            expected_cost = cost / BILLION
            if settings.billing == "click":
                expected_cost = price / BILLION / bid.weight * bid.quality * exposure
            runtime.wins.append((now, bid.pctr, expected_cost, weight / MILLION))
            impression_id = self.request_id * 64 + slot
            click = self.draw_uniform(impression_id, "click") < probability
            if settings.billing == "click":
                cost = math.floor(price / bid.weight) * weight // MILLION if click else 0
            if click:
                self.record_click(
                    runtime, impression_id, weight, cost if settings.billing == "click" else 0
                )
        name = runtime and runtime.name
        self.sales.append(
            (
                self.request_id,
                now,
                slot,
                name,
                bid.score / BILLION,
                price / BILLION,
                cost / BILLION,
                click,
                propensity,
            )
        )

    def compute_true_ctr(self, ad):
        ctr = self.block.ctr[self.row_index]
        users = self.traffic_settings.users
        now = self.env.now
        if ad is not None and self.stream.has_true_ctr:
            ctr = self.predict_block(models.Oracle(), ad)[self.row_index]
        if users and users.fatigue:
            time_to_expiry = max(
                0.0, self.fatigue_expiry_times.get((ad, self.block.user[self.row_index]), 0.0) - now
            )
            self.fatigue_expiry_times[ad, self.block.user[self.row_index]] = float(
                np.float32(now + time_to_expiry + users.recovery)
            )
            scaled_ctr = ctr * compute_exp32(-users.fatigue * time_to_expiry / users.recovery)
            ctr = scaled_ctr / (1 - ctr + scaled_ctr)
        return ctr

    def record_click(self, runtime, impression_id, weight, charge):
        stats = runtime.stats
        period_budget = runtime.period_budget
        conversions = self.traffic_settings.conversions
        stats["clicks"] += weight
        value = runtime.get_value() * (weight / MILLION)
        stats["value"] += value

        def report_click():
            stats.update(reported_clicks=weight, reported_value=value)
            if charge:
                stats["over_delivery"] += charge - runtime.charge_budget(period_budget, charge)

        due = self.env.now + compute_delay(
            self.traffic_settings.click_delay, self.draw_uniform(impression_id, "delay")
        )
        self.schedule_feedback(due, 2 * impression_id, report_click)
        if (
            conversions
            and self.draw_uniform(3 * impression_id, "conversion") < self.block.cvr[self.row_index]
        ):
            conversion_delay = compute_delay(
                conversions.delay, self.draw_uniform(3 * impression_id + 1, "conversion")
            )
            if conversion_delay <= conversions.window:
                stats["conversions"] += weight
                spread = conversions.spread
                log_factor = (
                    spread * self.draw_normal(3 * impression_id + 2, "conversion") - spread**2 / 2
                )
                report = {
                    "reported_conversions": weight,
                    "reported_conversion_value": conversions.value
                    * math.exp(log_factor)
                    * weight
                    / MILLION,
                }
                self.schedule_feedback(
                    due + conversion_delay, 2 * impression_id + 1, lambda: stats.update(report)
                )

    def schedule_feedback(self, due, order, deliver):
        if due < self.market.end:
            self.env.schedule_at(due, FEEDBACK).callbacks.append(lambda _: deliver())
        else:
            self.in_flight.append((due, order, deliver))
