import os
import subprocess
import sys

import numpy as np
import pytest
import torch

import rtbsim as rtb
from rtbsim import models
from tests.models.test_network_fields import DeepFM
from tests.models.test_networks import LOG, TEST_LOG, compute_relative_error, create_dropout_module

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
NAMES = ["Naive", "IVBS", "IVFS", "IVSSFS", "UBIPS", "Network", "DeepFM"]
NAMES += ["PublishedNaive", "PublishedIVSSFS", "PublishedUBIPS"]
PREDICT_SCRIPT = """
import sys, numpy as np, torch
from pathlib import Path
from rtbsim import models
from tests.models.test_network_fields import DeepFM
from tests.models.test_networks import TEST_LOG, create_dropout_module
assert not torch.cuda.is_available()
for path in sys.argv[1:]:
    module = {"Network": create_dropout_module, "DeepFM": DeepFM}.get(Path(path).name)
    model = models.load(path, module=module)
    np.save(path + ".npy", model.predict(TEST_LOG))
"""


def create_network(name, device="cuda", **settings):
    settings |= {"max_epochs": 4, "batch_size": 128, "device": device}
    if name == "DeepFM":
        return models.Network(DeepFM, field_embedding_size=8, **settings)
    if name == "Network":
        return models.Network(create_dropout_module, **settings)
    class_name = name.removeprefix("Published")
    return getattr(models, class_name)(as_published=class_name != name, **settings)


def test_the_default_device_is_the_cpu_although_there_is_a_gpu():
    model = models.Naive(max_epochs=1).fit(LOG)
    assert not any(weight.is_cuda for weight in model.network.parameters())


@pytest.mark.parametrize("name", NAMES)
def test_a_gpu_fit_is_repeatable_and_as_accurate_as_a_cpu_fit(name):
    rng_state = torch.cuda.get_rng_state()
    model, repeated = (create_network(name).fit(LOG[:8000]).fit(LOG) for _ in range(2))
    assert all(weight.is_cuda for weight in model.network.parameters())
    assert np.array_equal(model.predict(TEST_LOG), repeated.predict(TEST_LOG))
    assert torch.equal(torch.cuda.get_rng_state(), rng_state)
    cpu_model = create_network(name, device="cpu").fit(LOG[:8000]).fit(LOG)
    assert not any(weight.is_cuda for weight in cpu_model.network.parameters())
    # A constant pCTR has an error of 1.
    assert compute_relative_error(model, TEST_LOG) == pytest.approx(
        compute_relative_error(cpu_model, TEST_LOG), abs=0.1
    )


def test_a_network_saved_on_a_gpu_predicts_the_same_without_one(tmp_path):
    networks = {tmp_path / name: create_network(name).fit(LOG) for name in NAMES}
    for path, model in networks.items():
        models.save(model, path)
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", PREDICT_SCRIPT, *networks], env=environment, check=True)
    for path, model in networks.items():
        assert np.load(f"{path}.npy") == pytest.approx(model.predict(TEST_LOG), rel=1e-4)


def test_a_module_that_is_already_on_the_gpu_trains_on_either_device():
    for device in ("cpu", "cuda"):
        model = models.Network(torch.nn.Linear(18, 1).cuda(), "EU", device=device).fit(LOG)
        assert compute_relative_error(model, TEST_LOG) < 0.5


@pytest.mark.parametrize("name", NAMES)
def test_a_market_with_a_gpu_network_is_repeatable(name):
    traffic = rtb.SyntheticTraffic(4000, ctr=0.1, outside=None)
    bidder = rtb.Bidder("a", create_network(name, prior=0.1), retrain_every="8h")
    result, repeated = (rtb.Market(traffic, [bidder]).run(seed=1) for _ in range(2))
    assert result.summary.equals(repeated.summary)
    assert all(weight.is_cuda for weight in result.models["a"].network.parameters())
