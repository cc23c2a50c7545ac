"""The streams that draw synthetic and fitted requests."""

import functools

import numpy as np

from rtbsim._core import numerics, randomness
from rtbsim.traffic.arrivals import ArrivalProcess
from rtbsim.traffic.block import BLOCK_SIZE, ZEROS, Block
from rtbsim.traffic.calendar import DAY_SECONDS
from rtbsim.traffic.feature_model import FeatureModel, StructuredBlock
from rtbsim.traffic.resampling import RequestPool, ResampledBlock
from rtbsim.traffic.stream import Stream
from rtbsim.traffic.world import World, compute_linear, draw_users
from rtbsim.units import BILLION, MAX_SCORE

_MAX_LOG_PRICE_DRIFT = 99


class SyntheticStream(Stream):
    """An unbounded stream of requests from `world`, at the times of `arrivals`."""

    has_true_ctr = True

    def __init__(self, world: World, arrivals: ArrivalProcess, seed: int) -> None:
        self.names = tuple(f"x{index}" for index in range(world.feature_count))
        self._world = world
        self._arrivals = arrivals
        self._next_request = 0
        self._logit_shift = np.empty(BLOCK_SIZE, np.float32)
        self._get_key = functools.cache(functools.partial(randomness.derive_key, seed))
        self._get_ad_effect = functools.cache(world.draw_ad_effect)

    def read_block(self) -> Block:
        """Draw the next `BLOCK_SIZE` requests."""
        start = self._next_request
        self._next_request += BLOCK_SIZE
        self._arrivals.draw_block(start)
        return self._draw_block(start, self._arrivals.compute_times())

    def redraw_at_rate(self, block: Block, cleared_count: int, now: float, rate: float) -> Block:
        """Draw `block` again, with new times for the requests after the first `cleared_count`."""
        self._arrivals.set_rate(now, rate)
        new_times = self._arrivals.compute_times()[cleared_count:]
        return self._draw_block(block.start, np.append(block.time[:cleared_count], new_times))

    def get_ad_effect(self, ad: str | None) -> np.ndarray:
        """Return the intercept and slopes that `ad` adds to the click logit."""
        return self._get_ad_effect(ad)

    def fill_true_ctr(
        self, block: Block, ad: str | None, hidden: bool, out: np.ndarray, start: int = 0
    ) -> None:
        """Fill `out` with the click probability of `ad`; see `Stream.fill_true_ctr`."""
        span = slice(start, start + len(out))
        if hidden and ad is None:
            out[:] = block.ctr[span]
            return
        shift = self._logit_shift
        numerics.fill_linear(self._get_ad_effect(ad), block.dense, shift)
        if hidden:
            numerics.fill_shifted(block.ctr[span], shift[span], out)
        else:
            assert block.visible_logit is not None
            self._world.fill_mean_ctr(block.visible_logit[span], shift[span], out)

    def _draw_features(self, start: int, time: np.ndarray, user: np.ndarray | None) -> Block:
        """Return a block with features and `visible_logit`."""
        world = self._world
        count = world.feature_count
        features = randomness.draw_tabulated(
            self._get_key("features"), start * count, BLOCK_SIZE * count
        )
        dense = features.reshape(-1, BLOCK_SIZE)
        block = Block(start, time, ZEROS, dense=dense, names=self.names or ())
        block.visible_logit = compute_linear(world.ctr_coefficients, block.dense)
        return block

    def _draw_prices(self, block: Block, hidden: np.ndarray) -> None:
        """Set the `floor` and an unrounded `outside` of `block`."""
        world = self._world
        start = block.start
        if outside := world.outside:
            median = world.mean_ctr / 2 if outside.median is None else outside.median
            noise = randomness.draw_tabulated(self._get_key("outside"), start, BLOCK_SIZE)
            correlation = outside.correlation
            normal = correlation * hidden + (1 - correlation**2) ** 0.5 * noise
            block.outside = _compute_log_normal(median, outside.spread, normal)
        if floors := world.floors:
            normal = randomness.draw_tabulated(self._get_key("floor"), start, BLOCK_SIZE)
            has_floor = self._draw_uniforms("has floor", start) < floors.share
            amounts = _compute_log_normal(floors.median, floors.spread, normal)
            block.floor = _round_amounts(amounts * has_floor)

    def _draw_block(self, start: int, time: np.ndarray) -> Block:
        world = self._world
        key = self._get_key("hidden")
        hidden = randomness.draw_tabulated(key, start, BLOCK_SIZE, world.hidden_shape)
        user = draw_users(world.users, self._get_key, start) if world.users else None
        block = self._draw_features(start, time, user)
        block.hidden = hidden
        self._draw_prices(block, hidden)
        assert block.visible_logit is not None
        if world.drift.ctr:
            block.visible_logit += (world.drift.ctr / DAY_SECONDS * time).astype(np.float32)
        if world.drift.price:
            log_factor = np.minimum(world.drift.price / DAY_SECONDS * time, _MAX_LOG_PRICE_DRIFT)
            block.outside = block.outside * np.exp(log_factor)
        logit = block.visible_logit + np.float32(world.hidden) * hidden
        if users := world.users:
            assert user is not None
            taste = randomness.draw_normals(randomness.derive_key(world.seed, "taste"), user)
            logit += np.float32(users.taste) * taste
            block.find_users = lambda: user
            block.population = users.count
        if world.cvr_coefficients is not None:
            block.cvr = _compute_sigmoid(compute_linear(world.cvr_coefficients, block.dense))
        block.ctr = _compute_sigmoid(logit)
        if bots := world.bots:
            bot_indices = np.flatnonzero(self._draw_uniforms("bot", start) < bots.share)
            block.ctr[bot_indices] = 0
            if block.outside is not ZEROS:
                block.outside[bot_indices] *= bots.price_factor
        if block.outside is not ZEROS:
            block.outside = _round_amounts(block.outside)
        return block

    def _draw_uniforms(self, purpose: str, start: int) -> np.ndarray:
        return randomness.draw_uniforms(self._get_key(purpose), start, BLOCK_SIZE)


