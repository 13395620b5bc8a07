"""The programs. `HELD_OUT` was first run once the constants were fixed."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import keras

from benchmarks.training import data, models
from benchmarks.training.data import mnist, table
from benchmarks.training.models import convolutions, mlp

DIAMONDS = "carat cut color clarity depth table x y z"
FLIGHTS = "month sched_dep_time dep_delay sched_arr_time carrier origin air_time distance"
HOTELS = "lead_time adults children meal market_segment reserved_room_type arrival_date_num"


class Workload(NamedTuple):
    data: Callable[[], data.Data]
    model: Callable[[], keras.Model]
    updates: int
    batch_size: int = 32
    validations: int = 50


TUNED = {
    "diamond prices, raw": Workload(
        partial(table, "ggplot2/diamonds", "price", DIAMONDS), partial(mlp, 64, 64, 1), 10_000
    ),
    "diabetes, few rows, raw": Workload(
        partial(data.from_sklearn, "diabetes"), partial(mlp, 64, 64, 1), 1000
    ),
    "breast cancer, few rows": Workload(
        partial(data.from_sklearn, "breast_cancer"), partial(mlp, 32, 2), 300
    ),
    "flight delays, narrow": Workload(
        partial(table, "nycflights13/flights", "arr_delay", FLIGHTS, scale_target=True),
        partial(mlp, 16, 16, 1),
        50_000,
    ),
    "concrete, raw": Workload(
        partial(table, "modeldata/concrete", "compressive_strength"), partial(mlp, 64, 64, 1), 5000
    ),
    "digits, wide MLP": Workload(mnist, partial(mlp, 1024, 128, 10), 600),
    "digits, deep MLP": Workload(mnist, partial(mlp, *[64] * 10, 10), 1500),
    "digits, convolutions": Workload(mnist, partial(convolutions, 16, 32), 1000),
    "digits, BatchNorm": Workload(mnist, partial(convolutions, 16, 32, 32, batch_norm=True), 1000),
    "digits, autoencoder": Workload(
        lambda: data.inputs_as_targets(mnist()), partial(models.autoencoder, 64, 16, 64), 5000
    ),
    "text, GRU": Workload(partial(data.help_text, 24), models.gru, 1000, 16),
    "text, Transformer": Workload(
        partial(data.help_text, 24), partial(models.transformer, 24), 1000, 16
    ),
    "film ratings, embeddings": Workload(
        partial(data.ratings, "dslabs/movielens", "userId", "movieId", "rating"),
        partial(models.recommender, 671, 9066),
        3000,
        128,
    ),
    "ResNet-18, fine-tuned": Workload(
        partial(mnist, 1, 200), models.pretrained_resnet18, 50, 16, 10
    ),
    "hotel rates, raw": Workload(
        partial(table, "modeldata/hotel_rates", "avg_price_per_room", HOTELS),
        partial(mlp, 128, 64, 1),
        20_000,
    ),
    "cells, tanh": Workload(
        partial(table, "modeldata/cells", "class"), partial(mlp, 32, 32, 2, activation="tanh"), 1000
    ),
    "leaves, dropout": Workload(
        partial(table, "modeldata/leaf_id_flavia", "species"),
        partial(mlp, 256, 128, 32, dropout=0.3),
        2000,
    ),
    "electricity, LSTM": Workload(partial(data.electricity, 24), models.lstm, 2000),
    "lecture ratings, embeddings": Workload(
        partial(data.ratings, "lme4/InstEval", "s", "d", "y"),
        partial(models.recommender, 2972, 1128, hidden=32),
        2000,
        64,
    ),
    "digits, denoiser": Workload(
        lambda: data.inputs_as_targets(mnist(2, 300)), models.denoiser, 1000
    ),
    "trained MLP, fine-tuned": Workload(mnist, models.trained_mlp, 50, 32, 25),
}
HELD_OUT = {
    "house prices, raw": Workload(
        partial(table, "openintro/ames", "price"), partial(mlp, 128, 64, 1), 5000
    ),
    "wages, narrow": Workload(
        partial(table, "AER/CPSSW8", "earnings", "gender age region education", scale_target=True),
        partial(mlp, 16, 8, 1),
        30_000,
    ),
    "wine, few rows": Workload(
        partial(data.from_sklearn, "wine"), partial(mlp, 64, 32, 3), 200, 16
    ),
    "loan rates, wide": Workload(
        partial(table, "modeldata/lending_club", "int_rate", scale_target=True),
        partial(mlp, 512, 128, 1),
        1000,
        64,
    ),
    "diamond cuts, deep": Workload(
        partial(table, "ggplot2/diamonds", "cut"),
        partial(mlp, *[32] * 6, 5, activation="elu"),
        10_000,
    ),
    "small digits, linear": Workload(partial(data.from_sklearn, "digits"), partial(mlp, 10), 2000),
    "digit rows, GRU": Workload(mnist, models.row_reader, 1000),
    "full digits, BatchNorm": Workload(
        partial(mnist, 1, 500), partial(convolutions, 8, 16, 32, 64, batch_norm=True), 1000
    ),
    "text, convolution": Workload(partial(data.help_text, 24), models.causal_convolution, 1500, 16),
    "cells, autoencoder": Workload(
        lambda: data.inputs_as_targets(table("modeldata/cells", "class")),
        partial(mlp, 64, 8, 64, 56),
        3000,
    ),
    "trained MLP, new task": Workload(
        lambda: data.Data(*((x.swapaxes(1, 2), y) for x, y in mnist())), models.trained_mlp, 200
    ),
}
WORKLOADS = TUNED | HELD_OUT
