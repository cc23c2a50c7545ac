"""Markets that learn, pace and target, timed against the release in the same run.

`python benchmarks/learning.py NAME [SCALE [WORLD_SEED]]` times one workload on this checkout.
The fitted market needs the real logs in `RTBSIM_DATA`.
"""

import json
import os
import sys
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path

import numpy as np
import polars as pl
from timing import extract_release, read_peak_megabytes, run_python

import rtbsim as rtb
from rtbsim import models, pacing, strategies

WARM_UP_SCALE = 0.05


class WrappedModel:
    """A user's model: it fits and predicts through polars frames."""

    uses_weights = True
    min_clicks = 20

    def __init__(self):
        self.model = models.CE()

    @property
    def fitted(self):
        return self.model.fitted

    def fit(self, log):
        self.model.fit(log)
        return self

    def predict(self, log):
        return self.model.predict(log)


class ProportionalPacer:
    """A user's pacer."""

    interval = "5min"

    def update(self, status):
        shortfall = (status.planned_spend - status.spend) / status.budget
        return min(max(status.multiplier * (1 + 5 * shortfall), 0.01), 1.0)


def create_learners(count, has_own_ads=False, **settings):
    model_classes = islice(cycle([models.CE, models.EU, models.RR, models.IV]), count)
    return [
        rtb.Bidder(
            f"learner {index}",
            ad=f"ad {index}" if has_own_ads else None,
            **{"model": model_class(), "pacer": pacing.Dual()} | settings,
        )
        for index, model_class in enumerate(model_classes)
    ]


def run_market(market):
    result = market.run(seed=1)
    return result.exchange["requests"].sum(), result.summary["expected_profit"].sum()


def prepare_market(traffic, bidders, duration, **exchange_settings):
    market = rtb.Market(traffic, bidders, rtb.Exchange(**exchange_settings), duration)
    return partial(run_market, market)


def prepare_campaign(scale, world_seed, duration="7d", budget=1500, **settings):
    outside = rtb.Outside(correlation=0.3)
    traffic = rtb.SyntheticTraffic(1e6 * scale, outside=outside, world_seed=world_seed)
    bidders = create_learners(4, budget=budget * scale, retrain_every="3h", **settings)
    return prepare_market(traffic, bidders, duration, slots=[1, 0.6], reserve=0.0002)


def prepare_many_learners(scale, world_seed):
    traffic = rtb.SyntheticTraffic(2e6 * scale, ctr=0.01, world_seed=world_seed)
    bidders = create_learners(48, has_own_ads=True, budget=600 * scale)
    return prepare_market(traffic, bidders, "1d", slots=[1, 0.8, 0.6])


def prepare_categorical(scale, world_seed):
    path = Path(os.environ["RTBSIM_DATA"], "ipinyou", "nine-campaigns.csv")
    traffic = rtb.SyntheticTraffic.fit(
        path, nonclick_weight=84.3, requests_per_day=1e6 * scale, world_seed=world_seed
    )
    bidders = create_learners(4, budget=15_000 * scale, value=120, retrain_every="3h")
    return prepare_market(traffic, bidders, "2d")


def create_targeted_bidders(traffic, count, budget):
    """Return paced campaigns with fixed models, each eligible for about 2% of the requests."""
    generator = np.random.default_rng(traffic.world_seed)
    bidders = []
    for index in range(count):
        band_feature, tail_feature = (f"x{j}" for j in generator.permutation(8)[:2])
        center = generator.uniform(-0.8, 0.8)
        in_band = pl.col(band_feature).is_between(center - 0.2, center + 0.2)
        in_tail = pl.col(tail_feature) > 1.05 if index % 2 else pl.col(tail_feature) < -1.05
        model = models.Logistic(generator.normal(traffic.coefficients(), 0.2))
        settings = {"budget": budget, "pacer": pacing.Dual(), "targeting": in_band & in_tail}
        bidders.append(rtb.Bidder(f"campaign {index}", model, **settings))
    return bidders


def prepare_targeted(scale, world_seed):
    traffic = rtb.SyntheticTraffic(1e6 * scale, world_seed=world_seed)
    bidders = create_targeted_bidders(traffic, 1000, budget=2 * scale)
    return prepare_market(traffic, bidders, "1d", slots=[1, 0.6])


