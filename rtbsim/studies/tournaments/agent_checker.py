"""Finds the faults of an agent from a few short runs in a child process."""

import functools
import pickle
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from rtbsim import models
from rtbsim._core.validation import validate_float
from rtbsim.config.bidder import Bidder, Budget
from rtbsim.errors import InputError
from rtbsim.execution.pickling import pickle_by_value
from rtbsim.execution.tracebacks import format_exception
from rtbsim.execution.watchdog import OwnerTracker, ProcessStoppedError, Timeout
from rtbsim.market import Market
from rtbsim.models.protocol import get_model_capabilities
from rtbsim.results.result import Result
from rtbsim.simulation.handles import SimulationHandle
from rtbsim.studies.replication.run_warnings import suppress_run_warnings
from rtbsim.studies.replication.runs import resolve_market
from rtbsim.studies.tournaments.agents import (
    Agent,
    AgentSources,
    assign_to_seat,
    disable_compilation,
    find_agents,
    load_bidder,
)
from rtbsim.studies.tournaments.supervision import run_agent_code, time_bidders
from rtbsim.traffic import LogTraffic, SyntheticTraffic

ORACLE_PROBLEM = "it uses Oracle, which reads the true CTR and therefore cannot compete"
_NONDETERMINISM_PROBLEM = (
    "two runs on one seed gave different bids: it draws unseeded random numbers, reads the clock "
    "or keeps state outside its own objects; use requests.random, or a generator with a fixed seed"
)
_LOOKAHEAD_PROBLEM = (
    "its {component} depends on other requests, later ones included: a {output} changed with the "
    "batch boundaries; compute it from its own request alone, with requests.random for noise"
)
_MAX_REQUEST_COUNT = 24_000
_EXTRA_BATCH_COUNT = 197
_CHECK_OWNER = 0
_RUN_OWNER = 1
_CHECK_TIMEOUT_SECONDS = 120.0
_LOAD_TIMEOUT_SECONDS = 20.0


class CheckResult(NamedTuple):
    """The agent's Bidder if it passed the check, or else a description of its fault."""

    bidder: Bidder | None
    problem: str | None = None


def check(
    agent: AgentSources | None,
    market: Market | Callable[[], Market] | str | Path | None = None,
    *,
    time_limit: float | None = None,
) -> list[str]:
    """Run each agent alone in a shortened market, and return a message for each that has a fault.

    agent: a file, a directory, a bundled name, a Bidder or a function that returns one, or several
        of them. None is all bundled agents.
    market: a Market or a scenario; by default `arena`. The agent takes its first seat.
    time_limit: the seconds that the agent's code may take in one run. By default the whole check
        may take 120 s.
    """
    market = resolve_market("arena" if market is None else market)
    return [
        f"{name}: {problem}"
        for name, candidate in find_agents(agent).items()
        if (problem := validate_agent(candidate, market, time_limit).problem)
    ]


def validate_agent(agent: Agent, market: Market, time_limit: float | None = None) -> CheckResult:
    """Check `agent` in the first seat of `market`, in a child process."""
    if not market.bidders:
        raise InputError("market has no bidders, and therefore no seat for an agent")
    timeouts = {_CHECK_OWNER: Timeout("the check", _CHECK_TIMEOUT_SECONDS)}
    if time_limit is not None:
        time_limit = validate_float("time_limit", time_limit, 1e-3)
        timeouts[_CHECK_OWNER] = Timeout("the check", _LOAD_TIMEOUT_SECONDS + 4 * time_limit)
        timeouts[_RUN_OWNER] = Timeout("one run", time_limit)
    run_checks = functools.partial(
        _run_checks, agent, _shorten_market(market), time_limit is not None
    )
    try:
        pickled_bidder, problem = run_agent_code(run_checks, timeouts, time_limit is not None)
    except ProcessStoppedError as error:
        return CheckResult(None, error.get_agent_fault())
    except pickle.PicklingError as error:
        return CheckResult(None, str(error))
    return CheckResult(pickle.loads(pickled_bidder) if pickled_bidder else None, problem)


