"""Gymnasium and PettingZoo environments. They need the `rl` extra."""

import inspect
import multiprocessing
import sys
from collections.abc import Sequence
from typing import Any, Self

import gymnasium
import numpy as np
from numpy.typing import ArrayLike

from rtbsim.errors import InputError
from rtbsim.market import Market
from rtbsim.results.result import Result
from rtbsim.studies.episode import OBSERVATION, EpisodeRunner
from rtbsim.units import Duration

try:
    from pettingzoo import ParallelEnv
except ModuleNotFoundError:

    class ParallelEnv:  # type: ignore[no-redef]
        """Lets `BiddingEnv` be imported where PettingZoo is not installed."""

        def __new__(cls, *arguments: object, **parameters: object) -> Self:
            remedy = 'pip install "rtbsim[rl]"'
            if sys.version_info >= (3, 15):
                remedy = "it has no release for Python 3.15, so use Python 3.14, or BiddingEnv"
            raise ImportError(f"ParallelBiddingEnv needs PettingZoo: {remedy}", name="pettingzoo")


__all__ = ["OBSERVATION", "BiddingEnv", "ParallelBiddingEnv"]


def _create_box(size: int, high: float) -> gymnasium.spaces.Box:
    return gymnasium.spaces.Box(0.0, np.float32(high), (size,), np.float32)


def _resolve_seed(seed: int | None, generator: np.random.Generator) -> int:
    return int(generator.integers(2**62)) if seed is None else seed


def _prepare_vector_env() -> None:
    """Keep `AsyncVectorEnv` from forking a process that has used polars, whose child would hang.

    The child can hang while it builds its market, before any check there. But `AsyncVectorEnv`
    first builds one environment in the parent, where its `context` is on the stack.
    """
    frame = inspect.currentframe()
    while frame and frame.f_code is not gymnasium.vector.AsyncVectorEnv.__init__.__code__:
        frame = frame.f_back
    if frame is None:
        return
    start_method = multiprocessing.get_context(frame.f_locals["context"]).get_start_method()
    if start_method == "fork":
        raise InputError(
            'AsyncVectorEnv with the start method "fork" would hang, because the threads of polars '
            'do not survive a fork: pass context="spawn"'
        )
    if start_method == "forkserver":  # by default the server runs the main module before it forks
        multiprocessing.set_forkserver_preload([])


class BiddingEnv(gymnasium.Env):
    """One bidder of a market as a Gymnasium agent, which replaces its pacer.

    An episode is one run of the market, and an action is the bid multiplier for the next step.

    market: the market to run.
    bidder: the name of the bidder that the agent controls.
    interval: the duration of a step.
    reward: "profit", "clicks" or "conversions" won in the step. The first two take the prefix
        "expected_" (by the true CTR) or "predicted_" (by pCTR), which removes click noise.
    max_multiplier: actions are clipped to between 0 and this.
    watch: record the bidder's trace, so that `result` can be passed to `hindsight` and `regret`.
    """

    def __init__(
        self,
        market: Market,
        bidder: str,
        interval: Duration = "1h",
        reward: str = "profit",
        *,
        max_multiplier: float = 2.0,
        watch: bool = False,
    ) -> None:
        self._runner = EpisodeRunner(market, [bidder], interval, reward, max_multiplier, watch)
        self._name = bidder
        _prepare_vector_env()
        self.observation_space = _create_box(len(OBSERVATION), 1)
        self.action_space = _create_box(1, max_multiplier)

    @property
    def result(self) -> Result | None:
        """The run's result after the last step of an episode, and None before."""
        return self._runner.get_result()

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict]:
        """Start an episode with the users of `market.run(seed)`. `options` must be empty."""
        if options:
            raise InputError(f"options must be empty, not {options!r:.60}: reset takes only a seed")
        super().reset(seed=seed)
        return self._runner.start_episode(_resolve_seed(seed, self.np_random))[self._name], {}

    def step(self, action: ArrayLike) -> tuple[np.ndarray, float, bool, bool, dict]:
        """Run one interval with the multiplier `action`."""
        observations, rewards = self._runner.run_step({self._name: action})
        return observations[self._name], rewards[self._name], self._runner.is_terminated, False, {}


class ParallelBiddingEnv(ParallelEnv):
    """Several bidders of a market as parallel PettingZoo agents.

    bidders: the names of the bidders that the agents control; by default all.
    market, interval, reward, max_multiplier, watch: as in `BiddingEnv`.
    """

    metadata = {"name": "rtbsim_bidding_v0", "render_modes": []}  # noqa: RUF012
    render_mode = None

    def __init__(
        self,
        market: Market,
        bidders: Sequence[str] | None = None,
        interval: Duration = "1h",
        reward: str = "profit",
        *,
        max_multiplier: float = 2.0,
        watch: bool = False,
    ) -> None:
        self._runner = EpisodeRunner(market, bidders, interval, reward, max_multiplier, watch)
        self._generator = np.random.default_rng()
        names = list(self._runner.names)
        self.possible_agents = names
        self.agents: list[str] = []
        self.observation_spaces = {name: _create_box(len(OBSERVATION), 1) for name in names}
        self.action_spaces = {name: _create_box(1, max_multiplier) for name in names}

    @property
    def result(self) -> Result | None:
        """The run's result after the last step of an episode, and None before."""
        return self._runner.get_result()

    def observation_space(self, agent: str) -> gymnasium.Space:
        """Return the observation space of `agent`."""
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> gymnasium.Space:
        """Return the action space of `agent`."""
        return self.action_spaces[agent]

    def reset(
        self, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[dict, dict]:
        """Start an episode on `seed`. PettingZoo's API requires that any `options` be accepted."""
        if seed is not None:
            self._generator = np.random.default_rng(seed)
        observations = self._runner.start_episode(_resolve_seed(seed, self._generator))
        self.agents = list(self.possible_agents)
        return observations, {name: {} for name in self.agents}

    def step(self, actions: dict[str, ArrayLike]) -> tuple[dict, dict, dict, dict, dict]:
        """Run one interval with each agent's multiplier in `actions`."""
        observations, rewards = self._runner.run_step(actions)
        names = self.agents
        if self._runner.is_terminated:
            self.agents = []
        terminations = dict.fromkeys(names, self._runner.is_terminated)
        truncations = dict.fromkeys(names, False)
        return observations, rewards, terminations, truncations, {name: {} for name in names}
