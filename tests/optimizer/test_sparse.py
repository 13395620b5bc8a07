"""Sparse gradients of large tables, which are never made dense on TensorFlow's CPU."""

import gc
import weakref

import keras
import numpy as np
import pytest
from support import BACKEND, assert_all_close, only_on, value
from twin import Twin

from adam_hp_tf import AdamHP
from adam_hp_tf._backend import backend

if BACKEND == "tensorflow":
    import tensorflow as tf

pytestmark = only_on("tensorflow")

ROWS, WIDTH = 2400, 8
# On both sides of the point, an eighth of the rows, where the compact form changes size.
LOOKUPS = [40, 300, 301, 0, 5000, 7]
CASES = {
    "plain": {},
    "clipvalue": {"clipvalue": 0.5},
    "clipnorm": {"clipnorm": 1.5, "loss_scale_factor": 4.0},
    "adamw": {"global_clipnorm": 1.5, "weight_decay": 0.5, "use_ema": True},
    "skipping": {"skip_nonfinite": True},
    "carry": {"beta_2": 1 - 1e-8},
    "accumulation": {"gradient_accumulation_steps": 2},
    "uncompiled": {"jit_compile": False},
}


def sparse(ids, values, rows=ROWS):
    return tf.IndexedSlices(values, ids, tf.constant([rows, WIDTH]))


@pytest.mark.parametrize(
    ("case", "mode"), [*((c, "graph") for c in CASES), ("adamw", "eager"), ("adamw", "xla")]
)
def test_rows_match_the_dense_twin(case, mode):
    rng, options = np.random.default_rng(0), {"epsilon_0": 1.0} | CASES[case]
    xs = [keras.Variable(rng.normal(size=s), dtype="float32") for s in [(ROWS, WIDTH), (3,)]]
    optimizer, twin = AdamHP(40, 0.5, **options), Twin(map(value, xs), 40, 0.5, **options)

    def apply(ids, values):
        optimizer.apply([sparse(ids, values), tf.ones(3)], xs)

    if mode != "eager":
        signature = [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, WIDTH])]
        apply = tf.function(apply, signature, jit_compile=mode == "xla")
    for count in LOOKUPS:
        ids = np.resize([0, ROWS - 1, *rng.integers(ROWS, size=count // 2)], count)
        values = rng.normal(size=(count, WIDTH)).astype("float32")
        if case == "skipping" and count == 300:
            values[5, 0] = np.inf
        apply(tf.constant(ids, tf.int64), tf.constant(values))
        np.add.at(dense := np.zeros((ROWS, WIDTH)), ids, values)
        twin.apply([dense, np.ones(3)])
    assert_all_close(xs, twin.x, rtol=1e-4, atol=1e-5)
    assert value(optimizer.skipped_updates) == twin.skipped


def test_an_id_out_of_range_moves_no_row_under_xla():
    x, optimizer = keras.Variable("zeros", (ROWS, WIDTH)), AdamHP(40)
    step = tf.function(
        lambda ids: optimizer.apply([sparse(ids, tf.ones((3, WIDTH)))], [x]), jit_compile=True
    )
    step(tf.constant([-1, 5, ROWS]))
    assert np.flatnonzero(value(x).any(axis=1)).tolist() == [5]


def test_rows_of_another_table_are_refused():
    g = sparse(tf.constant([1]), tf.ones((1, WIDTH)), rows=ROWS + 1)
    with pytest.raises(ValueError, match=rf"\({ROWS + 1}, 8\), but the variable has \({ROWS}, 8\)"):
        AdamHP(40).apply([g], [keras.Variable("zeros", (ROWS, WIDTH))])


@pytest.mark.parametrize("jit_compile", [False, True])
def test_fit_keeps_an_embeddings_gradient_as_rows(jit_compile, monkeypatch):
    forms, to_rows = [], backend.to_rows
    monkeypatch.setattr(backend, "to_rows", lambda *a: forms.append(to_rows(*a)) or forms[-1])
    layer = keras.layers.Embedding(ROWS, WIDTH, embeddings_initializer="zeros")
    model = keras.Sequential([keras.Input((2,), dtype="int32"), layer])
    model.compile(AdamHP(100, learning_rate=1e-3), "mse", jit_compile=jit_compile)
    model.fit(np.array([[1, 9], [9, 9], [1, 1]]), np.ones((3, 2, WIDTH)), batch_size=2, verbose=0)
    assert forms and None not in forms
    assert np.flatnonzero(value(layer.embeddings).any(axis=1)).tolist() == [1, 9]


def test_the_compiled_update_keeps_no_gradient_alive():
    optimizer, g = AdamHP(40), tf.ones(3)
    optimizer.apply([g], [keras.Variable("zeros", (3,))])
    reference = weakref.ref(g)
    del g
    gc.collect()
    assert reference() is None
