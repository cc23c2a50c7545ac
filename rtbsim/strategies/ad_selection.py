"""The built-in ad selectors. `protocol.AdSelector` is their contract."""

from dataclasses import dataclass

import numpy as np

from rtbsim._core.validation import validate_float


@dataclass(frozen=True)
class Greedy:
    """Selects the ad with the highest pCTR."""

    def __call__(self, pctr: np.ndarray, clicks: np.ndarray, noise: np.ndarray) -> np.ndarray:
        return pctr


@dataclass(frozen=True)
class Epsilon:
    """Epsilon-greedy selection.

    share: the fraction of requests that get a uniformly random ad. The others get the ad with the
        highest pCTR.
    """

    share: float = 0.1

    def __post_init__(self) -> None:
        validate_float("Epsilon's share", self.share, 0, 1)

    def __call__(self, pctr: np.ndarray, clicks: np.ndarray, noise: np.ndarray) -> np.ndarray:
        # The maximum of k uniforms, to the power k, is uniform and independent of its index.
        return np.where(noise.max(axis=0) ** len(noise) < self.share, noise, pctr)


@dataclass(frozen=True)
class Thompson:
    """Selects the ad with the highest draw from a gamma posterior of mean pCTR, shape 1 + clicks.

    The draw uses the Wilson–Hilferty approximation. It affects only the selection, not the bid.
    """

    def __call__(self, pctr: np.ndarray, clicks: np.ndarray, noise: np.ndarray) -> np.ndarray:
        from scipy.special import ndtri

        variance = 1 / (9 * (1 + clicks[:, None]))
        cube_root = np.maximum(1 - variance + np.sqrt(variance) * ndtri(noise), 0)
        return pctr * cube_root * cube_root * cube_root
