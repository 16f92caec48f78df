"""An ordinary Keras script that runs for ever, for the tuner to work on."""

from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers
from timing import Stopwatch


def branch(x: Any, shapes: Sequence[tuple[int, int]]) -> Any:
    for channels, size in shapes:
        x = layers.ReLU()(layers.BatchNormalization()(layers.Conv2D(channels, size, padding="same", use_bias=False)(x)))
    return x


def classifier(wide: bool) -> keras.Model:
    """Two Inception-v3 modules, or a plain chain of convolutions."""
    x = branch(images := keras.Input((16, 16, 3)), [(64, 3)])
    for _ in range(2):
        if wide:
            pooled = layers.AveragePooling2D(3, 1, "same")(x)
            branches = ([(32, 1)], [(24, 1), (32, 5)], [(32, 1), (48, 3), (48, 3)])
            x = layers.Concatenate()([*(branch(x, shapes) for shapes in branches), branch(pooled, [(16, 1)])])
        else:
            x = branch(x, [(64, 3), (64, 3)])
    model = keras.Model(images, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))
    model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    return model


def recommender() -> keras.Model:
    """Neural collaborative filtering, of MovieLens-1M's size."""
    ids = [keras.Input((), dtype="int32") for _ in range(2)]
    products, features = (
        [layers.Embedding(count, width)(own) for count, own in zip((6040, 3706), ids, strict=True)]
        for width in (64, 128)
    )
    x = layers.Concatenate()(features)
    for width in (256, 128, 64):
        x = layers.Dense(width, "relu")(x)
    return keras.Model(ids, layers.Dense(1)(layers.Concatenate()([layers.Multiply()(products), x])))


stopwatch = Stopwatch(__doc__, ["inception-fit", "chain-train_on_batch", "ncf-inference"])
batch = np.random.rand(16, 16, 16, 3).astype("float32"), np.random.randint(10, size=16)
if stopwatch.options.workload == "inception-fit":
    callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda *_, **__: stopwatch.step_ended())
    dataset = tf.data.Dataset.from_tensors(batch).repeat()
    classifier(wide=True).fit(dataset, steps_per_epoch=10**9, verbose=0, shuffle=False, callbacks=[callback])
elif stopwatch.options.workload == "chain-train_on_batch":
    model = classifier(wide=False)
    while True:
        model.train_on_batch(*batch)
        stopwatch.step_ended()
else:
    score, ids = (
        tf.function(recommender()),
        [tf.constant(np.random.randint(3706, size=1024), "int32") for _ in range(2)],
    )
    while True:
        score(ids)
        stopwatch.step_ended()
