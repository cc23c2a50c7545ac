"""Storage for the ads' effects and for what each user has been shown."""

import math

import numpy as np
from numpy.typing import NDArray

from rtbsim._core import randomness
from rtbsim.errors import InputError
from rtbsim.exchange.arrays import grow_array
from rtbsim.exchange.dtypes import Audience

MAX_USER_BYTES = 8e9


class AudienceStore:
    """Owns the arrays of an `Audience`, and grows them as ads, caps and users are added.

    has_fatigue: whether fatigue is tracked for each ad and user.
    """

    def __init__(self, has_fatigue: bool) -> None:
        self.has_fatigue = has_fatigue
        self.ad_effects: list[NDArray[np.float32]] = []
        self.ad_ctr_rows: list[int] = []
        self.user_count = 0
        self.cap_count = 0
        self._fatigue_expiry_times = np.zeros((0, 0), np.float32)
        self._impression_counts = np.zeros((0, 0), np.uint16)
        self._capped_bits = np.zeros((0, 0), np.uint64)

    @property
    def cap_word_count(self) -> int:
        """The number of 64-bit words that hold one bit for each frequency cap."""
        return math.ceil(self.cap_count / 64)

    def build_audience(self) -> Audience:
        """Return the arrays, grown to the current counts."""
        ad_count = len(self.ad_effects) if self.has_fatigue else 0
        user_count = self.user_count
        if user_count * (4 * ad_count + 2 * self.cap_count) > MAX_USER_BYTES:
            raise InputError(
                f"tracking {user_count:,} users for {ad_count} ads with fatigue and "
                f"{self.cap_count} frequency caps requires over {MAX_USER_BYTES / 1e9:.0f} GB: "
                "use fewer users, ads or caps"
            )
        self._fatigue_expiry_times = grow_array(self._fatigue_expiry_times, ad_count, user_count)
        self._impression_counts = grow_array(self._impression_counts, self.cap_count, user_count)
        self._capped_bits = grow_array(self._capped_bits, self.cap_word_count, user_count)
        return Audience(
            randomness.get_quantiles(),
            np.array(self.ad_effects, np.float32, ndmin=2),
            np.array(self.ad_ctr_rows, np.int64),
            self._fatigue_expiry_times,
            self._impression_counts,
            self._capped_bits,
        )

    def reset_cap(self, cap_index: int) -> None:
        """Set every user's impression count for one frequency cap to 0."""
        if cap_index < len(self._impression_counts):
            self._impression_counts[cap_index] = 0
        if cap_index >> 6 < len(self._capped_bits):
            self._capped_bits[cap_index >> 6] &= ~np.uint64(1 << (cap_index & 63))
