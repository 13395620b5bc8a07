import dataclasses
import json
import math
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import pytest
from support import BACKEND, ROOT, assert_all_close, assert_same_bits, mirrored, only_on
from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader

from recipes import models, resnet, transformer
from recipes.config import RecipeError
from recipes.data import batches
from recipes.run import training
from recipes.run.devices import Devices
from recipes.run.supervisor import Supervisor


def result_of(config):
    return json.loads(Path(config.output_dir, "result.json").read_bytes())


def model_of(config):
    return keras.saving.load_model(Path(config.output_dir, "model.keras"))


def elsewhere(config, **changes):
    return dataclasses.replace(config, output_dir=f"{config.output_dir}-other", **changes)


def logged_steps(config):
    """Straight from the files, with nothing purged."""
    steps = {}
    for path in sorted(Path(config.output_dir).rglob("*tfevents*")):
        for event in LegacyEventFileLoader(str(path)).Load():
            for value in event.summary.value:
                if value.HasField("simple_value"):
                    steps.setdefault(value.tag, []).append(event.step)
    return {tag: sorted(found) for tag, found in steps.items()}


def start(config, prelude="", **environment):
    program = (
        f"from recipes.run import training\nfrom recipes.config import Config\n{prelude}\n"
        f"training.train({config!r})"
    )
    return subprocess.Popen([sys.executable, "-c", program], cwd=ROOT, env=os.environ | environment)


def test_a_resnet_learns_and_predicts_from_raw_pixels(tiny_resnet, capsys):
    training.train(tiny_resnet := dataclasses.replace(tiny_resnet, steps=100))
    result, data = result_of(tiny_resnet), training.load_data(tiny_resnet)
    logits = model_of(tiny_resnet).predict(np.array(data.pixels[data.held_out]), verbose=0)
    labels = data.classes[data.held_out]
    loss = np.mean(np.log(np.exp(logits).sum(1)) - logits[np.arange(len(labels)), labels])
    assert result["val_loss"] == pytest.approx(loss, rel=1e-4)
    assert result["val_accuracy"] == pytest.approx(np.mean(logits.argmax(1) == labels))
    assert result["val_accuracy"] > 0.8
    assert (result["steps"], result["beta_2"]) == (100, 0.99)
    assert {"gradient/norm", "b/mean", "momentum_ratio/mean", "val_loss"} < set(
        logged_steps(tiny_resnet)
    )
    assert Path(tiny_resnet.output_dir, "report.png").read_bytes().startswith(b"\x89PNG")
    assert capsys.readouterr().out.endswith(f"tensorboard --logdir {tiny_resnet.output_dir}\n")


@only_on("tensorflow")
@pytest.mark.parametrize("width", [2, 4])
def test_a_narrow_resnets_gradient_is_that_of_float64(width):
    import tensorflow as tf

    x = np.random.default_rng(0).uniform(0, 255, (8, 8, 8, 3))

    def gradient(model):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x, training=True) ** 2)
        return tape.gradient(loss, model.trainable_weights)

    single = models.resnet(x.shape[1:], 10, 8, width)
    keras.config.set_dtype_policy("float64")  # which oneDNN does not take
    double = models.resnet(x.shape[1:], 10, 8, width)
    double.set_weights(single.get_weights())
    assert_all_close(tf.function(gradient)(single), gradient(double), atol=1e-4)


def test_a_transformer_is_causal_and_takes_any_code_point(tiny_transformer):
    training.train(tiny_transformer)
    result = result_of(tiny_transformer)
    assert result["val_loss"] < 0.7 * math.log(len(result["labels"]))
    points = np.array([list(map(ord, line)) for line in ("adam 梯度", "adam \U0010ffff?")])
    first, second = model_of(tiny_transformer).predict(points, verbose=0)
    np.testing.assert_allclose(first[:5], second[:5], atol=1e-5)
    assert np.isfinite(second).all()
    assert not np.allclose(first[5], second[5])


KILL_IN_THE_SECOND_SAVE = """
import os, numpy
save = numpy.savez
def savez(path, **arrays):
    save(path, **arrays)
    if '"step": 16' in arrays["progress"]:
        os.truncate(path, 1000)
        os.kill(os.getpid(), 9)
numpy.savez = savez
"""


