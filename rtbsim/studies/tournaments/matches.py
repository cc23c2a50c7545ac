"""One supervised match of a tournament."""

import functools
import pickle
from dataclasses import replace
from typing import NamedTuple, TypedDict, final

from rtbsim.errors import BidderError, InputError
from rtbsim.execution.shared_state import protect_state
from rtbsim.execution.tracebacks import format_exception
from rtbsim.execution.watchdog import (
    ENGINE,
    OwnerTracker,
    ProcessStoppedError,
    Timeout,
)
from rtbsim.market import Market
from rtbsim.studies.replication.runs import Outcome, run_replication
from rtbsim.studies.tournaments.agents import disable_compilation, has_compiled_rule
from rtbsim.studies.tournaments.supervision import run_agent_code, time_bidders

CALL_TIMEOUT_SECONDS = 60.0
"""Without a `time_limit`, an agent forfeits if one call of its code takes longer than this."""


class MatchTask(NamedTuple):
    """A market with agents in its seats, its seed, and the agent's name for each seat."""

    market: Market
    seed: int
    agent_by_seat: dict[str, str]


class ForfeitError(Exception):
    """Holds (agent, reason). It cancels the other matches, which would reach the same timeout."""


@final
class Forfeit(TypedDict):
    """The outcome of a match in which an agent failed. `forfeit` is its name and the reason."""

    forfeit: tuple[str, str]


def run_match(task: MatchTask, time_limit: float | None) -> Outcome | Forfeit:
    """Run `task` in a child process. Raise `ForfeitError` if an agent times out or exits it.

    Compiled per-auction rules share one loop, in which a fault has no known owner. They therefore
    run as plain Python under a `time_limit`, and in a second attempt if that loop hangs or crashes.
    """
    agents = list(task.agent_by_seat.values())
    timeouts = {
        index: Timeout(agent, per_call=CALL_TIMEOUT_SECONDS)
        if time_limit is None
        else Timeout(agent, total=time_limit)
        for index, agent in enumerate(agents)
    }
    compiled_agents = [
        task.agent_by_seat[bidder.name]
        for bidder in task.market.bidders
        if bidder.name in task.agent_by_seat and has_compiled_rule(bidder)
    ]
    if compiled_agents and time_limit is not None:
        task = _interpret_rules(task)
    elif compiled_agents:
        label = f"the compiled rules of {', '.join(compiled_agents)}"
        timeouts[ENGINE] = Timeout(label, per_call=CALL_TIMEOUT_SECONDS)
    try:
        return run_agent_code(
            functools.partial(_run_in_child, task), timeouts, time_limit is not None
        )
    except pickle.PicklingError as error:
        raise InputError(f"the market cannot be used in a tournament: {error}") from error
    except ProcessStoppedError as error:
        if error.owner == ENGINE and ENGINE in timeouts:
            return run_match(_interpret_rules(task), time_limit)
        reason = error.get_agent_fault()
        raise ForfeitError(agents[error.owner], reason) from None


def _interpret_rules(task: MatchTask) -> MatchTask:
    bidders = [disable_compilation(bidder) for bidder in task.market.bidders]
    return task._replace(market=replace(task.market, bidders=bidders))


def _run_in_child(task: MatchTask, tracker: OwnerTracker) -> Outcome | Forfeit:
    market, seed, agent_by_seat = task
    owners = {seat: index for index, seat in enumerate(agent_by_seat)}
    # Every match starts from a copy of these. The checker tests the agents' own state.
    other_bidders = [bidder for bidder in market.bidders if bidder.name not in agent_by_seat]
    shared_objects = [market.traffic, market.exchange, market.processes, other_bidders]
    try:
        with (
            protect_state(shared_objects),
            tracker.attribute_to(ENGINE),
            time_bidders(tracker, owners),
        ):
            match_outcome = run_replication((market, seed))
    except BidderError as error:
        if error.bidder not in agent_by_seat:
            raise
        return {"forfeit": (agent_by_seat[error.bidder], format_exception(error))}
    labels = {f"Bidder {seat!r}": f"Agent {agent!r}" for seat, agent in agent_by_seat.items()}
    for index, warning in enumerate(match_outcome["warnings"]):
        for prefix in filter(warning.startswith, labels):
            match_outcome["warnings"][index] = labels[prefix] + warning.removeprefix(prefix)
    return match_outcome
