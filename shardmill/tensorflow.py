"""The public name for reading with TensorFlow and Keras."""

from shardmill.integrations.tensorflow import to_tf_dataset

__all__ = ["to_tf_dataset"]
