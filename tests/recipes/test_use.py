"""From a user's files to a model in use, through the commands."""

import csv
import dataclasses
import io
import json
import os
import shutil
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
import safetensors.numpy
from PIL import Image
from released import FORMAT_1, TEXT
from support import assert_same_bits, only_on

from recipes import cli, evaluate, generate, predict, resnet, transformer
from recipes.run import starting, training

pytestmark = only_on("tensorflow")
COLOURS = {"=red": (200, 30, 30), "green": (30, 200, 30), os.fsdecode(b"bl\xe9"): (30, 30, 200)}
LABELS = ["=red", "bl\\xe9", "green"]
QUICK = "--steps=30", "--width=4", "--image_size=8", "--batch_size=8", "--monitor_every=0"


def command(module, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sys, "argv", ["command", *map(str, arguments)])
        patch.setattr(sys, "stdout", printed := io.StringIO())
        module.main()
    return printed.getvalue()


def paint(folder, colours, count):
    rng = np.random.default_rng(len(folder.name))
    for name, colour in colours.items():
        (folder / name).mkdir(parents=True)
        for i in range(count):
            noisy = colour + rng.integers(-30, 30, (20 + i, 30, 3))
            Image.fromarray(np.uint8(noisy)).save(folder / name / f"{i}.jpg")


def files_in(folder):
    return {x: (x.read_bytes(), x.stat().st_mtime_ns) for x in folder.rglob("*") if x.is_file()}


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("colours")
    for split, count in [("Train", 6), ("val", 2), ("test", 3)]:
        paint(root / "photos" / split, COLOURS, count)
    (root / "photos/Train/green/notes.txt").touch()
    flags = *QUICK, f"--data_path={root}/photos", f"--output_dir={root}/run"
    return root, flags, command(resnet, *flags)


def test_it_says_what_it_read_and_uses_the_splits(trained):
    root, _, printed = trained
    assert "Read 18 images to train on and 6 to validate on" in printed
    assert "green (8)" in printed and "Passed over 1 " in printed and "notes.txt" in printed
    result = json.loads((root / "run/result.json").read_bytes())
    assert (result["labels"], result["test_accuracy"]) == (LABELS, 1)


def test_predict_and_evaluate_read_files_as_training_did(trained):
    root, *_ = trained
    result, val = json.loads((root / "run/result.json").read_bytes()), root / "photos/val"
    scores = json.loads(command(evaluate, f"--run={root}/run", f"--data_path={val}"))
    assert scores["loss"] == pytest.approx(result["best_val_loss"], rel=1e-4)
    assert scores["confusion_matrix"] == (2 * np.eye(3)).tolist()
    assert scores["classes"]["green"] == {"accuracy": 1, "count": 2}
    rows = list(csv.DictReader(io.StringIO(command(predict, f"--run={root}/run", val))))
    assert [row["label"] for row in rows[::2]] == ["'=red", *LABELS[1:]]
    loss = -np.mean([np.log(float(row["probability"])) for row in rows])
    assert loss == pytest.approx(scores["loss"], abs=1e-5)


@pytest.mark.parametrize(
    ("module", "arguments", "message"),
    [
        (predict, "--run={}/run", "Give the image files"),
        (predict, "{}/photos", "Give --run"),
        (predict, "--run={}/run nowhere.jpg", "nowhere.jpg does not exist"),
        (predict, "--run={}/run {}/run/result.json", "1 of 1 files could not be read"),
        (predict, "--run={}/photos {}/photos", "photos is not a run's folder"),
        (generate, "--run={}/run", "is a resnet's run"),
        (generate, f"--run={FORMAT_1}/run", "has not finished"),
        (resnet, "--init_from={}/run --width=8", "--width is 4 in --init_from"),
        (resnet, "--pretrained={}/run/result.json", "result.json could not be loaded"),
        (resnet, "--output_dir=ftp://host/run", "ftp:// is not offered"),
    ],
)
def test_a_mistake_gets_one_line(trained, module, arguments, message):
    with pytest.raises(SystemExit, match=f"^Error: .*{message}.*$"):
        command(module, *arguments.replace("{}", str(trained[0])).split())


def test_a_finished_command_changes_nothing(trained):
    root, flags, _ = trained
    (root / "run/training/events.out.tfevents.someone").write_bytes(b"theirs")
    before = files_in(root / "run")
    assert "finished already" in command(resnet, *flags, "--nodeterministic")
    assert files_in(root / "run") == before


