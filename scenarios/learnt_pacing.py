"""Train a pacing policy in the Gymnasium environment, and test it against the best constant."""

from functools import partial

import numpy as np
import polars as pl

import rtbsim as rtb
from rtbsim import models, studies
from rtbsim.report import Page, style

CONSTANT_MULTIPLIERS = np.geomspace(0.1, 1, 13)


def market(requests_per_day=10_000, budget=2.0, volatility=0.5):
    """Each day's volume is multiplied by a log-normal factor with sigma `volatility`."""

    def randomize_volume(sim):
        sim.traffic.rate = float(np.random.default_rng(sim.seed).lognormal(0, volatility))
        yield sim.wait(0)

    bidder = rtb.Bidder("agent", model=models.Oracle(hidden=False), budget=budget)
    traffic = rtb.SyntheticTraffic(requests_per_day)
    return rtb.Market(traffic, [bidder], processes=[randomize_volume], report_every="1d")


def select_action(weights, observation):
    """A log-linear policy. With weights (log m, 0, 0) it is the constant multiplier m."""
    _, plan_left, budget_left, _, pace, *_ = observation
    log_budget_surplus = np.log((budget_left + 0.01) / (plan_left + 0.01))
    return np.exp([np.dot(weights, [1, log_budget_surplus, 2 * pace - 1])])


def evaluate_policy(parameters, seeds, weights):
    """Return the profit of the policy `weights` on each of `seeds`."""
    from rtbsim.studies.environments import BiddingEnv  # needs the `rl` extra; `market` does not

    env = BiddingEnv(market(**parameters), "agent", "2h", "predicted_profit")
    totals = np.zeros(len(seeds))
    for i, seed in enumerate(seeds):
        (observation, _) = env.reset(seed=seed)
        terminated = False
        while not terminated:
            observation, reward, terminated, _, _ = env.step(select_action(weights, observation))
            totals[i] += reward
    return totals


def find_best_constant(score_policies):
    """Return the weights of the best constant policy: a coarse grid search, then a fine one."""
    grid = np.log(CONSTANT_MULTIPLIERS)
    centre = grid[score_policies([(log_multiplier, 0, 0) for log_multiplier in grid]).argmax()]
    fine_grid = [(centre + offset, 0, 0) for offset in np.linspace(-0.5, 0.5, 7) * np.diff(grid)[0]]
    return np.array(fine_grid[score_policies(fine_grid).argmax()])


def train_policy(score_policies, weights, generations, rng):
    """Return weights by the cross-entropy method, with the best quarter as the elite set."""
    sigmas = np.array([0.15, 0.5, 0.3])
    for _ in range(generations):
        candidates = weights + sigmas * rng.standard_normal((12, len(weights)))
        elites = candidates[np.argsort(score_policies(list(candidates)))[-3:]]
        weights = elites.mean(axis=0)
        sigmas = 0.7 * sigmas
    return weights


def study(runner, seed=0, quick=False, **parameters):
    """Run the study, and return its report page."""
    training_days, test_days, generations = (8, 40, 3) if quick else (40, 200, 6)
    seeds = studies.replication_seeds(seed, training_days + test_days)
    evaluate_on_training, evaluate_on_test = (
        partial(evaluate_policy, parameters, subset)
        for subset in (seeds[:training_days], seeds[training_days:])
    )

    def score_policies(policies, evaluate=evaluate_on_training):
        return np.mean(runner.map(evaluate, policies), axis=1)

    constant = find_best_constant(score_policies)
    learnt = train_policy(score_policies, constant, generations, np.random.default_rng(seed))
    policies = {
        "learnt policy": learnt,
        "best constant on the training days": constant,
        "best constant on the test days": find_best_constant(
            partial(score_policies, evaluate=evaluate_on_test)
        ),
    }
    rows = pl.concat(
        pl.DataFrame({"policy": name, "replication": range(test_days), "profit": outcome})
        for name, outcome in zip(
            policies, runner.map(evaluate_on_test, policies.values()), strict=True
        )
    )
    gains = studies.differences(rows, "policy", "profit").filter(policy="learnt policy")
    conclusions = [
        f"On {test_days} days that it was not trained on, the learnt policy's profit is:"
    ]
    for row in gains.iter_rows(named=True):
        baseline = rows.filter(policy=row["versus"])["profit"].mean()
        conclusions.append(
            f"{row['difference'] / baseline:+.1%} ({row['low'] / baseline:+.1%} to "
            f"{row['high'] / baseline:+.1%}) against the {row['versus']}."
        )
    weights = pl.DataFrame(list(policies.values()), ["level", "ahead", "pace"], orient="row")
    return Page(
        "A learnt pacing policy",
        conclusions,
        {
            "Profit on the test days": studies.summarise(rows, "policy", "profit"),
            "Weights": weights.insert_column(0, pl.Series("policy", list(policies))),
        },
        {
            "Gain of the learnt policy": partial(
                style.plot_intervals,
                *gains.select("versus", "difference", "low", "high"),
                xlabel="profit a day",
                reference=0,
            )
        },
        {"Replications": rows},
    )
