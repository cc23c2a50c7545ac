"""Pages and plots for the results of runs and studies."""

import pkgutil

from rtbsim.errors import InputError
from rtbsim.report.export import save_page, write_html
from rtbsim.report.html_document import notebook_html
from rtbsim.report.model import Page

__all__ = ["Page", "notebook_html", "page", "save_page", "write_html"]

# The name of a result's class, and the function that makes its page (imported when needed).
_PAGES = {
    "PacingSuite": "rtbsim.report.pacing:create_suite_page",
    "ModelSuite": "rtbsim.report.model_suite:create_page",
    "ShipCheck": "rtbsim.report.pacing:create_ship_check_page",
    "Replay": "rtbsim.report.replay:create_page",
    "Result": "rtbsim.report.run:create_page",
    "Comparison": "rtbsim.report.studies:create_comparison_page",
    "Experiment": "rtbsim.report.experiment:create_page",
    "Replications": "rtbsim.report.studies:create_replications_page",
    "Sweep": "rtbsim.report.studies:create_sweep_page",
    "Tournament": "rtbsim.report.tournament:create_page",
    "Accuracy": "rtbsim.report.accuracy:create_page",
}


def page(result: object) -> Page:
    """Return the `Page` of `result`, the result of a run or a study."""
    if isinstance(result, Page):
        return result
    for cls in type(result).__mro__:
        if cls.__name__ in _PAGES and cls.__module__.startswith("rtbsim."):
            return pkgutil.resolve_name(_PAGES[cls.__name__])(result)
    raise InputError(f"result must be the result of a run or a study, not {type(result).__name__}")