def test_init_from_goes_on_with_the_same_data_or_other_classes(trained, tmp_path):
    root, *_ = trained
    still = f"--init_from={root}/run", "--steps=11", "--learning_rate=0", "--monitor_every=0"
    command(resnet, *still, f"--output_dir={tmp_path}/longer")
    earlier, later = map(
        keras.saving.load_model, (root / "run/best.keras", tmp_path / "longer/model.keras")
    )
    assert_same_bits(later.trainable_weights, earlier.trainable_weights)
    paint(tmp_path / "other", {"cyan": (30, 200, 200), "green": (30, 200, 30)}, 11)
    command(resnet, *still, f"--data_path={tmp_path}/other", f"--output_dir={tmp_path}/new")
    model = keras.saving.load_model(tmp_path / "new/model.keras")
    assert_same_bits(model.trainable_weights[:-2], earlier.trainable_weights[:-2])
    assert (model.input_shape[1], model.output_shape[1]) == (8, 2)


def test_training_longer_never_leaves_a_worse_best_model(trained, tmp_path):
    root, *_ = trained
    flags = "--steps=11", "--learning_rate=10", "--monitor_every=0", f"--output_dir={tmp_path}"
    assert "It was lower at update 0" in command(resnet, f"--init_from={root}/run", *flags)
    earlier, later = (keras.saving.load_model(x / "best.keras") for x in (root / "run", tmp_path))
    assert_same_bits(later.weights, earlier.weights)


def test_a_fine_tune_goes_on_with_a_fine_tunes_settings(tmp_path):
    first = cli.configured(resnet.PRESETS, {"pretrained": "net.safetensors"})
    result = {"labels": [], "config": dataclasses.asdict(first)}
    (tmp_path / "result.json").write_text(json.dumps(result))
    second = cli.configured(resnet.PRESETS, {"init_from": str(tmp_path)})
    assert second == dataclasses.replace(first, pretrained=None, init_from=str(tmp_path))


def test_photos_get_the_size_of_the_digits_that_a_run_started_from(trained, tmp_path):
    command(resnet, "--steps=11", "--width=4", "--monitor_every=0", f"--output_dir={tmp_path}/a")
    flags = {"init_from": f"{tmp_path}/a", "data_path": f"{trained[0]}/photos"}
    assert training.load_data(cli.configured(resnet.PRESETS, flags)).shape == (8, 8, 3)


def test_a_name_on_the_hub_gives_that_networks_weights():
    from huggingface_hub import hf_hub_download

    config = resnet.PRESETS["fine_tune"]
    saved = safetensors.numpy.load_file(hf_hub_download(config.pretrained, "model.safetensors"))
    data, start = (
        training.load_data(config.with_flags({"image_size": 8})),
        starting.start_of(config),
    )
    starting.assign(model := training.build_model(config, data, start), start, data, config)
    expected = saved["layer4.1.conv2.weight"].transpose(2, 3, 1, 0)
    assert_same_bits(model.get_layer("layer4_1_conv2").weights, [expected])
    # ResNet-18 as published, less its 1,000 classes.
    assert sum(np.prod(x.shape) for x in model.weights if "moving" not in x.name) == (
        11_689_512 - 513 * (1000 - 10)
    )


