"""Parity checks: an engine is used only if it reproduces the model's float32 or int8 logits."""

import shutil

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import numpy_helper

import lgffn_jax
from lgffn_jax.inference.engines.openvino_engine import OpenVinoEngine
from lgffn_jax.inference.engines.parity import ParityCheck
from lgffn_jax.inference.engines.protocol import EngineOutputs
from lgffn_jax.inference.onnx import cache, quantization
from lgffn_jax.inference.onnx.fake_quantization import build_parity_check_from_graph
from tests.support.cli import run_cli
from tests.support.images import IMAGE_SIZE, make_patch

INT7_MAX = 63
"""The largest weight whose products can't overflow on a CPU without VNNI."""


@pytest.mark.parametrize("batch_size", [1, 3, 4, 6])
def test_parity_check_detects_error_in_any_image_or_batch_row(batch_size):
    class IdentityEngine:
        """An engine that returns its input, but NaN for `nan_image` and in batch row `nan_row`."""

        precision = "float32"

        def __init__(self, nan_image=None, nan_row=None):
            self.batch_size = batch_size
            self.nan_image = nan_image
            self.nan_row = nan_row

        def submit_batch(self, pixels):
            assert len(pixels) == batch_size
            is_nan = (pixels == self.nan_image) | (np.arange(batch_size) == self.nan_row)
            return lambda: EngineOutputs(np.where(is_nan, np.nan, pixels)[:, None], None)

    parity_check = ParityCheck(np.arange(4), np.arange(4.0)[:, None])
    assert parity_check.is_within_tolerance(IdentityEngine())
    for image in range(4):
        assert not parity_check.is_within_tolerance(IdentityEngine(nan_image=image))
    for row in range(batch_size):
        assert not parity_check.is_within_tolerance(IdentityEngine(nan_row=row))


@pytest.fixture(scope="module")
def quantized_run(build_once, trained_run):
    """A copy of `trained_run` that has an int8 model. Read-only."""

    def copy_and_quantize(run_directory):
        shutil.copytree(trained_run, run_directory)
        with pytest.MonkeyPatch.context() as monkeypatch:
            # Quantize small kernels too, so that this narrow model has many int8 layers.
            monkeypatch.setattr(quantization, "MIN_QUANTIZED_KERNEL_ELEMENTS", 0)
            run_cli("quantise", "--model", run_directory).assert_success()

    return build_once("quantized_run", copy_and_quantize)


def get_max_int8_weight(onnx_model):
    """Returns the largest int8 magnitude in `onnx_model`, which is bytes or a path."""
    load_model = onnx.load_from_string if isinstance(onnx_model, bytes) else onnx.load
    arrays = map(numpy_helper.to_array, load_model(onnx_model).graph.initializer)
    return max(np.abs(array).max() for array in arrays if array.dtype == np.int8)


def test_int8_reference_logits_match_onnxruntime(quantized_run):
    int8_path = quantized_run / "model/int8.onnx"
    parity_check = build_parity_check_from_graph(onnx.load(int8_path), IMAGE_SIZE)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(int8_path, options)
    actual = session.run(None, {"images": parity_check.pixels})[0]
    # The two implementations may round a few ties in opposite directions.
    assert parity_check.compute_relative_error(actual) < 1e-3


def test_int8_model_that_overflows_without_vnni_is_rejected_until_requantized(
    tmp_path, quantized_run, monkeypatch
):
    class EngineWithoutVnni(OpenVinoEngine):
        def __init__(self, onnx_model, *args, int8):
            super().__init__(onnx_model, *args, int8=int8)
            self.logit_error = 0.5 if int8 and get_max_int8_weight(onnx_model) > INT7_MAX else 0

        def submit_batch(self, pixels):
            outputs = super().submit_batch(pixels)()
            return lambda: outputs._replace(logits=outputs.logits + self.logit_error)

    run_directory = shutil.copytree(quantized_run, tmp_path / "run")
    if get_max_int8_weight(run_directory / "model/int8.onnx") == INT7_MAX:
        pytest.skip("this CPU has no VNNI, so the weights are already 7-bit")
    monkeypatch.setattr(cache, "OpenVinoEngine", EngineWithoutVnni)
    with pytest.raises(lgffn_jax.UserError, match=r"VNNI.*lgffn quantise"):
        lgffn_jax.load(run_directory, "int8").predict([make_patch()])
    run_cli("quantise", "--model", run_directory).assert_success()
    actual = lgffn_jax.load(run_directory, "int8").predict([make_patch()])
    expected = lgffn_jax.load(run_directory, "float32").predict([make_patch()])
    np.testing.assert_allclose(actual, expected, atol=0.05)


def test_outdated_or_corrupt_int8_file_is_reported_and_float_model_still_loads(
    tmp_path, quantized_run
):
    model_directory = shutil.copytree(quantized_run / "model", tmp_path / "model")
    int8_path = model_directory / "int8.onnx"
    outdated_model = onnx.load(int8_path)
    del outdated_model.graph.output[1:]
    for content, pattern in (
        (outdated_model.SerializeToString(), "quantise .* again"),
        (b"\xff", r"int8\.onnx is corrupt"),
    ):
        int8_path.write_bytes(content)
        with pytest.raises(lgffn_jax.UserError, match=pattern):
            lgffn_jax.load(model_directory, "int8").predict([make_patch()])
    assert lgffn_jax.load(model_directory).predict([make_patch()]).shape == (1, 2)
