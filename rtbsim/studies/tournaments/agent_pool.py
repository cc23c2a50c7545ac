"""Running a tournament's schedule, and running it again without the agents that forfeit."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, cast

import polars as pl

from rtbsim.config.bidder import Bidder
from rtbsim.errors import InputError
from rtbsim.market import Market
from rtbsim.studies.replication.runs import Outcome
from rtbsim.studies.runner import Runner
from rtbsim.studies.tournaments import agent_checker
from rtbsim.studies.tournaments.agents import Agent, assign_to_seat
from rtbsim.studies.tournaments.matches import Forfeit, ForfeitError, MatchTask, run_match
from rtbsim.studies.tournaments.schedule import Lineup, schedule_duels, schedule_free_for_all


class Match(NamedTuple):
    """The index of a replication, and the agent in each seat."""

    replication: int
    lineup: Lineup


@dataclass
class AgentPool:
    """The agents that remain in a tournament, and the reason for each forfeit.

    seats: the names of the bidders of `market` that agents replace.
    seeds: one for each replication.
    announce: receives a message for each forfeit and each schedule.
    """

    market: Market
    seats: list[str]
    seeds: list[int]
    is_duels: bool
    time_limit: float | None
    announce: Callable[[str], object]
    bidders: dict[str, Bidder] = field(default_factory=dict, init=False)
    forfeit_reasons: dict[str, str] = field(default_factory=dict, init=False)

    def add_agents(self, agents: Mapping[str, Agent], worker_count: int | None) -> None:
        """Check each of `agents` in the first seat. One that fails the check forfeits.

        worker_count: the number of local processes, as for `Runner`.
        """
        if not agents:
            raise InputError("agents is empty: a tournament needs agents")
        first_seat = [bidder for bidder in self.market.bidders if bidder.name == self.seats[0]]
        market = replace(self.market, bidders=first_seat)
        # The tasks are names, since hashing an unchecked agent could run its code in this process.
        check_results = Runner(worker_count).map_supervised(
            lambda name: agent_checker.validate_agent(agents[name], market, self.time_limit), agents
        )
        for name, (bidder, problem) in zip(agents, check_results, strict=True):
            if problem == agent_checker.ORACLE_PROBLEM:
                raise InputError(f"{name} is refused: {problem}")
            if bidder is None:
                self._record_forfeit(name, f"failed the check: {problem}")
            else:
                self.bidders[name] = bidder

    def run_matches(self, runner: Runner) -> dict[Match, Outcome]:
        """Run the schedule. After a forfeit, create a new schedule without that agent."""
        run_task = functools.partial(run_match, time_limit=self.time_limit)
        finished: dict[Match, Outcome | Forfeit] = {}
        while self.bidders:
            matches = self._create_schedule()
            pending = [match for match in matches if match not in finished]
            self.announce(
                f"{len(self.bidders)} agents, {len(self.seeds)} replications: {len(pending):,} runs"
            )
            try:
                outcomes = runner.map_supervised(run_task, map(self._create_task, pending))
            except ForfeitError as error:
                self._record_forfeit(*error.args)
                continue
            finished |= zip(pending, outcomes, strict=True)
            results = {match: finished[match] for match in matches}
            forfeits = [outcome["forfeit"] for outcome in results.values() if "forfeit" in outcome]
            if not forfeits:
                return cast("dict[Match, Outcome]", results)
            for name, reason in forfeits:
                self._record_forfeit(name, reason)
        reasons = "; ".join(f"{name}: {reason}" for name, reason in self.forfeit_reasons.items())
        raise InputError(f"every agent forfeited. {reasons}")

    def build_assignment_table(self, matches: list[Match]) -> pl.DataFrame:
        """Return `group, bidder, agent, rival`: a match's index, a seat and its agent, and, in a
        duel, the opponent."""
        rows = [
            (match_index, self.seats[index], agent, lineup[1 - index] if self.is_duels else None)
            for match_index, (_, lineup) in enumerate(matches)
            for index, agent in enumerate(lineup)
            if agent is not None
        ]
        schema = {"group": pl.Int64, "bidder": pl.String, "agent": pl.String, "rival": pl.String}
        return pl.DataFrame(rows, schema, orient="row")

    def _record_forfeit(self, name: str, reason: str) -> None:
        if name not in self.forfeit_reasons:
            self.bidders.pop(name, None)
            self.forfeit_reasons[name] = reason
            self.announce(f"{name} forfeits: {reason}")

    def _create_schedule(self) -> list[Match]:
        names = list(self.bidders)
        return [
            Match(replication, lineup)
            for replication, seed in enumerate(self.seeds)
            for lineup in (
                schedule_duels(names, len(self.seats))
                if self.is_duels
                else schedule_free_for_all(names, len(self.seats), seed)
            )
        ]

    def _create_task(self, match: Match) -> MatchTask:
        assignments = zip(self.seats, match.lineup, strict=True)
        agent_by_seat = {seat: agent for seat, agent in assignments if agent is not None}
        bidders = [
            assign_to_seat(self.bidders[agent_by_seat[seat.name]], seat)
            if seat.name in agent_by_seat
            else seat
            for seat in self.market.bidders
        ]
        market = replace(self.market, bidders=bidders)
        return MatchTask(market, self.seeds[match.replication], agent_by_seat)
