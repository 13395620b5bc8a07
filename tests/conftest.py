import os

os.environ.setdefault("KERAS_BACKEND", "tensorflow")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")  # as the commands do, for the same bits
# Left to itself, JAX looks for a TPU.
os.environ.setdefault("JAX_PLATFORMS", "cpu")
os.environ["JAX_NUM_CPU_DEVICES"] = "2"  # here, so that child processes have two as well

import keras  # noqa: E402
import pytest  # noqa: E402

# Two logical devices stand in for two accelerators.
if keras.backend.backend() == "tensorflow":
    import tensorflow as tf
    from tensorflow.python.framework.config import disable_op_determinism

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 2
    )
elif keras.backend.backend() == "jax":
    import jax


@pytest.fixture(autouse=True)
def fresh_keras():
    keras.utils.set_random_seed(0)
    yield
    keras.config.set_floatx("float32")
    keras.backend.clear_session(free_memory=False)
    if keras.backend.backend() == "tensorflow":
        disable_op_determinism()  # the recipes turn it on, and Keras then does without XLA


@pytest.fixture
def float64():
    keras.config.set_floatx("float64")
    if keras.backend.backend() == "jax":
        with jax.enable_x64():
            yield
    else:
        yield
