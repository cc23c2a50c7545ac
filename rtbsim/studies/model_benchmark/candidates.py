"""The models under test, from objects, functions, files or built-in names."""

import pickle
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import cast

from rtbsim import models
from rtbsim.errors import InputError
from rtbsim.execution.pickling import pickle_by_value
from rtbsim.execution.script_loader import Script
from rtbsim.execution.tracebacks import format_exception
from rtbsim.models.protocol import CTRModel, validate_model

type ModelFactory = Callable[[], CTRModel]
type ModelSource = CTRModel | ModelFactory | str | Path
"""A model, a function or class that returns one, a file with `model()`, or a name in `models`."""
type ModelSources = ModelSource | Iterable[ModelSource] | Mapping[str, ModelSource]

BASELINE = "CE"
BUILT_IN_MODELS = (BASELINE, "EU", "RR", "IV", "Recommended")


@dataclass(frozen=True)
class Candidate:
    """A model under test.

    source: a model, or a function or class that returns one.
    is_from_file: whether `source` is the `model` function of a user's file.
    """

    name: str
    source: CTRModel | ModelFactory
    is_from_file: bool = False

    @classmethod
    def from_source(cls, source: ModelSource, name: str | None = None) -> Candidate:
        """Return the candidate for `source`, by default named after its file, function or class."""
        if not isinstance(source, str | Path):
            return cls(name or str(getattr(source, "__name__", type(source).__name__)), source)
        if (path := Path(source)).is_file():
            script = Script(path.absolute(), path.read_bytes())
            return cls(name or script.name, script.load_function("model"), is_from_file=True)
        model_class = getattr(models, str(source), None)
        if not (isinstance(model_class, type) and hasattr(model_class, "predict")):
            raise InputError(
                f"models has {str(source)!r:.200}, which is neither a file nor a model class of "
                "rtbsim.models"
            )
        return cls(name or str(source), model_class)

    def create_model(self) -> CTRModel:
        """Return a model for one run. A market copies it, so a shared object is not modified."""
        model = self.source
        if self.is_from_file:  # each run gets its own copy of the file's global variables
            model = pickle.loads(pickle_by_value(model, detached=True))
        if isinstance(model, type) or (callable(model) and not hasattr(model, "predict")):
            try:
                model = model()
            except (Exception, SystemExit) as error:
                raise InputError(f"model {self.name!r}: {format_exception(error)}") from None
        validate_model(f"model {self.name!r}", model)
        return cast("CTRModel", model)


def create_candidates(sources: ModelSources, built_in: bool) -> list[Candidate]:
    """Return the baseline, the other built-in models if `built_in` is true, and then `sources`."""
    if isinstance(sources, Mapping):
        added = [Candidate.from_source(source, str(name)) for name, source in sources.items()]
    elif isinstance(sources, Iterable) and not (
        isinstance(sources, str) or hasattr(sources, "predict")
    ):
        added = [Candidate.from_source(source) for source in sources]
    else:
        added = [Candidate.from_source(cast("ModelSource", sources))]
    names = BUILT_IN_MODELS if built_in else [BASELINE]
    by_name = {name: Candidate(name, getattr(models, name)) for name in names}
    for candidate in added:
        if by_name.setdefault(candidate.name, candidate).source is not candidate.source:
            raise InputError(
                f"two models have the name {candidate.name!r}: pass models as a dict by name"
            )
        candidate.create_model()  # an invalid model is refused before any run
    return list(by_name.values())
