"""The base classes of strategies. Each strategy declares the unit of its bids."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from rtbsim.errors import InputError
from rtbsim.exchange.per_auction import Auction
from rtbsim.strategies.requests import Requests
from rtbsim.traffic import Curve


class Strategy:
    """The base class of a strategy with state. A subclass sets `per_click` and defines `bids`.

    If it defines `learn(log, time)`, that receives the bidder's log at each retraining.

    per_click: True for bids per click, False for bids per impression.
    paces_click_value: if True, a pacer's multiplier scales `requests.click_value` instead of the
        bids. This suits bids that are not proportional to the value.
    """

    per_click: bool
    paces_click_value: bool = False

    def bids(self, requests: Requests) -> ArrayLike:
        """Return one bid for each of `requests`, or one bid for all of them."""
        raise InputError(f"{type(self).__name__} must define bids(self, requests)")


class Truthful(Strategy):
    """The default strategy: a bid per click whose score is click value × pCTR.

    Under click billing the bid equals the click value, and the bidder's pCTR is unused.
    """

    per_click = True

    def __repr__(self) -> str:
        return "Truthful()"


class _FunctionStrategy(Strategy):
    def __init__(
        self, f: Callable[[Requests], ArrayLike], *, paces_click_value: bool = False
    ) -> None:
        if not callable(f):
            raise InputError(
                f"{type(self).__name__} takes a function of the requests, not f={f!r:.60}"
            )
        self.f = f
        self.paces_click_value = bool(paces_click_value)

    def bids(self, requests: Requests) -> ArrayLike:
        """Return `f(requests)`."""
        return self.f(requests)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self.f, '__name__', type(self.f).__name__)})"


class PerClick(_FunctionStrategy):
    """A stateless strategy with bids per click.

    f: a function from `Requests` to bids.
    paces_click_value: as in `Strategy`.
    """

    per_click = True


class PerImpression(_FunctionStrategy):
    """A stateless strategy with bids per impression.

    f: a function from `Requests` to bids.
    paces_click_value: as in `Strategy`.
    """

    per_click = False


class PerAuction(Strategy):
    """A strategy that is called before every auction.

    rule: `rule(state, auction)` returns one bid per impression, and may update `state`.
    state: the initial state, as a flat array of floats. A subclass may replace it in `learn`.
    compile: if True, numba compiles `rule` into the clearing loop.
    """

    per_click = False

    def __init__(
        self,
        rule: Callable[[np.ndarray, Auction], float],
        state: ArrayLike = (),
        compile: bool = False,
    ) -> None:
        if not callable(rule):
            raise InputError(f"PerAuction takes a function rule(state, auction), not {rule!r:.60}")
        self.rule = rule
        self.compile = compile
        try:
            self.state = np.array(state, dtype=float).ravel()
        except TypeError, ValueError:
            raise InputError(f"PerAuction's state must be numbers, not {state!r:.60}") from None

    def set_plan(self, plan: Curve) -> None:
        """Receive the bidder's spending `plan` before the first auction. Override to use it."""

    def __repr__(self) -> str:
        return f"{type(self).__name__}({getattr(self.rule, '__name__', 'rule')})"
