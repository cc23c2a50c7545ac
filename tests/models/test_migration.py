"""Model files that rtbsim 0.1.0 wrote. Their predictions are snapshots from that version."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from rtbsim import models
from rtbsim.models.storage import schema
from tests.models.saved import write_format_1 as fixtures

DIRECTORY = Path(__file__).parent / "saved" / "format-1"
LOG = pl.read_parquet(DIRECTORY / "log.parquet")
EXPECTED = pl.read_csv(DIRECTORY / "expected.csv")
NAMES = sorted(path.stem for path in DIRECTORY.glob("*.model"))
# Oracle(hidden=False) predicts only in a market.
PREDICTING_NAMES = [name for name in NAMES if name in EXPECTED and name != "oracle-visible"]
LOAD_ARGUMENTS = {
    "network": {"module": fixtures.create_module},
    "linear-custom-loss": {"loss": fixtures.compute_squared_loss},
}


def load_fixture(name, directory=DIRECTORY):
    return models.load(directory / f"{name}.model", **LOAD_ARGUMENTS.get(name, {}))


def read_index(path):
    with zipfile.ZipFile(path) as archive:
        return archive.read("model.json").decode()


def test_every_model_of_format_1_has_a_fixture():
    exported = [getattr(models, name) for name in models.__all__]
    expected = {cls for cls in exported if hasattr(cls, "predict")}
    expected.remove(models.Recommended)  # first stored at format 2
    assert {type(load_fixture(name)) for name in NAMES} == expected
    assert {json.loads(read_index(DIRECTORY / f"{name}.model"))["format"] for name in NAMES} == {1}


@pytest.mark.parametrize("is_saved_again", [False, True])
@pytest.mark.parametrize("name", PREDICTING_NAMES)
def test_a_format_1_model_predicts_and_refits_as_in_its_release(name, is_saved_again, tmp_path):
    model = load_fixture(name)
    if is_saved_again:
        models.save(model, tmp_path / f"{name}.model")
        model = load_fixture(name, tmp_path)
    is_network = hasattr(model, "weights")
    if is_network:
        model.device = "cpu"
    log = fixtures.select_features(name, LOG)
    rows = log.head(fixtures.PREDICTED_ROW_COUNT)
    expected = EXPECTED[name].to_numpy()
    assert model.predict(rows) == pytest.approx(expected, rel=1e-5 if is_network else 1e-12)
    if name == "iv":
        assert model.bid_ctr(rows) == pytest.approx(EXPECTED["iv bid_ctr"].to_numpy(), rel=1e-12)
    # Training in single precision varies with the processor.
    expected = EXPECTED[f"{name} refitted"].to_numpy()
    assert model.fit(log).predict(rows) == pytest.approx(expected, rel=1e-2 if is_network else 1e-5)


@pytest.mark.parametrize("name", ["eu-unfitted", "ivbs-unfitted"])
def test_an_unfitted_format_1_model_keeps_its_prior_and_fits(name):
    model = load_fixture(name)
    assert (model.predict(LOG) == 0.05).all()
    assert model.fit(LOG).clicks == LOG["click"].sum()


def test_format_1_settings_are_kept():
    assert load_fixture("oracle-visible") == models.Oracle(hidden=False)
    model = load_fixture("linear")
    assert (model.penalty, model.value, model.max_noise, model.min_clicks) == (3, 2, None, 5)
    assert 0 < load_fixture("eu-budget").bid_scale < 1


def test_a_users_attributes_in_a_format_1_file_are_kept(tmp_path):
    index = json.loads(read_index(DIRECTORY / "eu-unfitted.model"))
    index["model"]["value"]["state"]["notes"] = {"kind": "tuple", "value": ["kind", 2]}
    with (
        zipfile.ZipFile(DIRECTORY / "eu-unfitted.model") as source,
        zipfile.ZipFile(tmp_path / "a.model", "w") as target,
    ):
        for member in source.namelist():
            data = json.dumps(index) if member == "model.json" else source.read(member)
            target.writestr(member, data)
    assert models.load(tmp_path / "a.model").notes == ("kind", 2)


@pytest.mark.parametrize("name", NAMES)
def test_a_file_holds_no_name_from_the_source(name, tmp_path):
    """An attribute that `schema` does not list would be saved among the user's attributes."""
    model = load_fixture(name)
    models.save(model.fit(LOG), tmp_path / "a.model")
    index = read_index(tmp_path / "a.model")
    assert not re.findall(
        r'rtbsim|"_|"(?:input_layer|tower|first_stage\.input_layer)\.|"user_attributes": \{"', index
    )


def test_renaming_an_attribute_changes_no_file(tmp_path, monkeypatch):
    models.save(model := load_fixture("ce"), tmp_path / "before.model")
    monkeypatch.setitem(schema.STORED_CLASSES["ce"].attributes, "coefficients", "renamed")
    renamed_model = load_fixture("ce")
    assert np.array_equal(renamed_model.renamed, model.theta)
    models.save(renamed_model, tmp_path / "after.model")
    assert (tmp_path / "after.model").read_bytes() == (tmp_path / "before.model").read_bytes()