def prepare_click_billing(scale, world_seed):
    traffic = rtb.SyntheticTraffic(2e6 * scale, ctr=0.01, world_seed=world_seed)
    model = models.Constant(0.01)
    bidders = create_learners(100, has_own_ads=True, model=model, budget=200 * scale)
    settings = {"slots": [1, 0.7, 0.5], "quality": models.CE(), "billing": "click"}
    return prepare_market(traffic, bidders, "1d", **settings)


def prepare_network(scale, world_seed):
    traffic = rtb.SyntheticTraffic(2e5 * scale, ctr=0.02, world_seed=world_seed)
    bidders = create_learners(3, budget=1000 * scale, retrain_every="6h")
    bidders.append(rtb.Bidder("IV-BS", models.IVBS(device="cpu"), retrain_every="6h"))
    return prepare_market(traffic, bidders, "2d")


def prepare_rl_steps(scale, world_seed):
    from rtbsim.studies.environments import BiddingEnv

    traffic = rtb.SyntheticTraffic(10_000, world_seed=world_seed)
    bidders = create_learners(8, has_own_ads=True, model=models.Oracle(hidden=False), budget=2)
    environment = BiddingEnv(rtb.Market(traffic, bidders), "learner 0", "30min", "expected_profit")

    def run_episodes():
        rewards = []
        for seed in range(round(40 * scale)):
            environment.reset(seed=seed)
            rewards += [environment.step([0.4])[1] for _ in range(48)]
        return len(rewards), sum(rewards)

    return run_episodes


prepare_two_days = partial(prepare_campaign, duration="2d", budget=430)
USER_STRATEGY = strategies.PerImpression(
    lambda requests: 0.9 * requests.click_value * requests.pctr
)
WORKLOADS = {
    "campaign": ("A campaign: 4 paced learners for a week, dense features", prepare_campaign),
    "many_learners": ("48 paced learners, refitted hourly", prepare_many_learners),
    "categorical": ("4 learners in a market fitted to iPinYou", prepare_categorical),
    "targeted": ("1,000 paced campaigns, each eligible for 2% of requests", prepare_targeted),
    "click_billing": (
        "100 ads billed per click, on a learning quality model",
        prepare_click_billing,
    ),
    "network": ("IV-BS against 3 linear learners", prepare_network),
    "rl_steps": ("Gymnasium steps with 7 paced rivals", prepare_rl_steps),
    "user_model": (
        "2 days of the campaign, with a user's model",
        partial(prepare_two_days, model=WrappedModel()),
    ),
    "user_strategy": (
        "The same with a user's strategy",
        partial(prepare_two_days, strategy=USER_STRATEGY),
    ),
    "user_pacer": (
        "The same with a user's pacer",
        partial(prepare_two_days, pacer=ProportionalPacer()),
    ),
}


def measure_workload(name, scale=1.0, world_seed=0):
    _, prepare = WORKLOADS[name]
    prepare(WARM_UP_SCALE, int(world_seed))()
    run_workload = prepare(scale, int(world_seed))
    start = time.perf_counter()
    count, profit = run_workload()
    rate = count / (time.perf_counter() - start)
    return {"rate": rate, "profit": profit, "megabytes": read_peak_megabytes()}


def measure_all():
    for name, (description, _) in WORKLOADS.items():
        if name == "categorical" and not os.environ.get("RTBSIM_DATA"):
            continue
        release = json.loads(run_python(__file__, name, PYTHONPATH=extract_release()))
        current = json.loads(run_python(__file__, name))
        unit = "steps" if name == "rl_steps" else "auctions"
        yield (
            description,
            f"{current['rate']:,.0f} {unit}/s, {current['rate'] / release['rate']:.1f}x 0.1.0; "
            f"profit {current['profit'] / release['profit'] - 1:+.1%}; "
            f"{current['megabytes']:,.0f} MB",
        )


if __name__ == "__main__":
    print(json.dumps(measure_workload(sys.argv[1], *map(float, sys.argv[2:]))))
