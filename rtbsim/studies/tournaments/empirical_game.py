"""The symmetric two-player game that duels define, and its equilibrium by replicator dynamics."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

_GAIN_TOLERANCE = 1e-3


@dataclass(frozen=True, eq=False)
class Game:
    """The empirical game of a tournament of duels.

    agents: the names of the matrix's rows and columns.
    matrix: `matrix[i, j]` is the mean payoff of `agents[i]` against `agents[j]`.
    equilibrium: `agent, share, payoff, gain`. `gain` is the payoff gained by deviating from the
        mixed strategy to that agent. At an equilibrium no gain is positive.
    settled: whether the largest gain is below 0.1% of the range of the payoffs.
    """

    agents: list[str]
    matrix: np.ndarray
    equilibrium: pl.DataFrame
    settled: bool

    @property
    def payoffs(self) -> pl.DataFrame:
        """The matrix as a table, with a row for each agent and a column for each opponent."""
        columns = {f"vs {name}": self.matrix[:, j] for j, name in enumerate(self.agents)}
        return pl.DataFrame({"agent": self.agents} | columns)


def solve_empirical_game(agents: Sequence[str], matrix: np.ndarray, highest: bool = True) -> Game:
    """Integrate the replicator dynamics (Taylor and Jonker, 1978) from equal shares.

    If they cycle, as in rock-paper-scissors, only their time average approaches an equilibrium.
    The result is the final state or the time average, whichever has the smaller maximum gain.

    highest: whether higher payoffs in `matrix` are better.
    """
    from scipy.integrate import solve_ivp
    from scipy.special import softmax

    matrix = np.asarray(matrix, dtype=float)
    utility = matrix if highest else -matrix
    normalized = (utility - utility.min()) / (np.ptp(utility) or 1.0)

    def compute_max_gain(shares: np.ndarray) -> float:
        return float(_compute_gains(normalized, shares).max())

    times = np.linspace(0, 10_000, 20_001)
    # The state is the logarithm of the shares, so that a share near zero can grow again.
    solution = solve_ivp(
        lambda _, log_shares: _compute_gains(normalized, softmax(log_shares)),
        times[[0, -1]],
        np.zeros(len(matrix)),
        t_eval=times,
        rtol=1e-6,
        atol=1e-8,
    )
    trajectory = softmax(solution.y, axis=0)
    shares = min(trajectory[:, -1], trajectory.mean(axis=1), key=compute_max_gain)
    shares = np.where(shares < 1e-9, 0.0, shares)
    equilibrium = pl.DataFrame(
        {
            "agent": agents,
            "share": shares,
            "payoff": matrix @ shares,
            "gain": _compute_gains(utility, shares),
        }
    )
    return Game(list(agents), matrix, equilibrium, compute_max_gain(shares) < _GAIN_TOLERANCE)


def _compute_gains(utility: np.ndarray, shares: np.ndarray) -> np.ndarray:
    return utility @ shares - shares @ utility @ shares
