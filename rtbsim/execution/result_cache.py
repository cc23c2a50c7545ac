"""Deciding which runs of a study are reused, and which are saved."""

import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import cast

from rtbsim.execution.cache_key import Fingerprinter, FingerprintError
from rtbsim.execution.input_tracking import find_named_files
from rtbsim.execution.isolation import Run, RunReport
from rtbsim.execution.result_store import ResultStore


class RunCache[Task, T]:
    """The saved results of one call of `Runner.map`."""

    def __init__(
        self, directory: str | Path, function: Callable[[Task], T], runs: list[Run[Task]]
    ) -> None:
        self._store = ResultStore(directory)
        self._run_count = len(runs)
        self._keys: dict[int, str] = {}
        self._reported_reasons: set[str] = set()
        fingerprints = Fingerprinter()
        for index, run in enumerate(runs):
            try:
                self._keys[index] = fingerprints((function, run.task, run.seed))
            except FingerprintError as error:
                self._warn_unsaved(str(error))
        self._named_files = find_named_files(fingerprints.strings)

    def load_results(self) -> dict[int, T]:
        """Return the saved results that are still valid, by task index."""
        results = {}
        for index, key in self._keys.items():
            try:
                results[index] = cast(T, self._store.load_result(key))
            except KeyError:
                continue
        logging.getLogger("rtbsim").warning(
            "Reused %d of %d runs from %r.",
            len(results),
            self._run_count,
            str(self._store.directory),
        )
        return results

    def save_report(self, index: int, report: RunReport[T]) -> None:
        """Save the result of task `index`, or warn if it cannot be saved."""
        if index not in self._keys or report.inputs is None:
            return
        if report.inputs.external_source:
            self._warn_unsaved(f"its inputs cannot be validated: {report.inputs.external_source}")
            return
        report.inputs.merge_from(self._named_files)
        try:
            self._store.save_result(self._keys[index], report.result, report.inputs.digests)
        except TypeError as error:
            self._warn_unsaved(str(error))

    def _warn_unsaved(self, reason: str) -> None:
        if reason not in self._reported_reasons:
            self._reported_reasons.add(reason)
            warnings.warn(f"this study will not resume: {reason}", stacklevel=5)
