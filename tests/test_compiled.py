"""The on-disk cache of compiled kernels."""

import gc
import json
import os
import subprocess
import sys

import numba
import pytest

from rtbsim._core.jit import compile_inline, compile_subroutine

SOURCES = {
    "package/constants.py": "OFFSET = 1\nFACTOR = 10\n",
    "package/nested/leaf.py": """
from package import constants
from rtbsim._core import jit

@jit.compile_inline
def scale(x):
    return x * constants.FACTOR * 2
""",
    "other/middle.py": """
import package.nested.leaf
from package.constants import OFFSET
from rtbsim._core.jit import compile_inline

@compile_inline
def shift(x):
    return package.nested.leaf.scale(x) + OFFSET
""",
    "caller.py": """
from other.middle import shift
from rtbsim._core.jit import compile_loop

@compile_loop
def compute(x):
    return shift(x)
""",
    "package/unrelated.py": "VALUE = 1\n",
}
PROGRAM = """
import json, package.unrelated
from caller import compute
print(json.dumps([compute(3), bool(compute.stats.cache_hits)]))
"""


def run_program(directory, program=PROGRAM, **variables):
    completed = subprocess.run(
        [sys.executable, "-B", "-c", program],
        cwd=directory,
        env=os.environ | {"NUMBA_CACHE_DIR": str(directory / "cache")} | variables,
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stderr
    return json.loads(completed.stdout)


def test_a_kernel_is_recompiled_exactly_when_a_dependency_changes(tmp_path):
    for name, source in SOURCES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(source)
    assert run_program(tmp_path) == [61, False]
    edits = [
        ("package/unrelated.py", "1", "2", [61, True]),
        ("package/nested/leaf.py", "* 2", "* 3", [91, False]),
        ("package/constants.py", "FACTOR = 10", "FACTOR = 20", [181, False]),
        ("package/constants.py", "OFFSET = 1", "OFFSET = 2", [182, False]),
    ]
    for name, old, new, expected in edits:
        path = tmp_path / name
        path.write_text(path.read_text().replace(old, new))
        assert run_program(tmp_path) == expected, (name, new)


def test_a_subroutine_runs_in_a_kernel_and_not_from_python():
    @compile_subroutine
    def double_value(x):
        return 2 * x

    @compile_inline
    def increment_double(x):
        return double_value(x) + 1

    assert numba.njit(lambda x: increment_double(x))(3) == 7
    with pytest.raises(TypeError, match="only from a kernel"):
        double_value(3)
    assert gc.isenabled()


@pytest.mark.slow
def test_disabling_the_jit_gives_the_same_result(tmp_path):
    program = """
import rtbsim as rtb
rule = rtb.strategies.PerAuction(lambda state, auction: auction.pctr, compile=True)
bidders = [rtb.Bidder("learner"), rtb.Bidder("rule", strategy=rule)]
print(rtb.Market(rtb.SyntheticTraffic(20_000, ctr=0.02), bidders).run().summary["spend"].to_list())
"""
    # The first run has an empty cache, so it also compiles with the variable set.
    assert run_program(tmp_path, program, NUMBA_DISABLE_JIT="1") == run_program(tmp_path, program)
