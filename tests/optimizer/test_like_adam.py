"""Keras programs that run with Adam, each run again with both forms of AdamHP."""

import functools
import os
import pickle
import subprocess
import sys

import keras
import numpy as np
import pytest
from keras import callbacks, layers, optimizers
from support import BACKEND, ROOT, assert_same_bits, fit, mirrored, mlp, only_on, regression, value

from adam_hp_tf import AdamHP

if BACKEND == "tensorflow":
    import tensorflow as tf

MAKERS = {"Adam": optimizers.Adam, "AdamHP()": AdamHP, "AdamHP(T)": functools.partial(AdamHP, 100)}
X, Y = regression()
PROGRAMS = []


def program(*backends):
    def register(function):
        if BACKEND in (backends or [BACKEND]):
            PROGRAMS.append(function)

    return register


def learns(model, **options):
    before = model.evaluate(X, Y, verbose=0)
    fit(model, epochs=2, **options)
    assert model.evaluate(X, Y, verbose=0) < before
    return model


def on_devices(first, second, make):
    stack = []
    for device, shape in [(first, (3, 4)), (second, (4, 1))]:
        with tf.device(device):
            stack.append(layers.Dense(shape[1]))
            stack[-1].build(shape[:1])
    with tf.device(second):
        (model := keras.Sequential([keras.Input((3,)), *stack])).compile(make(), "mse")
    return model


@program("tensorflow")
def one_layer_on_another_device(make, _):
    learns(on_devices("CPU:1", "CPU:0", make))


@program("tensorflow")
def the_whole_model_on_another_device(make, _):
    learns(on_devices("CPU:1", "CPU:1", make))


@program("tensorflow")
def determinism_with_no_seed(make, _):
    model = mlp(make())
    tf.random.set_seed(None)
    tf.config.experimental.enable_op_determinism()
    learns(model)


@program("tensorflow")
def the_random_stream_is_left_alone(make, _):
    x, optimizer = keras.Variable([1.0], name="x"), make()
    x.constraint = keras.constraints.NonNeg()
    tf.random.set_seed(1)
    expected = tf.random.normal([]).numpy()
    tf.random.set_seed(1)
    optimizer.apply([tf.ones(1)], [x])
    assert tf.random.normal([]).numpy() == expected


@program("tensorflow")
def a_checkpoint_written_in_a_graph(make, folder):
    model, other = fit(mlp(make())), fit(mlp(make()))
    checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
    write = tf.function(lambda: checkpoint.write(str(folder / "checkpoint")))
    for _ in range(2):
        write()
        fit(model)
    status = tf.train.Checkpoint(model=other, optimizer=other.optimizer).read(
        write().numpy().decode()
    )
    status.assert_existing_objects_matched()
    assert_same_bits(fit(other).weights, fit(model).weights)


@program()
def lora_weights_into_the_plain_model(make, folder):
    (model := mlp()).layers[0].enable_lora(2)
    model.compile(make(), "mse")
    fit(model).save_weights(folder / "model.weights.h5")
    (plain := mlp(make())).load_weights(folder / "model.weights.h5")
    assert value(plain(X)) == pytest.approx(value(model(X)), abs=1e-5)
    assert value(learns(plain).optimizer.iterations) == 8


def saved_after_changing_a_layer(optimizer, was_trainable, folder):
    (model := mlp()).layers[0].trainable = was_trainable
    model.compile(optimizer, "mse")
    fit(model).layers[0].trainable = not was_trainable
    model.save(folder / "model.keras")
    assert_same_bits(
        (other := keras.saving.load_model(folder / "model.keras")).weights, model.weights
    )
    learns(other)


@program()
def saved_after_unfreezing(make, folder):
    saved_after_changing_a_layer(make(), False, folder)


@program()
def saved_after_freezing_under_loss_scaling(make, folder):
    saved_after_changing_a_layer(optimizers.LossScaleOptimizer(make()), True, folder)


@program()
def nan_shows_inside_a_multi_optimizer(make, _):
    alone = make()
    alone.loss_scale_factor = None
    for optimizer in (alone, optimizers.MultiOptimizer(optimizers.OptimizerMap(make()))):
        (model := mlp(optimizer)).train_on_batch(X, Y * np.nan)
        assert np.isnan(value(model.weights[0])).all()


