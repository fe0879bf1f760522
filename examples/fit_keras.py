"""Fit a Keras model on tensors in Parquet files that shardmill didn't write.

python examples/fit_keras.py FOLDER --files 30

If FOLDER has no Parquet files, it first gets some with random (128, 128, 2) float32 tensors.
"""

import argparse
from pathlib import Path

import keras
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import shardmill
from shardmill.tensorflow import to_tf_dataset

SHAPE = (128, 128, 2)


def write_files(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        labels = random.integers(0, 2, 128)
        tensors = [(random.standard_normal(SHAPE, np.float32) + np.float32(label)).tobytes() for label in labels]
        pq.write_table(pa.table({"x": tensors, "y": labels}), folder / f"{number:04}.parquet", row_group_size=16)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--files", type=int, default=30)
    parser.add_argument("--epochs", type=int, default=2)
    args = parser.parse_args()
    if not any(args.folder.glob("*.parquet")):
        write_files(args.folder, args.files)

    dataset = shardmill.Dataset.from_parquet(args.folder / "*.parquet", tensors={"x": ("float32", SHAPE)})
    batches = to_tf_dataset(dataset, features="x", label="y", batch_size=32, shuffle_window="128MiB")

    keras.utils.set_random_seed(0)
    layers = [keras.layers.Conv2D(4, 4, strides=4), keras.layers.GlobalAveragePooling2D(), keras.layers.Dense(1)]
    model = keras.Sequential([keras.Input(SHAPE), *layers])
    model.compile(keras.optimizers.Adam(0.01), keras.losses.BinaryCrossentropy(from_logits=True))
    history = model.fit(batches, epochs=args.epochs, shuffle=False, verbose=0).history
    for epoch, loss in enumerate(history["loss"], 1):
        print(f"epoch {epoch} loss {loss:.4f}")


if __name__ == "__main__":
    main()
