"""`to_tf_dataset`, which gives a stream to TensorFlow and Keras."""

from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import tensorflow as tf

from shardmill.format.arrays import Array
from shardmill.format.columns import LENGTHS, SAMPLE_MASK
from shardmill.reader.core import StreamCore
from shardmill.reader.dataset import Dataset, Url
from shardmill.reader.mix import Mix
from shardmill.reader.stream import Stream, core_of

Columns = str | Sequence[str]
_NUMERIC_KINDS = "biuf"  # NumPy's codes for booleans, signed and unsigned integers, and floats.
_DATETIME_KIND = "M"


def to_tf_dataset(
    dataset: Dataset | Mix | Url,
    features: str | Sequence[str] | None = None,
    label: str | Sequence[str] | None = None,
    *,
    initial_epoch: int = 0,
    **options: Any,
) -> Any:
    """Return a `tf.data.Dataset` of batches with known shapes. Each pass over it is the next epoch.

    Args:
        dataset: A Dataset, a Mix, or the URL of a dataset.
        features: A column, for one tensor, or a list of columns, for a dict. By default, all but the label.
        label: Likewise. With a label, elements are (features, label), as `model.fit` takes them; with
            `drop_last=False` a third member weighs the filling at 0.
        initial_epoch: The epoch of the first pass, as for `model.fit`.
        **options: The arguments of `shardmill.Stream`.
    """
    if features is not None:
        options["columns"] = _as_list(features) + _as_list(label)
    stream = Stream(dataset, **options)
    stream.set_epoch(initial_epoch)
    core = core_of(stream)
    if features is None:
        features = _all_but_label(core, label)

    batches = tf.data.Dataset.from_generator(partial(_next_loop, core), output_signature=_tensor_specs(core))
    elements = batches.map(partial(_as_element, features=features, label=label))
    length = tf.data.INFINITE_CARDINALITY if core.cursor.epochs is None else len(stream)
    return elements.apply(tf.data.experimental.assert_cardinality(length))


def _all_but_label(core: StreamCore, label: Columns | None) -> list[str]:
    """Return the names of the arrays that are features when the user names none."""
    left_out = [name + suffix for name in _as_list(label) for suffix in ("", LENGTHS)]
    if left_out:
        left_out.append(SAMPLE_MASK)  # With a label, this becomes the samples' weights.
    return [name for name in core.specs if name not in left_out]


def _tensor_specs(core: StreamCore) -> dict[str, Any]:
    specs = {}
    for name, spec in core.specs.items():
        dtype = spec.dtype if spec.dtype.kind in _NUMERIC_KINDS else tf.string
        specs[name] = tf.TensorSpec((core.batch_size, *spec.shape), dtype)
    return specs


def _next_loop(core: StreamCore) -> Iterator[dict[str, Array]]:
    """Yield the batches of the stream's next loop, with dates as text, since TensorFlow has no type for them."""
    for batch in core.begin_loop(restart=True):
        yield {
            name: values.astype(str) if values.dtype.kind == _DATETIME_KIND else values
            for name, values in batch.items()
        }


def _as_element(batch: dict[str, Any], features: Columns, label: Columns | None) -> Any:
    """Return a batch as Keras takes it: the features, then any label, then any weights of the samples."""
    inputs = _select(batch, features)
    if label is None:
        return inputs
    if SAMPLE_MASK in batch:
        return inputs, _select(batch, label), tf.cast(batch[SAMPLE_MASK], tf.float32)
    return inputs, _select(batch, label)


def _select(batch: dict[str, Any], columns: Columns) -> Any:
    """Return one tensor for one column's name, or a dict of tensors for a list of names."""
    if isinstance(columns, str):
        return batch[columns]
    return {name: batch[name] for name in columns}


def _as_list(columns: Columns | None) -> list[str]:
    if isinstance(columns, str):
        return [columns]
    return list(columns or ())
