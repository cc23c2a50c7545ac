"""The assignment of agents to seats in the matches of one replication."""

import itertools
import math
from collections.abc import Sequence

import numpy as np

from rtbsim._core import randomness

type Lineup = tuple[str | None, ...]
"""The agent in each seat. A seat with None keeps the market's own bidder."""

_MAX_EXHAUSTIVE_LINEUPS = 12
_OFFSET_CANDIDATE_COUNT = 50


def schedule_free_for_all(agents: Sequence[str], seat_count: int, seed: int) -> list[Lineup]:
    """Return lineups in which every agent takes every seat equally often.

    If there are at most 12 possible lineups, all are used. Otherwise a permutation of the agents,
    drawn from `seed`, is rotated cyclically, with seat offsets that pair agents about evenly.
    """
    cycle: list[str | None] = [*sorted(agents), *[None] * (seat_count - len(agents))]
    size = len(cycle)
    if math.perm(size, min(seat_count, len(agents))) <= _MAX_EXHAUSTIVE_LINEUPS:
        return _list_all_lineups(sorted(agents), seat_count)
    rng = np.random.default_rng(int(randomness.derive_key(seed, "schedule")))
    order = rng.permutation(size)
    candidates = [rng.permutation(size)[:seat_count] for _ in range(_OFFSET_CANDIDATE_COUNT)]
    offsets = min(candidates, key=lambda candidate: _compute_pairing_imbalance(candidate, size))
    return [tuple(cycle[i] for i in order[(offsets + shift) % size]) for shift in range(size)]


def schedule_duels(agents: Sequence[str], seat_count: int) -> list[Lineup]:
    """Return every ordered pair of `agents` in the first two seats, self-play included."""
    pairs = itertools.product(sorted(agents), repeat=2)
    return [(*pair, *[None] * (seat_count - 2)) for pair in pairs]


def _list_all_lineups(agents: list[str], seat_count: int) -> list[Lineup]:
    if len(agents) >= seat_count:
        return list(itertools.permutations(agents, seat_count))
    return [
        tuple(map(dict(zip(seat_indices, agents, strict=True)).get, range(seat_count)))
        for seat_indices in itertools.permutations(range(seat_count), len(agents))
    ]


def _compute_pairing_imbalance(offsets: np.ndarray, size: int) -> int:
    """Return the sum of squared counts of the cyclic distances between `offsets`."""
    distances = (offsets[:, None] - offsets) % size
    return int((np.bincount(distances.ravel()) ** 2).sum())
