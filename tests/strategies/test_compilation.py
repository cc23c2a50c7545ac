"""A compiled rule reads the current value of everything that numba freezes."""

import sys
from types import ModuleType

import pytest

import rtbsim as rtb
from rtbsim import models, strategies

RULE = "def rule(state, auction):\n    return {} * auction.value\n"
HELPER = "def get_shade():\n    return SHADE\n"
CASES = {
    "global": ("SHADE = 1.0\n" + RULE.format("SHADE"), "SHADE = 0.25"),
    "array element": ("A = np.ones(2)\n" + RULE.format("A[1]"), "A[1] = 0.25"),
    "array in a tuple": ("T = (np.ones(2),)\n" + RULE.format("T[0][1]"), "T[0][1] = 0.25"),
    "module attribute": ("other.SHADE = 1.0\n" + RULE.format("other.SHADE"), "other.SHADE = 0.25"),
    "plain helper": ("SHADE = 1.0\n" + HELPER + RULE.format("get_shade()"), "SHADE = 0.25"),
    "jitted helper in another module": (
        f"exec({'SHADE = 1.0\n' + HELPER!r}, vars(other))\n"
        "other.get_shade = numba.njit(other.get_shade)\n" + RULE.format("other.get_shade()"),
        "other.SHADE = 0.25",
    ),
    "jitted rule": ("SHADE = 1.0\n@numba.njit\n" + RULE.format("SHADE"), "SHADE = 0.25"),
    "closure": (
        "def create_rule(shade):\n    return lambda state, auction: shade * auction.value\n"
        "rule = create_rule(1.0)",
        "rule.__closure__[0].cell_contents = 0.25",
    ),
}


def import_rules(source, monkeypatch):
    """An importable module, whose functions pickle by reference."""
    module = ModuleType("user_rules")
    module.other = ModuleType("user_settings")
    monkeypatch.setitem(sys.modules, module.__name__, module)
    exec("import numba\nimport numpy as np\n" + source, vars(module))
    return module


def compute_mean_bids(rule, processes=()):
    strategy = strategies.PerAuction(rule, compile=True)
    bidder = rtb.Bidder("a", models.Constant(0.1), strategy=strategy)
    market = rtb.Market(
        rtb.SyntheticTraffic(200, outside=None),
        [bidder],
        rtb.Exchange(pricing="first"),
        processes=processes,
        report_every="12h",
    )
    return (market.run().timeline["cpm"] / 1000).to_list()


@pytest.mark.parametrize("case", CASES)
def test_change_between_runs_reaches_a_compiled_rule(case, monkeypatch):
    source, change = CASES[case]
    module = import_rules(source, monkeypatch)
    assert compute_mean_bids(module.rule) == pytest.approx([1, 1])
    exec(change, vars(module))
    assert compute_mean_bids(module.rule) == pytest.approx([0.25, 0.25])


def test_change_by_a_process_reaches_a_compiled_rule(monkeypatch):
    module = import_rules(CASES["global"][0], monkeypatch)

    def lower_bids(sim):
        yield sim.wait("12h")
        module.SHADE = 0.25

    assert compute_mean_bids(module.rule, [lower_bids]) == pytest.approx([1, 0.25])