@program()
def half_precision_weights_swapped_with_their_averages(make, _):
    keras.config.set_dtype_policy("bfloat16")
    model = mlp(make(learning_rate=0.05, use_ema=True, ema_momentum=0.5))
    swapping = callbacks.SwapEMAWeights(swap_on_epoch=True)
    losses = fit(model, 3, validation_data=(X, Y), callbacks=[swapping]).history.history["val_loss"]
    assert losses[-1] < losses[0] or make is optimizers.Adam  # whose step is 0 in bfloat16


@program()
def keras_callbacks_that_touch_the_optimizer(make, folder):
    chosen = [
        callbacks.BackupAndRestore(str(folder / "backup"), save_freq=3),
        callbacks.EarlyStopping("loss", restore_best_weights=True),
        callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
        callbacks.ModelCheckpoint(str(folder / "model.keras")),
        callbacks.ReduceLROnPlateau("loss", patience=0, min_delta=1e9),
        callbacks.TensorBoard(str(folder / "logs")),
    ]
    learns(mlp(make()), callbacks=chosen)


@program()
def copies_and_summaries_of_a_model(make, _):
    model, lines = fit(mlp(make())), []
    model.summary(print_fn=lines.append)
    assert "Optimizer params" in lines[0]
    (clone := keras.models.clone_model(model)).compile_from_config(model.get_compile_config())
    for other in (clone, pickle.loads(pickle.dumps(model))):
        learns(other)


@program()
def weights_saved_in_shards(make, folder):
    model, other = fit(mlp(make())), fit(mlp(make()), epochs=2)
    model.save_weights(folder / "model.weights.json", max_shard_size=1e-6)
    other.load_weights(folder / "model.weights.json")
    assert_same_bits(fit(other).weights, fit(model).weights)


@program("tensorflow")
def exported_for_serving(make, folder):
    (model := fit(mlp(make()))).export(folder / "served", verbose=False)
    tf.saved_model.save(model, folder / "whole")
    expected = model.predict_on_batch(X)  # in a graph too, since eager kernels round otherwise
    assert tf.saved_model.load(folder / "served").serve(X).numpy() == pytest.approx(expected)


@program("tensorflow")
def an_overflow_in_a_graph_on_one_replica(make, _):
    with mirrored().scope():
        model = mlp(optimizers.LossScaleOptimizer(make(), 4.0))
    before = model.get_weights()
    model.fit(X, np.where(np.arange(32)[:, None] == 0, np.inf, Y), shuffle=False, verbose=0)
    assert_same_bits(model.weights, before)
    assert value(model.optimizer.dynamic_scale) == 2


@program("torch")
def a_compiled_model_is_one_graph(make, _):
    import torch

    torch.compiler.reset()
    graphs, expected = [], fit(mlp(make())).get_weights()

    def counting(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with torch.compiler.set_stance(force_backend=counting):
        model = fit(mlp(make(), jit_compile=True))
    assert len(graphs) == 1
    for actual, wanted in zip(model.get_weights(), expected, strict=True):
        assert actual == pytest.approx(wanted, abs=1e-6)


@pytest.mark.filterwarnings("ignore:Skipping variable loading", "ignore:The saved")
@pytest.mark.parametrize("make", MAKERS.values(), ids=MAKERS)
@pytest.mark.parametrize("run", PROGRAMS)
def test_a_program_runs(run, make, tmp_path):
    run(make, tmp_path)


@only_on("tensorflow")
def test_parameter_servers():
    """In a process of its own, since connecting to a cluster cannot be undone."""
    script = ROOT / "tests/optimizer/parameter_servers.py"
    assert subprocess.run([sys.executable, script], timeout=120).returncode == 0


def test_the_config_follows_jit_compile():
    (optimizer := AdamHP()).jit_compile = False
    assert AdamHP.from_config(optimizer.get_config()).jit_compile is False


@only_on("jax")
def test_a_backend_that_does_not_train_loads_a_model_and_predicts(tmp_path):
    (model := fit(mlp(AdamHP(use_ema=True)))).save(tmp_path / "model.keras")
    code = "import adam_hp_tf, keras, numpy, sys; model = keras.saving.load_model(sys.argv[1])\n"
    code += "print(model.predict(numpy.ones((1, 3)), verbose=0).item())"
    command = [sys.executable, "-c", code, tmp_path / "model.keras"]
    printed = subprocess.check_output(
        command, env=os.environ | {"KERAS_BACKEND": "numpy"}, cwd=ROOT
    )
    assert float(printed) == pytest.approx(value(model(np.ones((1, 3)))).item(), rel=1e-5)
