"""What a released version stored must open, and go on as that version did."""

import gzip
import json
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import released
from support import assert_all_close, fit, only_on

FORMAT_1 = Path(__file__).parent / "fixtures/format_1"


def opened(name):
    if name.endswith(".keras"):
        return keras.saving.load_model(FORMAT_1 / name)
    model = released.FILES[name]()
    model.optimizer.build(model.trainable_variables)
    if name == "checkpoint":
        released.checkpoint(model).read(str(FORMAT_1 / name)).assert_existing_objects_matched()
    elif name == "tree.json.gz":
        tree = json.loads(gzip.decompress((FORMAT_1 / name).read_bytes()))
        del tree["metrics_variables"]  # which a model has only once it has run
        model.set_state_tree(tree)
    else:
        model.load_weights(FORMAT_1 / name)
    return model


@pytest.mark.parametrize(
    "name",
    [
        "keras_3_12.keras",
        *(name for name in released.FILES if name != "checkpoint"),
        pytest.param("checkpoint", marks=only_on("tensorflow")),
    ],
)
def test_a_stored_state_trains_on_to_the_same_weights(name):
    expected = np.load(FORMAT_1 / f"{name}.npz")
    assert_all_close(fit(opened(name), epochs=2).weights, expected.values())


def test_the_transformer_gives_the_same_logits():
    pytest.importorskip("recipes.models")
    logits = opened("transformer.keras").predict(released.PROMPT, verbose=0)
    assert_all_close([logits], np.load(FORMAT_1 / "transformer.keras.npz").values(), atol=1e-5)


@only_on("tensorflow")
def test_a_run_that_was_stopped_halfway_ends_with_the_same_model(tmp_path, monkeypatch, capsys):
    transformer = pytest.importorskip("recipes.transformer")
    shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    (tmp_path / "text.txt").write_text(released.TEXT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["command", *released.RUN, "--output_dir=run"])
    transformer.main()
    assert "(6 done)" in "".join(capsys.readouterr())
    expected = opened("transformer.keras").get_weights()
    assert_all_close(keras.saving.load_model("run/model.keras").weights, expected, atol=1e-5)
