"""Observers, which read the outcomes of cleared requests from the engine in batches."""

from abc import ABC, abstractmethod

from rtbsim.exchange.engine import Engine
from rtbsim.traffic.block import Block


class Observer(ABC):
    """Processes each cleared request once: at the end of its block, or on `flush_pending`."""

    def __init__(self, group: ObserverGroup) -> None:
        self.engine = group.engine
        self.processed_count = self.engine.cleared_count
        """The number of requests of the current block that have been processed."""
        group.members.append(self)

    def flush_pending(self) -> None:
        """Process the requests that were cleared since the last call."""
        start = self.processed_count
        self.processed_count = self.engine.cleared_count
        if start < self.processed_count:
            self.process_batch(start, self.processed_count)

    @abstractmethod
    def process_batch(self, start: int, stop: int) -> None:
        """Process the current block's requests from index `start` up to `stop`."""

    def close(self) -> None:  # noqa: B027 (optional)
        """Release large buffers at the end of the run, which reference cycles would retain."""


class ObserverGroup:
    """The observers of one engine."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.members: list[Observer] = []

    def load_block(self, block: Block, cleared_count: int) -> None:
        """Flush every observer, then load `block`, of which `cleared_count` are cleared."""
        for observer in self.members:
            observer.flush_pending()
            observer.processed_count = cleared_count
        self.engine.load_block(block, cleared_count)

    def close(self) -> None:
        """Flush and close every observer."""
        for observer in self.members:
            observer.flush_pending()
        for observer in self.members:
            observer.close()
