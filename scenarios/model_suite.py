"""pCTR models as the same bidder in 15 worlds, against the best attainable profit.

Add your own with `--set models=mine.py`, where the file defines `model()`.
"""

import rtbsim as rtb
from rtbsim import report, studies

QUICK_WORLDS = (
    "logistic",
    "two inventories",
    "confounded",
    "cheap junk",
    "several slots",
    "first price",
    "realistic",
)


def market(world="realistic", world_seed=0, scale=1.0):
    """Return one world of the suite, with CE as the tested bidder."""
    return studies.create_world(world, world_seed, scale=scale)


def study(
    runner,
    seed=0,
    quick=False,
    models=(),
    built_in=True,
    worlds=None,
    log=None,
    nonclick_weight=1,
    scale=None,
    replications=None,
    tuning=False,
):
    """Run the suite, and return its report page. `studies.run_model_suite` has the parameters.

    models: files or built-in names, as a list or separated by commas.
    nonclick_weight: the number of non-clicks that each one in `log` represents.
    """
    if log is None and nonclick_weight != 1:
        raise rtb.InputError(f"nonclick_weight={nonclick_weight!r} has no effect without log")
    if quick and worlds is None:
        worlds = QUICK_WORLDS if log is None else (*QUICK_WORLDS, "fitted")
    default_scale, default_replications = (0.25, 2) if quick else (1.0, 5)
    suite = studies.run_model_suite(
        [name.strip() for name in models.split(",")] if isinstance(models, str) else models,
        built_in=built_in,
        worlds=worlds,
        log=None if log is None else rtb.SyntheticTraffic.fit(log, nonclick_weight=nonclick_weight),
        scale=default_scale if scale is None else scale,
        replications=default_replications if replications is None else replications,
        seed=seed,
        tuning=tuning,
        runner=runner,
    )
    return report.page(suite)
