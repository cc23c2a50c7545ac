"""rlbidder on the wide market. Needs `pip install --no-deps rlbidder==0.1.0`.

Run as a script, so that it can have the allocator settings under which it is fastest.
"""

import importlib.util
import sys
import types

import numpy as np
from markets import CONTROL_STEP_COUNT, SLOTS, draw_coefficients
from timing import time_best_call

REQUEST_COUNT = 500_000
ALLOCATOR_VARIABLES = {"MALLOC_TRIM_THRESHOLD_": "268435456", "MALLOC_MMAP_THRESHOLD_": "33554432"}


def import_simulator_class():
    """Import only the simulator module: the package's `__init__` needs a training stack."""
    directory = importlib.util.find_spec("rlbidder").submodule_search_locations[0]
    for name, path in (("rlbidder", directory), ("rlbidder.envs", f"{directory}/envs")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [path]
    return importlib.import_module("rlbidder.envs.simulator").AuctionSimulator


def simulate_day(simulator, budgets, conversions):
    weights = draw_coefficients(48).astype(np.float32)
    rng = np.random.default_rng(0)
    remaining = budgets.copy()
    for _ in range(CONTROL_STEP_COUNT):
        features = rng.standard_normal((len(conversions), 8), np.float32)
        pctr = 1 / (1 + np.exp(-(features @ weights[:, 1:].T + weights[:, 0])))
        bids = pctr * (remaining > 1e-3 * budgets)
        _, cost, _, _ = simulator.simulate_ad_bidding_multi_slots(
            pctr, pctr, bids, remaining, conversions
        )
        remaining -= cost.sum(axis=0)
    return budgets - remaining


if __name__ == "__main__":
    simulator = import_simulator_class()(
        48, num_slots=3, slot_exposure_coefficients=np.array(SLOTS), reserve_pv_price=0
    )
    conversions = np.random.default_rng(1).random((REQUEST_COUNT // CONTROL_STEP_COUNT, 48)) < 0.003
    slack_seconds, spend = time_best_call(
        lambda: simulate_day(simulator, np.full(48, 1e6), conversions)
    )
    binding_seconds, _ = time_best_call(lambda: simulate_day(simulator, spend / 2, conversions))
    print(REQUEST_COUNT / slack_seconds, REQUEST_COUNT / binding_seconds)
