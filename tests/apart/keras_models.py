"""What the tests of Keras share."""

import keras
import numpy as np
import pytest
from keras import layers

on_jax = pytest.mark.skipif(keras.backend.backend() != "jax", reason="of the jax backend")
on_torch = pytest.mark.skipif(keras.backend.backend() != "torch", reason="of the torch backend")

X = np.random.default_rng(0).normal(size=(40, 8)).astype("float32")
Y = X[:, :4] * 2


def small(optimizer="adam", width=16, **options):
    model = keras.Sequential(
        [keras.Input((8,)), layers.Dense(width), layers.BatchNormalization(), layers.Dropout(0.3), layers.Dense(4)]
    )
    if optimizer:
        model.compile(optimizer, "mse", metrics=["mae"], **options)
    return model


def trained(model, steps=2):
    for _ in range(steps):
        model.train_on_batch(X[:8], Y[:8], np.ones(8, "f4"))  # under a distribution, Keras 3.10 needs weights
    return model


def values(model):
    optimizer = getattr(model, "optimizer", None)
    return [np.array(keras.ops.convert_to_numpy(v)) for v in (*model.variables, *getattr(optimizer, "variables", ()))]


def output(model):
    return keras.ops.convert_to_numpy(model(X[:8]))
