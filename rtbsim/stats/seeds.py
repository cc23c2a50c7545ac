"""The seeds of a study's replications."""

from rtbsim._core import randomness
from rtbsim._core.validation import validate_integer


def replication_seeds(seed: int, replications: int) -> list[int]:
    """Return a 32-bit seed for each replication. All variants of a study use the same seeds.

    seed: the study's seed.
    replications: the number of seeds. A longer list extends a shorter one.
    """
    seed = validate_integer("seed", seed)
    count = validate_integer("replications", replications, 1, 1_000_000)
    return [int(randomness.derive_key(seed, "replication", index)) >> 32 for index in range(count)]