def test_a_run_that_is_killed_and_interrupted_ends_with_the_same_bits(
    tiny_transformer, monkeypatch
):
    config, unbroken = tiny_transformer, elsewhere(tiny_transformer)
    training.train(unbroken)
    assert start(config, KILL_IN_THE_SECOND_SAVE).wait(300) == -9
    validate = Supervisor._validate
    for number, step in [(signal.SIGINT, 10), (signal.SIGTERM, 15)]:
        with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
            patch.setattr(
                Supervisor, "_validate", lambda s, n=number: signal.raise_signal(n) or validate(s)
            )
            training.train(config)
        progress = json.loads(np.load(Path(config.output_dir, "checkpoint.npz"))["progress"].item())
        assert (stop.value.code, progress["step"]) == (128 + number, step)
    training.train(dataclasses.replace(config, checkpoint_every=5))
    assert_same_bits(model_of(config).weights, model_of(unbroken).weights)
    assert logged_steps(config) == logged_steps(unbroken)

    with pytest.raises(RecipeError, match="--seed was 0 and is now 1"):
        training.train(dataclasses.replace(config, seed=1))
    Path(config.data_path).write_text("other words " * 100)
    with pytest.raises(RecipeError, match="--data_path"):
        training.train(config)


@only_on("tensorflow")
@pytest.mark.parametrize("flags", [{"optimizer": "adamw"}, {"precision": "mixed_float16"}])
def test_a_checkpoint_restores_the_whole_optimizer(tiny_transformer, flags):
    config = tiny_transformer.with_flags(flags | {"steps": 12, "monitor_every": 0})
    data = training.load_data(config)
    trained, restored = (training.fit(config, data, Devices())[0] for _ in range(2))
    assert int(restored.optimizer.iterations) > 0
    assert_same_bits(restored.optimizer.variables[1:], trained.optimizer.variables[1:])


@only_on("tensorflow")
def test_a_nonfinite_loss_stops_the_run_and_keeps_the_checkpoint(tiny_resnet, monkeypatch):
    config = dataclasses.replace(tiny_resnet, checkpoint_every=2, monitor_every=0)
    serve = batches.Batches.__getitem__

    def spoiled(self, index):
        x, *rest = serve(self, index)
        return x * np.nan if index == 3 else x, *rest

    monkeypatch.setattr(batches.Batches, "__getitem__", spoiled)
    with pytest.raises(RecipeError, match="update 4: .* non-finite"):
        training.train(config)
    checkpoint = dict(np.load(Path(config.output_dir, "checkpoint.npz")))
    assert json.loads(checkpoint.pop("progress").item())["step"] == 2
    assert all(np.isfinite(array).all() for array in checkpoint.values())


def on_two_workers(start_worker):
    """`start_worker(index, **environment)` returns a process."""
    addresses = []
    for _ in range(2):
        with socket.create_server(("127.0.0.1", 0)) as server:
            addresses.append(f"127.0.0.1:{server.getsockname()[1]}")
    clusters = [
        {"cluster": {"worker": addresses}, "task": {"type": "worker", "index": i}} for i in range(2)
    ]
    workers = [start_worker(i, TF_CONFIG=json.dumps(x)) for i, x in enumerate(clusters)]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()


@only_on("tensorflow")
def test_two_workers_match_one_device_and_only_the_chief_writes(tiny_resnet, tmp_path):
    config = dataclasses.replace(tiny_resnet, steps=12, c0=0.003, monitor_every=4, eval_every=12)
    configs = [
        dataclasses.replace(
            config, strategy="multi_worker", output_dir=str(tmp_path / f"worker{i}")
        )
        for i in range(2)
    ]
    on_two_workers(lambda i, **environment: start(configs[i], **environment))
    training.train(config)
    assert_all_close(model_of(configs[0]).weights, model_of(config).get_weights(), atol=1e-4)
    assert result_of(configs[0])["val_loss"] == pytest.approx(result_of(config)["val_loss"], 1e-4)
    assert logged_steps(configs[0]) == logged_steps(config)
    assert not (tmp_path / "worker1").exists()


