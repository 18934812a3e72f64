"""A Keras model that predicts the next byte of a text. Kill it and run it again: it continues exactly.

python examples/keras_text.py runs/keras
"""

import argparse
import hashlib
import os
from pydoc_data.topics import topics

os.environ.setdefault("KERAS_BACKEND", "jax")  # or torch

import keras
import numpy as np

import midrun

CONTEXT, PASSAGES, BATCH = 16, 1600, 32


class Printer(keras.callbacks.Callback):
    def __init__(self):
        self.step = 0  # saved and restored, like the attributes of any callback

    def on_train_batch_end(self, batch, logs):
        self.step += 1
        if self.step % 5 == 0:
            print(f"step {self.step}  loss {logs['loss']:.6f}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("run", help="the folder for the checkpoints")
    parser.add_argument("--epochs", type=int, default=3)
    args = parser.parse_args()

    text = np.frombuffer("".join(topics.values()).encode(), np.uint8).astype(np.int32)
    passages = text[: PASSAGES * (CONTEXT + 1)].reshape(PASSAGES, -1)

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input((CONTEXT,), dtype="int32"),
            keras.layers.Embedding(256, 32),
            keras.layers.Flatten(),
            keras.layers.Dense(256, "relu"),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.1),
            keras.layers.Dense(256),
        ]
    )
    model.compile("adamw", keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    print(f"starting after step {max(midrun.Checkpointer(args.run).steps(), default=0)}", flush=True)
    checkpoint = midrun.keras.Checkpoint(args.run, every=20, unit="step", keep=3)
    history = midrun.keras.fit(
        model,
        passages[:, :-1],
        passages[:, -1],
        batch_size=BATCH,
        epochs=args.epochs,
        callbacks=[Printer()],
        verbose=0,
        checkpoint=checkpoint,
    )

    weights = b"".join(weight.tobytes() for weight in model.get_weights())
    print(f"weights sha256 {hashlib.sha256(weights).hexdigest()}  losses {history.history['loss']}")


if __name__ == "__main__":
    main()
