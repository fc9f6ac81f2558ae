"""Defines the seeded inputs that the JAX and PyTorch models share, and compares their outputs.

A trace is a dict of float64 arrays, under keys of the form `category/name`. Tensor keys and layouts
follow lgffn_jax. A recording is a trace of the PyTorch reference, sketched and saved to a file.
"""

import math
import zlib
from pathlib import Path

import numpy as np

IMAGE_SIZES = (160, 96)
BATCH_SIZE = 2
STEP_COUNT = 5
LEARNING_RATE = 1e-4
WEIGHT_DECAY = 0.01
STAGE_WIDTHS = (64, 128, 256, 512)

LOGIT_TOLERANCE = 1e-4
RELATIVE_TOLERANCE = 1e-6
ABSOLUTE_TOLERANCE = 1e-12  # For values that are zero in theory, such as a key bias's gradient.
SKETCH_SIZE = 16


def create_rng(name):
    """Creates a random generator that is seeded by the string `name`."""
    # Use the legacy generator, because NumPy guarantees that its stream never changes.
    return np.random.RandomState(zlib.crc32(name.encode()))


def make_weight(key, shape):
    """Generates a float32 weight array in the lgffn_jax layout, seeded by its `key`.

    No value stays at 0 or 1, and attention is far from uniform, so every term affects the output.
    """
    noise = create_rng(key).uniform(-1, 1, shape).astype(np.float32)
    if len(shape) > 1:
        return noise * math.sqrt(3 / math.prod(shape[:-1]))
    return 1 + 0.3 * noise if key.endswith(("scale", "variance")) else 0.2 * noise


def make_batch(image_size, step):
    """Generates the uint8 pixels and binary labels of training step `step`."""
    shape = (BATCH_SIZE, image_size, image_size, 3)
    pixels = create_rng(f"pixels {step}").randint(0, 256, shape).astype(np.uint8)
    pixels[0, : image_size // 3] = 255  # White background, which causes ties in max pooling.
    return pixels, (np.arange(BATCH_SIZE, dtype=np.int32) + step) % 2


def make_block_inputs(image_size, stage):
    """Generates three feature maps: one in `stage`'s input shape, then two in its output shape."""
    output_size = image_size >> (stage + 2)
    output_shape = (output_size, output_size, STAGE_WIDTHS[stage])
    if stage == 0:
        input_shape = (image_size, image_size, 3)
    else:
        input_size = image_size >> (stage + 1)
        input_shape = (input_size, input_size, STAGE_WIDTHS[stage - 1])
    rng = create_rng(f"stage {stage}")
    return [
        rng.uniform(-2, 2, (BATCH_SIZE, *shape))
        for shape in (input_shape, output_shape, output_shape)
    ]


def compute_weight_update(key, initial_weight, final_weight):
    """Returns the change in a weight, a far stricter comparison than the much larger weight itself.

    For a key bias it returns `final_weight`: that gradient is zero in theory, so its update is only
    rounding error, amplified by Adam.
    """
    return final_weight if key.endswith("key.bias") else final_weight - initial_weight


def compute_relative_errors(actual, expected):
    """Computes each array's relative L2 error, after subtracting `ABSOLUTE_TOLERANCE`."""
    actual_shapes = {key: array.shape for key, array in actual.items()}
    expected_shapes = {key: array.shape for key, array in expected.items()}
    assert actual_shapes == expected_shapes
    assert actual, "the traces are empty"
    return {
        key: np.maximum(np.linalg.norm(actual[key] - array) - ABSOLUTE_TOLERANCE, 0)
        / max(np.linalg.norm(array), ABSOLUTE_TOLERANCE)
        for key, array in expected.items()
    }


def assert_traces_close(actual, expected):
    """Asserts that every array of two traces agrees within `RELATIVE_TOLERANCE`."""
    errors = compute_relative_errors(actual, expected)
    # `not <=` also catches NaN.
    failures = {key: error for key, error in errors.items() if not error <= RELATIVE_TOLERANCE}
    assert not failures, (
        f"{len(failures)} of {len(errors)} arrays differ: {list(failures.items())[:5]}"
    )


def assert_logits_close(actual, expected):
    """Asserts that every logit in the trace `actual` is within `LOGIT_TOLERANCE` of `expected`."""
    assert actual
    for key, logits in actual.items():
        np.testing.assert_allclose(logits, expected[key], rtol=0, atol=LOGIT_TOLERANCE, err_msg=key)


def filter_trace(trace, category):
    """Returns the entries of `trace` in `category`, such as "block" or "gradient"."""
    return {key: array for key, array in trace.items() if key.startswith(f"{category}/")}


def sketch_trace(trace):
    """Compresses each large array to `SKETCH_SIZE` sums of its elements under random signs.

    This count sketch approximately preserves the norm of the difference between two arrays.
    """

    def sketch_array(key, array):
        if array.size <= SKETCH_SIZE:
            return array.ravel()
        signs = create_rng(key).randint(0, 2, array.size, np.int8) * 2 - 1
        signed_values = np.pad(array.ravel() * signs, (0, -array.size % SKETCH_SIZE))
        return signed_values.reshape(-1, SKETCH_SIZE).sum(0)

    return {key: sketch_array(key, array) for key, array in trace.items()}


def get_recording_path(image_size):
    """Returns the path of the recording for `image_size`."""
    return Path(__file__).with_name(f"oracle_{image_size}.npz")


def save_recording(image_size, trace):
    """Sketches `trace`, and saves it as the recording for `image_size`."""
    sketches = sketch_trace(trace)
    np.savez_compressed(
        get_recording_path(image_size),
        names=list(sketches),
        ends=np.cumsum([len(values) for values in sketches.values()]),
        values=np.concatenate(list(sketches.values())),
    )


def load_recording(image_size):
    """Loads the sketched trace of the PyTorch reference for `image_size`."""
    with np.load(get_recording_path(image_size)) as recording:
        arrays = np.split(recording["values"], recording["ends"][:-1])
        return dict(zip(recording["names"].tolist(), arrays, strict=True))


def compute_max_relative_error(actual, expected):
    """Computes the largest relative L2 error between two traces, for reports.

    It subtracts no tolerance, and skips the arrays that are zero in theory.
    """
    norms = {key: np.linalg.norm(array) for key, array in expected.items()}
    return max(
        np.linalg.norm(actual[key] - expected[key]) / norm
        for key, norm in norms.items()
        if norm > ABSOLUTE_TOLERANCE
    )
