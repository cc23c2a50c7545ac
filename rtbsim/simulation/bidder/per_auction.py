"""Passes the rules of `PerAuction` strategies to the exchange's one-request loop."""

import functools
from collections.abc import Callable, Sequence

import numba
import numpy as np

from rtbsim._core import randomness
from rtbsim.errors import InputError
from rtbsim.exchange import per_auction
from rtbsim.exchange.dtypes import PER_AUCTION_STATE
from rtbsim.exchange.engine import Engine
from rtbsim.simulation.bidder.runtime import BidderRuntime
from rtbsim.strategies import PerAuction
from rtbsim.strategies.compilation import RuleCompiler
from rtbsim.strategies.protocol import get_strategy_capabilities

type Rule = Callable[..., float]


class PerAuctionRunner:
    """Clears one request at a time: compiled if every strategy sets `compile`, else in Python."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._bidders: list[tuple[BidderRuntime, PerAuction]] = []
        self._records = np.zeros(0, PER_AUCTION_STATE)
        self._keys: list[np.uint64] = []
        self._dispatchers: list[Rule] = []
        self._compiled_rules: Sequence[Rule] = ()

    def add_bidder(self, runtime: BidderRuntime, strategy: PerAuction) -> None:
        """Call the rule of `strategy`, which belongs to `runtime`, before each later request."""
        self._bidders.append((runtime, strategy))
        self._keys.append(randomness.derive_key(self._engine.seed, "strategy", runtime.bidder.name))
        self._records = np.append(self._records, np.zeros(1, PER_AUCTION_STATE))
        self._records[-1]["bidder_index"] = runtime.index
        self._records[-1]["random_row"] = self._engine.signals.allocate_row()
        if set_plan := get_strategy_capabilities(strategy).set_plan:  # plans are computed lazily
            runtime.invoker.call("strategy", set_plan, runtime.budget_tracker.plan.curve)

    def clear_requests(self, stop: int) -> None:
        """Clear the current block's requests before index `stop`."""
        engine = self._engine
        start = engine.cleared_count
        self._update_records(start, stop)
        rule_states: Sequence[np.ndarray] = [strategy.state for _, strategy in self._bidders]
        is_jit_enabled = not numba.config.DISABLE_JIT  # type: ignore[attr-defined]
        if is_jit_enabled and all(strategy.compile for _, strategy in self._bidders):
            run_loop = per_auction.clear_per_auction
            rules = self._compile_rules()
            rule_states = tuple(rule_states)
        else:
            run_loop = per_auction.clear_per_auction.py_func
            rules = [
                runtime.invoker.wrap_with_timer(strategy.rule)
                for runtime, strategy in self._bidders
            ]
        arguments = engine.prepare_arguments(stop - start)
        try:
            run_loop(*arguments, start, stop, self._records, rules, rule_states)
        except (Exception, SystemExit) as error:
            raise engine.create_bidder_error(
                f"its rule raised {type(error).__name__}: {error}"
            ) from error
        engine.raise_kernel_error()
        engine.cleared_count = stop

    def _update_records(self, start: int, stop: int) -> None:
        engine = self._engine
        for (runtime, _), record, key in zip(self._bidders, self._records, self._keys, strict=True):
            tracker = runtime.budget_tracker
            record["end"] = tracker.horizon_end
            record["budget"] = tracker.horizon_budget
            record["first_spend"] = tracker.spend_before_horizon
            record["first_request"] = tracker.requests_before_horizon
            uniforms = randomness.draw_uniforms(key, engine.block.start + start, stop - start)
            engine.signals.values[record["random_row"], start:stop] = uniforms

    def _compile_rules(self) -> Sequence[Rule]:
        # A process or `learn` may have changed a value that a compiled rule treats as a constant.
        dispatchers = [
            _compile_rule(runtime.bidder.name, strategy.rule) for runtime, strategy in self._bidders
        ]
        if dispatchers != self._dispatchers:
            self._dispatchers = dispatchers
            self._compiled_rules = per_auction.create_rule_list(dispatchers)
        return self._compiled_rules


@functools.lru_cache(maxsize=256)
def _get_compiler(rule: Rule) -> RuleCompiler:
    return RuleCompiler(rule, per_auction.get_rule_signature())


def _compile_rule(bidder_name: str, rule: Rule) -> Rule:
    try:
        return _get_compiler(rule).get_dispatcher()
    except Exception as error:
        reason = " ".join(str(error).strip().splitlines()[:2])
        raise InputError(
            f"bidder {bidder_name!r}: numba cannot compile its rule; pass compile=False "
            f"to run it as plain Python ({reason})"
        ) from error
