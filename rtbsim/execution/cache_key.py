"""Cache keys of runs: digests of their data, their code and the installed packages."""

import functools
import hashlib
import importlib.metadata
import sys
from collections.abc import Iterable, Sequence

import numpy as np
import polars as pl

from rtbsim.errors import InputError
from rtbsim.execution.object_hashing import CYCLE_DIGEST, ObjectHasher
from rtbsim.execution.user_modules import (
    PACKAGE,
)


class FingerprintError(InputError):
    """A value holds an object whose state cannot be read."""


@functools.cache
def compute_source_digest() -> str:
    """Return a digest of rtbsim's source."""
    paths = sorted(set(PACKAGE.rglob("*.py")) - set(PACKAGE.glob("data/**/*.py")))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()


@functools.cache
def _hash_installation(search_path: tuple[str, ...]) -> bytes:
    """Return a digest of the Python version and of every package installed on `search_path`."""
    digests = set()
    for package in importlib.metadata.distributions(path=list(search_path)):
        texts = [package.read_text(name) for name in ("METADATA", "PKG-INFO", "RECORD")]
        digests.add(hashlib.sha256("".join(filter(None, texts)).encode()).digest())
    return hashlib.sha256(b"".join([sys.version.encode(), *sorted(digests)])).digest()


def compute_fingerprint(value: object) -> str:
    """Return the fingerprint of `value`, or raise `FingerprintError`."""
    return Fingerprinter()(value)


class Fingerprinter(ObjectHasher):
    """Computes cache keys. The values must not change during this object's lifetime.

    strings: every string found in the values. Some may be paths of input files.
    """

    def __init__(self) -> None:
        super().__init__()
        self.strings: set[str] = set()
        self._versions = [compute_source_digest(), _hash_installation(tuple(sys.path))]

    def __call__(self, value: object) -> str:
        """Return the fingerprint of `value`, or raise `FingerprintError`."""
        previous_count = len(self._digests)
        self._found_cycle = False
        try:
            digest = self.compute_digest([self._versions, value])
        except Exception as error:  # reducing an object runs arbitrary code
            self._discard_digests(previous_count)
            raise FingerprintError(f"cannot compute a fingerprint: {error}") from error
        # The digest of a member of a cycle omits the other members, so it is valid only here.
        if self._found_cycle:
            self._discard_digests(previous_count)
        return digest.hex()[:40]

    def _discard_digests(self, start: int) -> None:
        for key in list(self._digests)[start:]:
            value, digest = self._digests[key]
            if digest == CYCLE_DIGEST or not isinstance(
                value, pl.DataFrame | pl.LazyFrame | np.ndarray
            ):
                del self._digests[key]

    def _get_sequence_components(self, items: Sequence[object]) -> Iterable[object]:
        self.strings.update(item for item in items if type(item) is str)
        return super()._get_sequence_components(items)
