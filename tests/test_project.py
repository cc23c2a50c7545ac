"""Import cost, the manual's code, the bundled studies and the kernel cache."""

import importlib.util
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from rtbsim._core.resources import list_bundled_files

ROOT = Path(__file__).parent.parent


def run_python(*arguments, cwd=None, **variables):
    completed = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert completed.returncode == 0, completed.stdout[-2000:] + completed.stderr[-4000:]
    return completed


def test_importing_loads_and_compiles_nothing_heavy():
    run_python(
        "-c",
        "import sys, rtbsim.cli; assert not {'numpy', 'polars', 'numba'} & set(sys.modules);"
        "from rtbsim import *; from rtbsim.exchange.clearing import clear_requests;"
        "assert not clear_requests.signatures and not {'torch', 'matplotlib'} & set(sys.modules)",
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda p: p.name
)
def test_the_manuals_code_runs_and_its_links_resolve(page, tmp_path):
    text = page.read_text(encoding="utf-8")
    for target in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (page.parent / target).exists(), target
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", text)
    if importlib.util.find_spec("pettingzoo") is None:
        blocks = [block for block in blocks if "ParallelBiddingEnv" not in block]
    if blocks:
        (tmp_path / "page.py").write_text("\n".join(blocks), encoding="utf-8")
        run_python("page.py", cwd=tmp_path, RTBSIM_DATA="", MPLBACKEND="agg")


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [n for n, p in list_bundled_files("scenarios").items() if b"def study(" in p.read_bytes()],
)
def test_each_study_runs_at_its_quick_setting(name, tmp_path):
    run_python(
        "-m", "rtbsim", "study", name, "--quick", "--workers", "1", "--out", "out", cwd=tmp_path
    )
    assert "<table" in (tmp_path / "out/report.html").read_text(encoding="utf-8")


@pytest.mark.slow
def test_kernels_pass_with_bounds_checking(tmp_path):
    tests = ["tests/market/test_equivalence.py", "tests/market/test_auctions.py"]
    run_python(
        "-m", "pytest", "-q", *tests, cwd=ROOT, NUMBA_BOUNDSCHECK="1", NUMBA_CACHE_DIR=str(tmp_path)
    )


SMALL_RUN = (
    "import rtbsim as rtb; bidder = rtb.Bidder('a', rtb.models.Constant(0.01));"
    "print(rtb.Market(rtb.SyntheticTraffic(999), [bidder]).run().summary['spend'][0])"
)


@pytest.mark.slow
def test_it_runs_while_others_compile_and_without_a_cache_directory(tmp_path):
    shared = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path / "cache")}
    (tmp_path / "file").touch()  # nobody, not even root, can create a directory under a file
    uncached = os.environ | {
        "NUMBA_CACHE_DIR": str(tmp_path / "file/cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    runs = [
        subprocess.Popen(
            [sys.executable, "-c", SMALL_RUN],
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for env in (shared, shared, uncached)
    ]
    outputs = [run.communicate() for run in runs]
    warm = run_python("-c", SMALL_RUN, **shared)
    assert {out for out, _ in outputs} == {warm.stdout}
    assert "compiling" in outputs[-1][1]
    assert not warm.stderr
