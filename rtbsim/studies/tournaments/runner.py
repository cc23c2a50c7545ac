"""Tournaments: agents rotate through a market's seats on shared seeds, and are ranked."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import polars as pl

from rtbsim._core.validation import validate_choice
from rtbsim.errors import InputError
from rtbsim.execution.cluster import Scheduler
from rtbsim.execution.watchdog import STALL_LISTENER
from rtbsim.market import Market
from rtbsim.metrics import LOWER_IS_BETTER
from rtbsim.stats.estimation import CONFIDENCE_LEVEL, validate_level
from rtbsim.stats.intervals import differences, summarise
from rtbsim.studies.replication import delivery_metrics
from rtbsim.studies.replication.run_warnings import issue_warnings
from rtbsim.studies.replication.runs import (
    PAYOFFS,
    Trials,
    derive_seeds,
    resolve_market,
    resolve_payoff,
    stack_outcomes,
)
from rtbsim.studies.replication.study import Study, rank_groups
from rtbsim.studies.runner import Runner
from rtbsim.studies.tournaments.agent_pool import AgentPool
from rtbsim.studies.tournaments.agents import AgentSources, find_agents
from rtbsim.studies.tournaments.empirical_game import Game, solve_empirical_game
from rtbsim.traffic import LogTraffic


@dataclass(eq=False, repr=False)
class Tournament(Study):
    """The result of `tournament`.

    ranking: `agent, rank, payoff, low, high, chance_first, tied_for_best`.
    rows: each agent's means by replication.
    differences: paired differences, corrected for the number of pairs.
    forfeits: `agent, reason`.
    matches: a row for each agent in each match.
    game: after duels, the payoff matrix and its equilibrium; otherwise None.
    """

    differences: pl.DataFrame
    forfeits: pl.DataFrame
    matches: pl.DataFrame
    game: Game | None


def tournament(
    agents: AgentSources | None = None,
    market: Market | Callable[[], Market] | str | Path | None = None,
    replications: int | None = None,
    seed: int = 0,
    *,
    format: str = "free-for-all",
    payoff: str | None = None,
    seats: Sequence[str] | None = None,
    time_limit: float | None = None,
    level: float = CONFIDENCE_LEVEL,
    workers: int | None = None,
    scheduler: Scheduler | None = None,
    runner: Runner | None = None,
    announce: Callable[[str], object] = lambda text: None,
) -> Tournament:
    """Rank agents by their mean payoff. Agent files are executed as trusted code.

    agents: files, directories, bundled names, Bidders or functions that return one, in a list or
        by name. The default is all bundled agents.
    market: a Market or a scenario; by default `arena`. A seat supplies the ad, value and budget.
    replications: the number of schedules, each on its own seed; by default 10, or 1 on a log.
    seed: the seed from which those of the replications are derived.
    format: "free-for-all", or "duels" in the first two seats.
    payoff: a column of a run's summary; by default expected profit, or profit on a log.
    seats: the names of the market's bidders that agents replace; by default all.
    time_limit: the seconds that an agent's own code may take in one run. By default the total is
        unlimited, and one call may take 60 s. An agent that exceeds the limit, or ends its process,
        forfeits.
    level: the confidence level of the intervals.
    workers, scheduler, runner: where the matches run; see `Runner`.
    announce: receives messages on forfeits, on stalled calls and on the number of runs.
    """
    is_duels = validate_choice("format", format, "free-for-all", "duels") == "duels"
    validate_level(level)
    # A seat's settings may affect only some of the agents that take it.
    market = replace(resolve_market("arena" if market is None else market), allow_unused=True)
    agents_by_name = find_agents(agents)
    measure = validate_choice("payoff", payoff or resolve_payoff(market), *PAYOFFS)
    runner = Runner.from_value(runner, workers, scheduler)
    seeds = derive_seeds(market, seed, replications)
    seat_names = _resolve_seats(market, seats, is_duels)
    pool = AgentPool(market, seat_names, seeds, is_duels, time_limit, announce)
    pool.add_agents(agents_by_name, runner.workers if runner.scheduler is None else 1)
    if isinstance(market.traffic, LogTraffic) and market.traffic.imputes:
        market.traffic.imputer  # noqa: B018 (fitted once here, and not in each match's process)
    previous_reused_count = runner.reused_run_count
    with STALL_LISTENER.set(announce):
        outcomes = pool.run_matches(runner)
    indices = [(index, match.replication) for index, match in enumerate(outcomes)]
    trials = stack_outcomes(list(outcomes.values()), indices, seed)
    if payoff is None and measure not in trials.rows:
        measure = "profit"
    assignments = pool.build_assignment_table(list(outcomes))
    trials = trials.map_rows(lambda rows: _label_rows_by_agent(rows, assignments))
    forfeits = pl.DataFrame(
        sorted(pool.forfeit_reasons.items()),
        {"agent": pl.String, "reason": pl.String},
        orient="row",
    )
    result = _build_result(trials, measure, level, forfeits, is_duels)
    result.reused_run_count = runner.reused_run_count - previous_reused_count
    issue_warnings(result.warnings)
    return result


def _resolve_seats(market: Market, seats: Sequence[str] | None, is_duels: bool) -> list[str]:
    bidder_names = [bidder.name for bidder in market.bidders]
    names = bidder_names if seats is None else [seats] if isinstance(seats, str) else list(seats)
    if not set(names) <= set(bidder_names) or len(set(names)) < len(names):
        raise InputError(
            f"seats must name bidders of the market, each once: {bidder_names}, not {names}"
        )
    if len(names) < (minimum := 2 if is_duels else 1):
        raise InputError(f"too few seats: the format needs {minimum}, but the seats are {names}")
    if is_duels and seats is not None and len(names) > 2:
        raise InputError(f'format="duels" uses two seats, but seats names {len(names)}: {names}')
    return names


def _label_rows_by_agent(rows: pl.DataFrame, assignments: pl.DataFrame) -> pl.DataFrame:
    rows = assignments.join(rows, ["group", "bidder"], maintain_order="left_right")
    return rows.rename({"group": "match", "bidder": "seat"})


def _compute_means(rows: pl.DataFrame, by: list[str], measures: list[str]) -> pl.DataFrame:
    """Values are summed in sorted order, so that identical agents get bit-identical means."""
    means = [(pl.col(name).sort().cum_sum().last() / pl.col(name).count()) for name in measures]
    return rows.group_by(by).agg(means).fill_nan(None).sort(by)


def _solve_duels(matches: pl.DataFrame, measure: str) -> Game | None:
    """Return the game of the mean payoffs, or None if one of them is undefined."""
    agents = sorted(set(matches["agent"]))
    payoffs = _compute_means(matches, ["agent", "rival"], [measure])[measure].to_numpy()
    if not np.isfinite(payoffs).all():
        return None
    matrix = payoffs.reshape(len(agents), -1)
    return solve_empirical_game(agents, matrix, measure not in LOWER_IS_BETTER)


def _build_result(
    trials: Trials, measure: str, level: float, forfeits: pl.DataFrame, is_duels: bool
) -> Tournament:
    matches = trials.rows
    payoffs = [name for name in PAYOFFS if name in matches]
    validate_choice("payoff, in this market,", measure, *payoffs)
    measures = [*payoffs, *delivery_metrics.RATIOS, *delivery_metrics.COUNTS]
    # Self-play counts for the game, but for the ranking only if there is no other agent.
    is_ranked = pl.col("rival").ne_missing(pl.col("agent")) | (pl.col("agent").n_unique() == 1)
    means = trials.map_rows(
        lambda rows: _compute_means(rows.filter(is_ranked), ["agent", "replication"], measures)
    )
    return Tournament(
        rows=means.rows.with_columns(payoff=measure),
        summary=summarise(means.rows, "agent", measures, level, means.bootstrap),
        ranking=rank_groups(means, ["agent"], measure, level).rename({"mean": "payoff"}),
        measure=measure,
        level=level,
        warnings=trials.warnings,
        differences=differences(means.rows, "agent", measure, None, level, means.bootstrap),
        forfeits=forfeits,
        matches=matches if is_duels else matches.drop("rival"),
        game=_solve_duels(matches, measure) if is_duels else None,
    )
