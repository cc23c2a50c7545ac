"""Requests with their ground truth, drawn independently of any run."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

import polars as pl

from rtbsim._core import randomness
from rtbsim._core.validation import validate_integer, validate_sequence, validate_type
from rtbsim.config.bidder import Ad
from rtbsim.errors import InputError
from rtbsim.traffic import Curve, Drift, SyntheticTraffic, Traffic, known_truth
from rtbsim.traffic.block import BLOCK_SIZE, Block
from rtbsim.traffic.calendar import DAY_SECONDS
from rtbsim.traffic.stream import Stream
from rtbsim.units import MILLION


def shown_at_random(
    traffic: Traffic, rows: int, ads: Sequence[str | None] = (None,), seed: int = 0
) -> pl.DataFrame:
    """Return a test set without selection bias, drift or fatigue.

    traffic: synthetic traffic, or your own if it defines `compute_mean_ctr`. Your own gives its
        first requests on other seeds, with any drift that they have.
    rows: the number of requests for each ad.
    ads: the names of the ads; None is the default ad.
    seed: the seed of the run to test. The requests are independent of that run's.

    The columns are the features, `true_ctr`, `pctr` (the mean CTR given the features, which is the
    best possible prediction), `hidden` and `weight` if the traffic has them and, unless the only ad
    is the default one, `ad`.
    """
    ads = validate_sequence("ads", [ads] if isinstance(ads, str) else ads, 1)
    validate_truth(traffic, "shown_at_random", ads)
    rows = validate_integer("rows", rows, 1)
    seed = validate_integer("seed", seed)
    if isinstance(traffic, SyntheticTraffic):
        block_count = math.ceil(rows / BLOCK_SIZE) * len(ads)
        traffic = replace(
            traffic.resolve_world(seed),
            requests_per_day=2 * block_count * BLOCK_SIZE,  # twice the number needed
            curve=Curve.flat(),
            bursts=(),
            drift=Drift(),
        )
    blocks = (
        (stream, block)
        for _, stream, run_blocks in iterate_runs(traffic, DAY_SECONDS, seed, "shown at random")
        for block in run_blocks
    )

    def read_rows(ad: str | None) -> pl.DataFrame:
        frames = []
        row_count = 0
        for stream, block in blocks:
            frames.append(_label_block(stream, block, ad))
            row_count += len(block)
            if row_count >= rows:
                return pl.concat(frames, how="vertical_relaxed").head(rows)
        raise InputError(
            f"{type(traffic).__name__} has too few different requests for rows={rows} and "
            f"{len(ads)} ads: its frames(seed) must draw other requests for each seed"
        )

    frame = pl.concat([read_rows(ad) for ad in ads], how="vertical_relaxed")
    return frame.drop("time") if any(ads) else frame.drop("time", "ad")


def validate_truth(traffic: Traffic, consumer: str, ads: Sequence[str | None]) -> None:
    """Refuse a `traffic` that lacks the true CTRs of `ads`. `consumer` names the function."""
    validate_type("traffic", traffic, Traffic)
    traffic.validate_attributes()
    known_truth.validate_truth_methods(traffic)
    known_truth.require_mean_ctr(traffic, f"{consumer} needs the ground truth")
    for ad in ads:
        if Ad(ad).name is not None and not known_truth.has_ad_ctr(traffic):
            raise InputError(
                f"the ad {ad!r} has no effect on {type(traffic).__name__}, whose clicks do not "
                "depend on the ad: define its method compute_ad_ctr(self, requests, ad)"
            )


def iterate_runs(
    traffic: Traffic, end: float, seed: int, purpose: str
) -> Iterator[tuple[int, Stream, Iterator[Block]]]:
    """Yield the seed, the stream and the blocks of independent runs that last `end` seconds.

    The seeds derive from `seed` and `purpose`. The runs end if one is empty or repeats the last.
    """
    previous_rows: pl.DataFrame | None = None
    for run_index in itertools.count():
        labels = (purpose, run_index) if run_index else (purpose,)
        run_seed = int(randomness.derive_key(seed, *labels)) >> 33
        stream = traffic.open(run_seed, end)
        if (first := stream.read_block()) is None:
            return
        if (
            first.rows is not None
            and previous_rows is not None
            and first.rows.equals(previous_rows)
        ):
            return
        previous_rows = first.rows
        yield run_seed, stream, itertools.chain([first], iter(stream.read_block, None))


def _label_block(stream: Stream, block: Block, ad: str | None) -> pl.DataFrame:
    columns = {
        "true_ctr": stream.compute_true_ctr(block, ad),
        "pctr": stream.compute_true_ctr(block, ad, hidden=False),
    }
    if block.hidden is not None:
        columns["hidden"] = block.hidden
    if stream.weighted:
        columns["weight"] = block.weight / MILLION
    return block.frame.with_columns(**columns, ad=pl.lit(ad, pl.String))