def test_a_pretrained_resnet_computes_what_pytorchs_layers_would(tmp_path):
    from scipy.ndimage import maximum_filter
    from scipy.signal import correlate

    rng, saved = np.random.default_rng(0), {}

    def add(conv, norm, shape):
        saved[f"{conv}.weight"] = rng.normal(0, 0.3, shape).astype("float32")
        for part in ("weight", "bias", "running_mean", "running_var"):
            saved[f"{norm}.{part}"] = rng.uniform(0.5, 1, shape[0]).astype("float32")

        def apply(x, stride=1):
            x = np.pad(x, [(0, 0), *[(shape[2] // 2,) * 2] * 2])
            y = np.concatenate([correlate(x, k, "valid") for k in saved[f"{conv}.weight"]])
            w, b, mean, var = (saved[k][:, None, None] for k in saved if k.startswith(f"{norm}."))
            return (y[:, ::stride, ::stride] - mean) / np.sqrt(var + 1e-5) * w + b

        return apply

    image = rng.uniform(0, 255, (16, 16, 3))
    x = ((image / 255 - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)
    x = maximum_filter(add("conv1", "bn1", (4, 3, 7, 7))(x, 2).clip(0), (1, 3, 3))[:, ::2, ::2]
    for name, stride in [("layer1.0", 1), ("layer2.0", 2)]:
        y = add(f"{name}.conv1", f"{name}.bn1", (4, 4, 3, 3))(x, stride).clip(0)
        if stride == 2:
            x = add(f"{name}.downsample.0", f"{name}.downsample.1", (4, 4, 1, 1))(x, 2)
        x = (x + add(f"{name}.conv2", f"{name}.bn2", (4, 4, 3, 3))(y)).clip(0)
    safetensors.numpy.save_file(saved, path := tmp_path / "net.safetensors")

    config = resnet.PRESETS["fine_tune"].with_flags({"pretrained": str(path), "image_size": 16})
    data, start = training.load_data(config), starting.start_of(config)
    starting.assign(model := training.build_model(config, data, start), start, data, config)
    features = keras.Model(model.input, model.get_layer("logits").input)(image[None])
    np.testing.assert_allclose(features[0], x.mean(axis=(1, 2)), rtol=1e-4)


def test_a_released_transformer_writes_is_scored_and_learns_other_characters(tmp_path):
    run, model = tmp_path / "run", keras.saving.load_model(FORMAT_1 / "transformer.keras")
    run.mkdir()
    shutil.copy(FORMAT_1 / "transformer.keras", run / "model.keras")
    settings = json.loads((FORMAT_1 / "run/settings.json").read_bytes())
    config = {k[2:]: x for k, x in settings.items()} | {"preset": "quick"}
    result = {"steps": 12, "labels": (labels := "".join(sorted(set(TEXT)))), "config": config}
    (run / "result.json").write_text(json.dumps(result))

    def logits(text):
        return model.predict(np.array([list(map(ord, text))]), verbose=0)[0]

    expected = "12 sq"
    for _ in range(3):
        expected += labels[logits(expected)[-1].argmax()]
    greedy = command(generate, f"--run={run}", "--prompt=12 sq", "--length=3", "--temperature=0")
    assert greedy == expected + "\n"
    samples = [command(generate, f"--run={run}", "--length=20", f"--seed={i}") for i in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2]

    (path := tmp_path / "text.txt").write_text("3 is 9é")
    scores = json.loads(command(evaluate, f"--run={run}", f"--data_path={path}"))
    logs = keras.ops.log_softmax(logits("3 is "))
    loss = -np.mean([logs[i, labels.index(c)] for i, c in enumerate(" is 9")])
    assert (scores["loss"], scores["unknown_characters"]) == (pytest.approx(loss, rel=1e-4), 1)

    path.write_text("!squared\n" * 30)
    flags = f"--data_path={path}", "--steps=11", "--learning_rate=0", "--context=8", "--dropout=0.1"
    command(transformer, f"--init_from={run}", *flags, f"--output_dir={tmp_path}/new")
    new, points = keras.saving.load_model(tmp_path / "new/best.keras"), [list(b"squared")]
    after = new.predict(np.array(points), verbose=0)[0, :, 2:]
    np.testing.assert_allclose(
        after, logits("squared")[:, [labels.index(c) for c in "adeqrsu"]], atol=1e-5
    )


def test_the_best_model_is_kept_beside_the_last(tiny_resnet, monkeypatch, capsys):
    evaluate_model, weights = keras.Model.evaluate, []

    def worse_after_the_second(model, *arguments, **options):
        weights.append(model.get_weights())
        return evaluate_model(model, *arguments, **options) | {
            "crossentropy": abs(len(weights) - 2.0)
        }

    monkeypatch.setattr(keras.Model, "evaluate", worse_after_the_second)
    training.train(tiny_resnet.with_flags({"monitor_every": 0}))
    assert "It was lower at update 16" in capsys.readouterr().out
    for name, expected in [("best", weights[1]), ("model", weights[-1])]:
        saved = keras.saving.load_model(Path(tiny_resnet.output_dir, f"{name}.keras"))
        assert_same_bits(saved.weights, expected)


def test_a_run_at_a_url_is_written_there_and_opens_from_there(trained, tmp_path, monkeypatch):
    import tensorflow as tf

    monkeypatch.chdir(tmp_path)
    root, flags, _ = trained
    for expected in ("--logdir ram://bucket/run", "finished already"):
        assert expected in command(resnet, *flags, "--output_dir=ram://bucket/run")
    assert tf.io.gfile.exists("ram://bucket/run/checkpoint.npz")
    assert not list(tmp_path.iterdir())
    there, here = (
        command(predict, f"--run={x}", root / "photos") for x in ("ram://bucket/run", root / "run")
    )
    assert there == here
