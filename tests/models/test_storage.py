import io
import json
import os
import sys
import zipfile
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer
from sklearn.tree import DecisionTreeClassifier
from torch import nn

from rtbsim import models
from rtbsim.errors import InputError
from rtbsim.models import load, save

FAST_SETTINGS = {"max_epochs": 1, "batch_size": 16}


def create_log(row_count=2000):
    rng = np.random.default_rng(0)
    x = rng.normal(size=row_count)
    jitter = rng.normal(0, 0.5, row_count)
    price = rng.lognormal(0, 0.5, row_count)
    text = rng.choice(["a", 'é "b"\n', "=1+1"], row_count)
    log = pl.DataFrame(
        {"x": x, "ad": text, "tags": [["t"], None] * (row_count // 2), "jitter": jitter}
    )
    log = log.with_columns(bid=np.exp(jitter), won=np.exp(jitter) > price, click_value=3.0)
    outcomes = {"price": price, "click": rng.random(row_count) < 1 / (1 + np.exp(1 - 2 * x))}
    return log.with_columns(**outcomes, pctr=0.1, true_ctr=0.2).with_columns(
        pl.when("won").then(pl.col(name)) for name in outcomes
    )


LOG = create_log()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.model"


def rewrite_archive(path, edit):
    """Let `edit` edit the index and the other members of a saved model."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    edit(index := json.loads(members.pop("model.json")), members)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in {"model.json": json.dumps(index), **members}.items():
            archive.writestr(name, data)


LEARNING_MODELS = [
    *(model_class() for model_class in (models.CE, models.SE, models.EU, models.RR, models.IV)),
    models.EU(budget=100.0),
    models.CE(online=True),
    *(model_class(**FAST_SETTINGS) for model_class in (models.Naive, models.IVSSFS, models.UBIPS)),
    models.Classifier(LogisticRegression()),
]


@pytest.mark.parametrize("model", LEARNING_MODELS, ids=repr)
def test_a_loaded_model_predicts_and_refits_like_the_saved_one(model, path):
    for log in (LOG[:1500], LOG):
        save(model, path)
        loaded = load(path)
        assert type(loaded) is type(model) and loaded.fitted == model.fitted
        assert np.array_equal(loaded.predict(LOG), model.predict(LOG))
        assert np.array_equal(loaded.fit(log).predict(LOG), model.fit(log).predict(LOG))


def test_every_exported_model_saves(path):
    arguments = {
        "Constant": [0.1],
        "Logistic": [[-1.0, 0.5]],
        "Network": [nn.Linear],
        "Classifier": [LogisticRegression()],
    }
    class_names = [name for name in models.__all__ if hasattr(getattr(models, name), "predict")]
    assert len(class_names) >= 17
    for name in class_names:
        model = getattr(models, name)(*arguments.get(name, []))
        save(model, path)
        loaded = load(path, module=nn.Linear if name == "Network" else None)
        assert type(loaded) is type(model) and vars(loaded).keys() == vars(model).keys()
        if isinstance(model, models.static.StaticModel):
            assert loaded == model


def test_values_keep_their_types(path):
    model = models.CE()
    model.notes = [(1, {2: "kind"}), {"kind": 1}, {3}, -np.inf, 2**70, np.float32(0.1), True, 0.1]
    model.table = LOG
    save(model, path)
    assert repr(load(path).notes) == repr(model.notes) and load(path).table.equals(LOG)


def test_a_network_takes_its_module_again(path):
    def create_module(width):
        return nn.Sequential(nn.Linear(width, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))

    model = models.Network(create_module, "EU", **FAST_SETTINGS).fit(LOG)
    save(model, path)
    for module in (create_module, create_module(17)):
        assert np.array_equal(load(path, module=module).predict(LOG), model.predict(LOG))
    with pytest.raises(InputError, match="pass module="):
        load(path)
    with pytest.raises(InputError, match="does not fit"):
        load(path, module=nn.Linear(17, 1))


def test_a_users_loss_is_needed_only_to_fit_again(path):
    def compute_loss(pctr, rows):
        return (pctr - rows.click) ** 2

    save(model := models.Linear(compute_loss).fit(LOG), path)
    save(load(path), path)
    assert np.array_equal(load(path).predict(LOG), model.predict(LOG))
    with pytest.raises(InputError, match="loss="):
        load(path).fit(LOG)
    assert np.array_equal(
        load(path, loss=compute_loss).fit(LOG).predict(LOG), model.fit(LOG).predict(LOG)
    )


def test_a_classifier_of_types_unknown_to_skops_must_be_trusted(path, monkeypatch):
    save(model := models.Classifier(DecisionTreeClassifier(max_depth=2)).fit(LOG), path)
    with pytest.raises(InputError, match=r"trusted=\['sklearn.tree._tree.Tree'\]"):
        load(path)
    loaded = load(path, trusted=["sklearn.tree._tree.Tree"])
    assert np.array_equal(loaded.predict(LOG), model.predict(LOG))
    monkeypatch.setitem(sys.modules, "skops.io", None)
    with pytest.raises(InputError, match="pip install"):
        save(model, path)


class UserSubclass(models.CE):
    pass


def create_model_with_attribute(value):
    model = models.CE()
    model.extra = value
    return model


@pytest.mark.parametrize(
    "model",
    [
        UserSubclass(),
        type("CE", (models.CE,), {})(),
        models.CE,
        create_model_with_attribute(print),
        create_model_with_attribute(np.array([object()])),
        models.Classifier(make_pipeline(FunctionTransformer(lambda x: x), LogisticRegression())),
    ],
)
def test_what_cannot_be_saved_is_refused_and_the_old_file_kept(model, path):
    save(models.Constant(0.5), path)
    with pytest.raises(InputError, match="cannot save"):
        save(model, path)
    assert load(path) == models.Constant(0.5)


def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(path, monkeypatch):
    def raise_disk_full(_):
        raise OSError(28, "No space left on device")

    save(models.Constant(0.5), path)
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(InputError, match="No space left"):
        save(models.Constant(0.1), path)
    assert load(path) == models.Constant(0.5) and list(path.parent.iterdir()) == [path]


def test_a_missing_file_is_named_and_a_missing_directory_is_created(path):
    with pytest.raises(InputError, match="No such file"):
        load(path)
    save(models.Constant(0.5), path / "model")
    assert load(path / "model") == models.Constant(0.5)


@pytest.mark.parametrize("is_archive", [False, True])
def test_an_unrelated_file_is_replaced_only_with_overwrite(path, is_archive):
    path.write_text("notes")
    if is_archive:
        with zipfile.ZipFile(path, "w") as archive:
            archive.writestr("model.json", '{"layers": []}')
    contents = path.read_bytes()
    with pytest.raises(InputError, match="overwrite=True"):
        save(models.Constant(0.5), path)
    assert path.read_bytes() == contents
    save(models.Constant(0.5), path, overwrite=True)
    assert load(path) == models.Constant(0.5)


@pytest.mark.parametrize("arguments", [{"module": nn.Linear}, {"loss": max}, {"trusted": ["a"]}])
def test_an_unused_argument_of_load_is_refused(path, arguments):
    save(models.CE(), path)
    with pytest.raises(InputError, match=f"{next(iter(arguments))}= has no effect"):
        load(path, **arguments)


def test_a_network_whose_device_is_absent_loads_on_the_default_device(path):
    save(model := models.Naive(**FAST_SETTINGS).fit(LOG), path)
    rewrite_archive(
        path, lambda index, _: index["model"]["value"]["state"].update(device="cuda:99")
    )
    assert np.array_equal(load(path).predict(LOG), model.predict(LOG))


def test_a_missing_state_key_is_refused(path):
    save(models.CE(), path)
    rewrite_archive(path, lambda index, _: index["model"]["value"]["state"].pop("prior"))
    with pytest.raises(InputError, match=r"missing or unknown keys \['prior'\]"):
        load(path)


def test_damage_is_reported_or_harmless(path):
    save(model := models.CE().fit(LOG), path)
    data = path.read_bytes()
    rows = LOG[:20]
    refused_count = 0
    for offset in range(0, len(data), 11):
        path.write_bytes(data[:offset])
        with pytest.raises(InputError, match="damaged"):
            load(path)
        path.write_bytes(data[:offset] + bytes([data[offset] ^ 0x55]) + data[offset + 1 :])
        try:
            assert np.array_equal(load(path).predict(rows), model.predict(rows))
        except InputError:
            refused_count += 1
    assert refused_count > len(data) / 22


def test_a_newer_format_is_refused(path):
    save(models.CE(), path)
    rewrite_archive(path, lambda index, _: index.update(format=3))
    with pytest.raises(InputError, match="format 3, newer"):
        load(path)


@pytest.mark.parametrize(
    "name",
    [
        "this.Anything",
        "rtbsim.models.storage.Path",
        "rtbsim.models.storage.save",
        "rtbsim.models.storage._Reader",
        "rtbsim.models.networks.layers.Attention",
        "rtbsim.errors.InputError",
    ],
)
@pytest.mark.parametrize("key", ["class", "tag"], ids=["format 1", "format 2"])
def test_only_model_classes_are_instantiated(name, key, path):
    save(models.CE(), path)
    if key == "class":
        path.write_bytes((Path(__file__).parent / "saved/format-1/ce.model").read_bytes())
    rewrite_archive(path, lambda index, _: index["model"]["value"].update({key: name}))
    with pytest.raises(InputError, match=r"no class of rtbsim\.models"):
        load(path)
    assert "this" not in sys.modules


def test_a_pickled_array_is_not_opened(path):
    save(models.CE().fit(LOG), path)
    np.save(pickled := io.BytesIO(), np.array([{}]), allow_pickle=True)
    rewrite_archive(path, lambda _, members: members.update({"0.npy": pickled.getvalue()}))
    with pytest.raises(InputError, match="allow_pickle"):
        load(path)
