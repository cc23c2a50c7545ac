"""The state that all components of one run share."""

from dataclasses import dataclass

from rtbsim.config.market import MarketConfig
from rtbsim.exchange.engine import Engine
from rtbsim.simulation.ad_registry import AdRegistry
from rtbsim.simulation.bid_records import BidReader
from rtbsim.simulation.environment import Environment
from rtbsim.simulation.feature_store import FeatureStore
from rtbsim.simulation.observer import ObserverGroup
from rtbsim.traffic.base import Stream


@dataclass(frozen=True, slots=True)
class RunContext:
    """The settings and services of one run. It references no bidder, model or recorder."""

    config: MarketConfig
    seed: int
    env: Environment
    engine: Engine
    stream: Stream
    ads: AdRegistry
    observers: ObserverGroup
    bid_reader: BidReader
    feature_store: FeatureStore


def create_run_context(config: MarketConfig, seed: int) -> RunContext:
    """Return the context of a run at time 0, before its first block of requests."""
    engine = Engine(config.exchange.rules, config.traffic, seed, len(config.report_times) - 1)
    stream = config.traffic.open(seed, config.end)
    return RunContext(
        config=config,
        seed=seed,
        env=Environment(config.end),
        engine=engine,
        stream=stream,
        ads=AdRegistry(engine, stream),
        observers=ObserverGroup(engine),
        bid_reader=BidReader(engine),
        feature_store=FeatureStore(),
    )


@dataclass(slots=True)
class Flight:
    """The times in seconds between which a participant is active. Removal shortens `end`."""

    start: float
    end: float
