"""Streams for TensorFlow and Keras."""

from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from shardmill.format.arrays import Array
from shardmill.format.columns import SAMPLE_MASK
from shardmill.reader.dataset import Dataset, Url
from shardmill.reader.mix import Mix
from shardmill.reader.stream import Stream, internals


def to_tf_dataset(
    dataset: Dataset | Mix | Url,
    features: str | Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    *,
    initial_epoch: int = 0,
    **options: Any,
) -> Any:
    """A `tf.data.Dataset` of batches with known shapes. Each pass over it is the next epoch.

    Args:
        dataset: A Dataset, a Mix, or the URL of a dataset.
        features: A column, for one tensor, or a list of columns, for a dict. By default, all but the label.
        label: Likewise. With a label, elements are (features, label), as `model.fit` takes them; with
            `drop_last=False` a third member weighs the filling at 0.
        initial_epoch: The epoch of the first pass, as for `model.fit`.
        **options: The arguments of `shardmill.Stream`.
    """
    labels = _names(label)
    if features is not None:
        options["columns"] = [*_names(features), *labels]
    stream = Stream(dataset, **options)
    stream.set_epoch(initial_epoch)
    batcher, cursor = internals(stream)
    size = batcher.local.batch_size
    specs = {
        name: tf.TensorSpec((size, *spec.shape), spec.dtype if spec.dtype.kind in "biuf" else tf.string)
        for name, spec in batcher.collator.specs.items()
    }

    def batches() -> Iterator[dict[str, Array]]:
        for batch in batcher.run(cursor, cursor.begin_loop(restart=True), {}):
            yield {name: values.astype(str) if values.dtype.kind == "M" else values for name, values in batch.items()}

    def arrange(batch: dict[str, Any]) -> Any:
        unlabelled = [name for name in batch if name not in labels and not (labels and name == SAMPLE_MASK)]
        inputs = _select(batch, unlabelled if features is None else features)
        if label is None:
            return inputs
        weights = (tf.cast(batch[SAMPLE_MASK], tf.float32),) if SAMPLE_MASK in batch else ()
        return inputs, _select(batch, label), *weights

    length = tf.data.INFINITE_CARDINALITY if cursor.epochs is None else len(stream)
    generated = tf.data.Dataset.from_generator(batches, output_signature=specs)
    return generated.map(arrange).apply(tf.data.experimental.assert_cardinality(length))


def _names(columns: str | Sequence[str] | None) -> list[str]:
    return [columns] if isinstance(columns, str) else list(columns or ())


def _select(batch: dict[str, Any], columns: str | Sequence[str]) -> Any:
    return batch[columns] if isinstance(columns, str) else {name: batch[name] for name in columns}