@only_on("tensorflow")
def test_workers_start_from_an_earlier_run(tiny_resnet):
    training.train(earlier := dataclasses.replace(tiny_resnet, steps=11, monitor_every=0))
    later = elsewhere(earlier)
    command = [sys.executable, "-m", "recipes.resnet", f"--init_from={earlier.output_dir}"]
    command += ["--strategy=multi_worker", "--steps=11", "--learning_rate=0", "--monitor_every=0"]
    command += ["--eval_every=11", f"--output_dir={later.output_dir}"]
    on_two_workers(lambda _, **more: subprocess.Popen(command, cwd=ROOT, env=os.environ | more))
    best = keras.saving.load_model(Path(earlier.output_dir, "best.keras"))
    assert_same_bits(model_of(later).trainable_weights, best.trainable_weights)


@only_on("tensorflow", "jax")
def test_mirrored_devices_match_one(tiny_transformer, monkeypatch):
    config = dataclasses.replace(tiny_transformer, dropout=0, steps=12, c0=0.01, monitor_every=0)
    data, on_two = training.load_data(config), elsewhere(config, strategy="mirrored")
    if BACKEND == "tensorflow":
        shared = mirrored()
        monkeypatch.setattr("tensorflow.distribute.MirroredStrategy", lambda devices: shared)
    devices = training.connect(on_two)
    assert devices.replicas == 2
    one, two = training.fit(config, data, Devices()), training.fit(on_two, data, devices)
    assert_all_close(two[0].weights, one[0].get_weights(), atol=1e-4)
    assert two[1]["val_loss"] == pytest.approx(one[1]["val_loss"], 1e-4)


@only_on("tensorflow")
@pytest.mark.parametrize(
    ("preset", "parameters"),
    [(resnet.PRESETS["cifar10"], 270_000), (transformer.PRESETS["shakespeare_gpu"], 10_700_000)],
    ids=["cifar10", "shakespeare_gpu"],
)
def test_the_gpu_presets_on_mock_data(preset, parameters, tmp_path):
    import tensorflow_datasets as tfds

    flags = {"steps": 11, "batch_size": 1, "eval_every": 11, "monitor_every": 0}
    config = preset.with_flags(flags | {"output_dir": str(tmp_path), "data_dir": str(tmp_path)})
    with tfds.testing.mock_data(num_examples=40):
        data = training.load_data(config)
    model, result = training.fit(config, data, Devices())
    assert int(model.optimizer.iterations) == 11
    assert result["parameters"] == pytest.approx(parameters, rel=0.03)


@only_on("tensorflow")
@pytest.mark.parametrize(("gpus", "asked"), [(0, False), (1, False), (1, True)])
def test_a_gpu_keeps_xla_unless_the_same_bits_are_asked_for(tiny_resnet, monkeypatch, gpus, asked):
    from tensorflow.python.framework.config import is_op_determinism_enabled

    monkeypatch.setattr("tensorflow.config.list_physical_devices", lambda kind: ["GPU:0"] * gpus)
    training.connect(dataclasses.replace(tiny_resnet, deterministic=asked))
    assert is_op_determinism_enabled() == (asked or not gpus)


@only_on("jax")
@pytest.mark.parametrize("host", [0, 1])
def test_of_several_jax_hosts_the_first_is_the_chief(tiny_resnet, monkeypatch, host):
    monkeypatch.setattr("jax.process_count", lambda: 2)
    monkeypatch.setattr("jax.process_index", lambda: host)
    assert training.connect(tiny_resnet).is_chief == (host == 0)


@only_on("jax")
@pytest.mark.parametrize("other_wants_to", [False, True])
def test_jax_hosts_stop_together(tiny_resnet, monkeypatch, other_wants_to):
    monkeypatch.setattr("jax.process_count", lambda: 2)
    monkeypatch.setattr(
        "jax.experimental.multihost_utils.process_allgather",
        lambda own: np.array([own, other_wants_to]),
    )
    any_worker = training.connect(tiny_resnet).any_worker
    assert [any_worker(False, step) for step in (9, 10)] == [False, other_wants_to]
    assert [any_worker(True, step) for step in (9, 10)] == [False, True]
