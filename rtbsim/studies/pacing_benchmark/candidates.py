"""The pacers under test, and how one of them is run and scored on a case."""

import inspect
import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

from rtbsim import pacing
from rtbsim.config.bidder import Bidder
from rtbsim.errors import InputError
from rtbsim.execution.pickling import pickle_by_value
from rtbsim.execution.script_loader import Script
from rtbsim.execution.tracebacks import format_exception
from rtbsim.pacing.protocol import Pacer, is_pacer
from rtbsim.results.result import Result
from rtbsim.strategies import Strategy
from rtbsim.studies.analysis.hindsight_optimum import hindsight
from rtbsim.studies.pacing_benchmark.cases import TESTED_BIDDER, Case
from rtbsim.studies.pacing_benchmark.metrics import pacing_measures
from rtbsim.studies.replication.run_warnings import suppress_run_warnings
from rtbsim.traffic import Curve

type PacerFactory = Callable[..., Pacer | Strategy]
type PacerSource = Pacer | Strategy | PacerFactory | str | Path
"""A pacer, a self-pacing strategy, a function that returns either, a file or a built-in name."""
type PacerSources = PacerSource | Iterable[PacerSource] | Mapping[str, PacerSource]

BUILT_IN_PACERS: dict[str, PacerFactory] = {
    cls.__name__: cls
    for cls in (
        pacing.AsFastAsPossible,
        pacing.Throttle,
        pacing.Smart,
        pacing.PID,
        pacing.Dual,
        pacing.DualDescent,
        pacing.ReturnOnSpend,
        pacing.ModelPredictive,
        pacing.Recommended,
    )
}


@dataclass(frozen=True)
class Candidate:
    """A pacer under test.

    source: a pacer, a strategy that paces itself (such as a per-auction rule), or a function that
        returns either. A function is passed `goal` and `plan` if it has those parameters.
    is_from_file: whether `source` is the `pacer` function of a user's file.
    """

    name: str
    source: Pacer | Strategy | PacerFactory
    is_from_file: bool = False

    @classmethod
    def from_source(cls, source: PacerSource, name: str | None = None) -> Candidate:
        """Return the candidate for `source`, by default named after its file, function or class."""
        if not isinstance(source, str | Path):
            return cls(name or str(getattr(source, "__name__", type(source).__name__)), source)
        path = Path(source)
        if path.is_file():
            script = Script(path.absolute(), path.read_bytes())
            return cls(name or script.name, script.load_function("pacer"), is_from_file=True)
        if str(source) not in BUILT_IN_PACERS:
            raise InputError(
                f"no file {source}; the built-in pacers are {', '.join(BUILT_IN_PACERS)}"
            )
        return cls(name or str(source), BUILT_IN_PACERS[str(source)])

    def add_to_bidder(self, bidder: Bidder, goal: pacing.Goal, forecast: Curve) -> Bidder:
        """Return `bidder` with this candidate as its pacer, or as its strategy if it is one."""
        component = self.source
        if self.is_from_file:  # each bidder gets its own copy of the file's global variables
            component = pickle.loads(pickle_by_value(component, detached=True))
        if callable(component) and not is_pacer(component):
            plan = bidder.plan if isinstance(bidder.plan, Curve) else forecast
            arguments = {"goal": goal, "plan": plan}
            parameters = inspect.signature(component).parameters
            component = component(
                **{name: arguments[name] for name in arguments.keys() & parameters}
            )
        if isinstance(component, Strategy):
            return replace(bidder, strategy=component)
        if not is_pacer(component):
            raise InputError(
                f"a pacer has an `interval` and update(status), unlike {component!r:.60}"
            )
        return replace(bidder, pacer=component)

    def run_case(
        self, case: Case, budgets: list[float], goal: pacing.Goal, seed: int, enforce: bool = True
    ) -> Result:
        """Run `case` with this pacer. The tested bidder is watched only if `enforce` is true."""
        try:
            forecast = case.market.traffic.curve
            market = case.create_market(
                lambda bidder: self.add_to_bidder(bidder, goal, forecast), budgets, enforce
            )
            with suppress_run_warnings():
                return market.run(seed, watch=[TESTED_BIDDER] if enforce else [])
        except (Exception, SystemExit) as error:
            raise InputError(f"pacer {self.name!r}: {format_exception(error)}") from None


def create_candidates(pacers: PacerSources, built_in: bool, goal: pacing.Goal) -> list[Candidate]:
    """Return a candidate for each of `pacers`, after the built-in ones if `built_in` is true."""
    if isinstance(pacers, Mapping):
        candidates = [Candidate.from_source(source, str(name)) for name, source in pacers.items()]
    elif isinstance(pacers, Iterable) and not isinstance(pacers, str):
        candidates = [Candidate.from_source(source) for source in pacers]
    else:
        candidates = [Candidate.from_source(pacers)]
    if built_in:
        excluded = [candidate.source for candidate in candidates]
        if goal.limited:
            excluded.append(pacing.DualDescent)
        candidates[:0] = [
            Candidate(name, cls) for name, cls in BUILT_IN_PACERS.items() if cls not in excluded
        ]
    if not candidates:
        raise InputError("there are no pacers to run: pacers is empty and built_in is False")
    return _number_duplicate_names(candidates)


def _number_duplicate_names(candidates: list[Candidate]) -> list[Candidate]:
    by_name: dict[str, Candidate] = {}
    for candidate in candidates:
        numbered_names = (f"{candidate.name} ({i + 2})" for i in range(len(candidates)))
        name = next(name for name in (candidate.name, *numbered_names) if name not in by_name)
        by_name[name] = replace(candidate, name=name)
    return list(by_name.values())


def score_run(result: Result, case: Case, goal: pacing.Goal) -> dict[str, float | None]:
    """Return the tested bidder's `share` of the hindsight optimum, and its `pacing_measures`.

    `binding` is whether the optimum spends the whole budget.
    """
    click_value = result.bidders[TESTED_BIDDER].value
    if not isinstance(click_value, float):
        if goal.limited:
            raise InputError(
                f"goal={goal!r} has a cost limit, whose optimum requires a constant click value, "
                f"but the tested bidder has value={click_value!r:.60}"
            )
        click_value = 1.0
    limit = goal.compute_allowed_spend(1.0, click_value) if goal.limited else None
    optimum = hindsight(result, TESTED_BIDDER, goal.maximise, limit=limit)
    metrics = pacing_measures(result, TESTED_BIDDER, goal, case.disturbance_time)
    budget_used = metrics["budget_used"] or 0.0
    is_binding = (
        optimum.benchmark_spend > 0
        and optimum.benchmark_spend * budget_used >= 0.999 * optimum.spend
    )
    share = optimum.share if optimum.benchmark > 0 else None
    return {"share": share, "binding": is_binding, **metrics}
