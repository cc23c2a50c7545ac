"""Print the CPU time of `Recommended`'s fits relative to CE's, on the logs of a market's refits."""

import time
from dataclasses import replace

import polars as pl

from rtbsim import models, studies
from rtbsim.columns import ROLES
from rtbsim.models.array_log import ArrayLog
from rtbsim.models.feature_table import FeatureTable, Vocabularies

WORLDS = ("logistic", "nonlinear", "confounded", "realistic")
RETRAINING_INTERVALS = ("2h", "12h")
SEED = 1000


class FitTimer(models.Recommended):
    """Bids as `Recommended`, and times its own fit and CE's on each log, as arrays."""

    def __init__(self):
        super().__init__()
        self.timings = []
        self._ce = models.CE()
        self._vocabularies = Vocabularies()

    def fit(self, log):
        """Record the CPU seconds of each model's fit on `log`."""
        roles = {name: log[name].to_numpy() for name in log.columns if name in ROLES}
        arrays = ArrayLog(roles, FeatureTable.from_frame(log, self._vocabularies))
        seconds = {}
        for name, fit in {"ce": self._ce.fit, "recommended": super().fit}.items():
            start = time.process_time()
            fit(arrays)
            seconds[name] = time.process_time() - start
        self.timings.append(seconds)
        return self


def measure_fits(world, interval, seed):
    """Return the CPU seconds of each fit in one run."""
    market = studies.create_world(world, seed, FitTimer())
    market = replace(market, bidders=[replace(market.bidders[0], retrain_every=interval)])
    return market.run(seed).models["seat"].timings


if __name__ == "__main__":
    for world in ("nonlinear", "realistic"):
        measure_fits(world, "1d", 0)  # loads the compiled kernels
    timings = pl.DataFrame(
        {"world": world, "interval": interval, **seconds}
        for world in WORLDS
        for interval in RETRAINING_INTERVALS
        for seconds in measure_fits(world, interval, SEED)
    )
    ratio = pl.col("recommended") / pl.col("ce")
    print(
        timings.group_by("world", "interval", maintain_order=True).agg(
            total_ratio=pl.col("recommended").sum() / pl.col("ce").sum(),
            median_ratio=ratio.median(),
            max_ratio=ratio.max(),
        )
    )
