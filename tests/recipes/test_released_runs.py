"""What the released commands stored must open, and go on as they did."""

import shutil
import sys

import keras
import numpy as np
import released
from released import FORMAT_1
from support import assert_all_close, only_on

import recipes.models  # noqa: F401
from recipes import transformer


def test_the_transformer_gives_the_same_logits():
    logits = keras.saving.load_model(FORMAT_1 / "transformer.keras").predict(
        released.PROMPT, verbose=0
    )
    assert_all_close([logits], np.load(FORMAT_1 / "transformer.keras.npz").values(), atol=1e-5)


@only_on("tensorflow")
def test_a_run_that_was_stopped_halfway_ends_with_the_same_model(tmp_path, monkeypatch, capsys):
    shutil.copytree(FORMAT_1 / "run", tmp_path / "run")
    (tmp_path / "text.txt").write_text(released.TEXT)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["command", *released.RUN, "--output_dir=run"])
    transformer.main()
    assert "(6 done)" in "".join(capsys.readouterr())
    expected = keras.saving.load_model(FORMAT_1 / "transformer.keras").get_weights()
    assert_all_close(keras.saving.load_model("run/model.keras").weights, expected, atol=1e-5)