class StructuredStream(SyntheticStream):
    """A synthetic stream whose features, and their effects, come from `model`."""

    def __init__(
        self, world: World, arrivals: ArrivalProcess, seed: int, model: FeatureModel
    ) -> None:
        super().__init__(world, arrivals, seed)
        self._model = model
        self._vocabularies = model.create_vocabularies()
        self._dense_names = self.names or ()
        if self._vocabularies:
            self.names = None

    def _draw_features(self, start: int, time: np.ndarray, user: np.ndarray | None) -> Block:
        features = self._model.draw_block(self._get_key, start, user)
        return StructuredBlock(
            start,
            time,
            ZEROS,
            dense=features.dense,
            names=self._dense_names,
            vocabularies=self._vocabularies,
            visible_logit=features.logit + np.float32(self._world.ctr_coefficients[0]),
            codes=features.codes,
            log_price_shift=features.log_price,
        )

    def _draw_prices(self, block: Block, hidden: np.ndarray) -> None:
        assert isinstance(block, StructuredBlock)
        super()._draw_prices(block, hidden)
        if self._world.outside:
            factors = np.empty(BLOCK_SIZE)
            numerics.fill_exp(1.0, block.log_price_shift, factors)
            block.outside *= factors


class FittedStream(SyntheticStream):
    """A synthetic stream whose features, prices and floors are resampled from `pool`."""

    def __init__(
        self, world: World, arrivals: ArrivalProcess, seed: int, pool: RequestPool
    ) -> None:
        super().__init__(world, arrivals, seed)
        self.names = None
        self._pool = pool

    def _draw_features(self, start: int, time: np.ndarray, user: np.ndarray | None) -> Block:
        pool = self._pool
        rows = pool.draw_rows(time, self._draw_uniforms("row", start))
        intercept, slope = self._world.ctr_coefficients[:2]
        dense = pool.covariates.take(rows, axis=1)
        block = ResampledBlock(start, time, ZEROS, dense=dense, pool=pool, pool_rows=rows)
        block.visible_logit = (intercept + slope * block.dense[0]).astype(np.float32)
        return block

    def _draw_prices(self, block: Block, hidden: np.ndarray) -> None:
        assert isinstance(block, ResampledBlock)
        pool = self._pool
        price, floor = pool.prices.draw_prices(block.pool_rows, pool.price_effect_sign * hidden)
        block.outside = price * BILLION
        block.floor = np.rint(floor * BILLION)


def _compute_sigmoid(logit: np.ndarray) -> np.ndarray:
    result = np.empty(len(logit))
    numerics.fill_sigmoid(logit, result)
    return result


def _compute_log_normal(median: float, log_std: float, normal: np.ndarray) -> np.ndarray:
    """Return amounts in billionths."""
    result = np.empty(len(normal))
    numerics.fill_exp(median * BILLION, np.float32(log_std) * normal, result)
    return result


def _round_amounts(billionths: np.ndarray) -> np.ndarray:
    return np.rint(np.minimum(billionths, MAX_SCORE * BILLION))
