"""Imports TensorFlow without GPU or network access. Import this before TensorFlow, TFDS or CLU."""

import os
import sys

os.environ["NO_GCE_CHECK"] = "true"  # Otherwise Google's libraries query a cloud metadata server.

# If the caller has already imported TensorFlow, its device settings are left unchanged.
_was_already_imported = "tensorflow" in sys.modules

import tensorflow as tf  # noqa: E402

__all__ = ["tf"]

if not _was_already_imported:
    tf.config.set_visible_devices([], "GPU")  # GPU memory is reserved for JAX.