def _shorten_market(market: Market) -> Market:
    """Return the first seat alone on at most a day and 24,000 requests, with a pro rata budget."""
    traffic = market.traffic
    end = min(market.end, 86400.0)
    sampling_rate = 1.0
    if isinstance(traffic, SyntheticTraffic):
        request_count = traffic.requests_per_day * end / 86400
        sampling_rate = _MAX_REQUEST_COUNT / max(_MAX_REQUEST_COUNT, request_count)
        traffic = replace(traffic, requests_per_day=sampling_rate * traffic.requests_per_day)
    elif isinstance(traffic, LogTraffic):
        log = traffic.log.lazy().head(_MAX_REQUEST_COUNT).collect()
        traffic = LogTraffic(log, traffic.win_ties)
        end = traffic.span or end
    seat = market.bidders[0]
    budget = Budget.from_value(seat.budget) * (sampling_rate * end / market.end)
    seat = replace(seat, budget=budget, start=0, end=None, ad=[ad.name for ad in seat.ads])
    return Market(traffic, [seat], market.exchange, end, report_every=end, allow_unused=True)


def _run_checks(
    agent: Agent, market: Market, has_time_limit: bool, tracker: OwnerTracker
) -> tuple[bytes | None, str | None]:
    """Return the agent's pickled Bidder, or else its fault."""
    try:
        with tracker.attribute_to(_CHECK_OWNER), suppress_run_warnings():
            bidder = load_bidder(agent)
            if isinstance(bidder.model, models.Oracle):
                return None, ORACLE_PROBLEM
            pickled_bidder = pickle_by_value(bidder, detached=True)
            if has_time_limit:
                with time_bidders(tracker, {market.bidders[0].name: _RUN_OWNER}):
                    _run_bidder(disable_compilation(pickle.loads(pickled_bidder)), market)
            problem = _find_irreproducibility(agent, bidder, market)
    except (Exception, SystemExit) as error:
        return None, format_exception(error)
    return None if problem else pickled_bidder, problem


def _find_irreproducibility(agent: Agent, bidder: Bidder, market: Market) -> str | None:
    """Return why repeated runs of `bidder`, loaded from `agent`, differ. None if they do not."""
    first_result = _run_bidder(bidder, market)
    expected_bids = _read_bids(first_result)

    def is_reproduced(result: Result) -> bool:
        return _is_close(expected_bids, _read_bids(result))

    # A reload reveals noise drawn while loading; a rerun reveals state kept between runs.
    if not (
        is_reproduced(_run_bidder(load_bidder(agent), market))
        and is_reproduced(_run_bidder(bidder, market))
    ):
        return _NONDETERMINISM_PROBLEM
    if not is_reproduced(_run_bidder(bidder, replace(market, processes=[_split_batches]))):
        return _LOOKAHEAD_PROBLEM.format(component="strategy", output="bid")
    if _model_depends_on_batch(first_result):
        return _LOOKAHEAD_PROBLEM.format(component="model", output="prediction")
    return None


def _run_bidder(bidder: Bidder, market: Market) -> Result:
    (seat,) = market.bidders
    return replace(market, bidders=[assign_to_seat(bidder, seat)]).run(watch=[seat.name])


def _split_batches(simulation: SimulationHandle) -> Iterator[object]:
    """Schedule events whose only effect is to add batch boundaries."""
    while True:
        yield simulation.env.timeout(simulation.end / _EXTRA_BATCH_COUNT)


def _read_bids(result: Result) -> np.ndarray:
    trace = result.trace(result.market.bidders[0].name).collect()
    return np.asarray(trace.get_column("bid", default=[]))


def _is_close(expected: ArrayLike, actual: ArrayLike) -> bool:
    """The tolerance covers matrix products, whose last digits depend on the number of rows."""
    return bool(np.allclose(expected, actual, rtol=1e-4, atol=2e-9, equal_nan=True))


def _model_depends_on_batch(result: Result) -> bool:
    """Return whether predictions for half of a block change when the other half is removed."""
    (model,) = result.models.values()
    block = result.market.traffic.open(0, result.market.end).read_block()
    if block is None or get_model_capabilities(model).fitted is False:
        return False
    row_count = max(1, len(block) // 2)
    try:
        block_predictions = model.predict(block.frame)
        head_predictions = model.predict(block.frame.head(row_count))
    except Exception:  # it had too few clicks to be fitted, or reads a column that a seat adds
        return False
    expected = np.broadcast_to(block_predictions, len(block))[:row_count]
    return not _is_close(expected, head_predictions)
