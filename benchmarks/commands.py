"""Start-up, whole commands against the release, and the overhead of running studies."""

import tempfile

from timing import (
    THREAD_VARIABLES,
    extract_release,
    run_python,
    time_best_call,
    time_call,
    time_command,
)

import rtbsim as rtb
from rtbsim.studies import Runner

SMALL_RUN_COUNT = 1000
DEFAULT_THREADS = dict.fromkeys(THREAD_VARIABLES)


def measure_start_up():
    programs = {
        "`import rtbsim`": ("-c", "import rtbsim"),
        "Importing `Market` and the models": ("-c", "from rtbsim import Market, models"),
        "`rtbsim --help`": ("-m", "rtbsim", "--help"),
    }
    for name, arguments in programs.items():
        seconds, _ = time_best_call(lambda arguments=arguments: run_python(*arguments))
        yield name, f"{seconds:.2f} s"


def compare_with_release(name, *arguments, **variables):
    variables |= DEFAULT_THREADS
    release_seconds = time_command(*arguments, PYTHONPATH=extract_release(), **variables)
    seconds = time_command(*arguments, **variables)
    return name, f"{seconds:.1f} s, {release_seconds / seconds:.1f}x 0.1.0's speed"


def measure_commands():
    with tempfile.TemporaryDirectory() as directory:
        cache = {"NUMBA_CACHE_DIR": directory}
        yield compare_with_release("The first `rtbsim run`, compiling included", "run", **cache)
        yield compare_with_release("`rtbsim run`", "run", **cache)
        yield "The same on one thread", f"{time_command('run', **cache):.1f} s"
        for command in ("tournament", "pacing"):
            name = f"`rtbsim {command} --workers 2`"
            yield compare_with_release(name, command, "--workers", "2", **cache)


def measure_overhead(worker_count):
    bidder = rtb.Bidder("one", rtb.models.Constant(0.003))
    market = rtb.Market(rtb.SyntheticTraffic(10_000), [bidder], duration="1h", report_every="1h")
    market.run()
    run_seconds = time_call(lambda: [market.run(seed) for seed in range(200)]) / 200
    with tempfile.TemporaryDirectory() as directory:
        runner = Runner(worker_count, folder=directory)
        seconds = time_call(rtb.replicate, market, SMALL_RUN_COUNT, runner=runner)
    overhead = seconds / SMALL_RUN_COUNT * worker_count - run_seconds
    name = f"{SMALL_RUN_COUNT:,} small runs, each saved, workers={worker_count}"
    return name, f"{1000 * overhead:.1f} ms of overhead per run and worker"


def measure_all():
    yield from measure_start_up()
    yield from measure_commands()
    yield from map(measure_overhead, (1, 2))
