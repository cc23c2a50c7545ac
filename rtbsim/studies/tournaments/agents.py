"""Finding and loading a tournament's agents, and assigning one to a seat."""

import collections
import copy
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import cast

import numpy as np

from rtbsim._core.resources import list_bundled_files
from rtbsim._core.validation import validate_type
from rtbsim.config.bidder import Bidder
from rtbsim.errors import InputError
from rtbsim.execution.script_loader import Script
from rtbsim.strategies import PerAuction
from rtbsim.studies.replication.variants import BIDDER_SETTINGS

type Agent = Script | Bidder | Callable[[], Bidder]
type AgentSource = Agent | str | Path
"""An agent, a bundled agent's name, or the path of a file or directory."""
type AgentSources = AgentSource | Iterable[AgentSources] | Mapping[str, AgentSource]


def find_agents(sources: AgentSources | None = None) -> dict[str, Agent]:
    """Return the agents of `sources` by unique name. The default is all bundled agents.

    Files with equal names are prefixed with their directory. Other duplicates are numbered.
    """
    if isinstance(sources, Mapping):
        return {str(name): _resolve_agent(source) for name, source in sources.items()}
    if sources is None:
        sources = list_bundled_files("agents").values()
    agents = list(_iterate_agents(sources))
    names = [getattr(agent, "name", "") or getattr(agent, "__name__", "agent") for agent in agents]
    name_counts = collections.Counter(names)
    agents_by_name: dict[str, Agent] = {}
    for name, agent in zip(names, agents, strict=True):
        if name_counts[name] > 1 and isinstance(agent, Script):
            name = f"{agent.path.parent.name}/{name}"
        candidates = [name, *(f"{name} ({index + 2})" for index in range(len(agents)))]
        unique_name = next(each for each in candidates if each not in agents_by_name)
        agents_by_name[unique_name] = agent
    return agents_by_name


def load_bidder(agent: Agent) -> Bidder:
    """Return a new Bidder for `agent`. A script is executed again on each call."""
    if isinstance(agent, Script):
        bidder = agent.call_function("agent")
    else:
        bidder = agent() if callable(agent) else copy.copy(agent)
    validate_type("what agent() returns", bidder, Bidder)
    return bidder


def assign_to_seat(bidder: Bidder, seat: Bidder) -> Bidder:
    """Return `bidder` with the name and the campaign settings of `seat`."""
    seat_settings = {field: getattr(seat, field) for field in ("name", *BIDDER_SETTINGS)}
    if bidder.warm_start is None:
        seat_settings["warm_start"] = seat.warm_start
    return replace(bidder, **seat_settings)


def has_compiled_rule(bidder: Bidder) -> bool:
    """Return whether `bidder` has a per-auction rule with `compile=True`."""
    return isinstance(bidder.strategy, PerAuction) and bidder.strategy.compile


def disable_compilation(bidder: Bidder) -> Bidder:
    """Return `bidder` with any per-auction rule as plain Python, so that each call can be timed."""
    if not has_compiled_rule(bidder):
        return bidder
    strategy = copy.copy(cast(PerAuction, bidder.strategy))
    strategy.compile = False
    return replace(bidder, strategy=strategy)


def _iterate_agents(sources: AgentSources) -> Iterator[Agent]:
    if isinstance(sources, str | Path) and Path(sources).is_dir():
        paths = sorted(Path(sources).glob("[!_.]*.py"))
        if not paths:
            raise InputError(f"the directory {sources} contains no agent files")
        yield from map(_resolve_agent, paths)
    elif np.iterable(sources) and not isinstance(sources, str):
        for source in sources:
            yield from _iterate_agents(source)
    else:
        yield _resolve_agent(sources)


def _resolve_agent(source: AgentSources) -> Agent:
    if isinstance(source, str | Path):
        return Script.from_name(source, "agents")
    if isinstance(source, Bidder | Script) or callable(source):
        return source
    raise InputError(
        f"an agent must be a path, a Bidder or a function that returns one, not {source!r:.60}"
    )
