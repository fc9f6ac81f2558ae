"""Prediction with a trained patch-level model: engines, ONNX export, int8 and calibration."""

import json
import pickle
import shutil
import sys

import numpy as np
import onnxruntime
import pandas as pd
import pytest

import lgffn_jax
from lgffn_jax.artifacts.metadata import Calibration
from lgffn_jax.inference.engines.openvino_engine import OpenVinoEngine
from lgffn_jax.inference.engines.protocol import EngineOutputs
from lgffn_jax.inference.onnx import cache, converter
from tests.support.cli import run_cli, run_in_subprocess, run_training
from tests.support.files import read_csv_rows, read_json, write_csv_rows
from tests.support.images import make_patch, save_image, write_patch_dataset

IMAGES = np.stack([make_patch(seed) for seed in range(2000, 2011)])


@pytest.fixture
def writable_run(tmp_path, trained_run):
    """A copy of `trained_run` that the test may modify."""
    return shutil.copytree(trained_run, tmp_path / "run")


@pytest.fixture(scope="module")
def stored_model(request):
    """A loaded patch-level model that needs no training."""
    return lgffn_jax.load(request.config.rootpath / "tests/stored/format_3/run", "float32")


def read_abnormal_probabilities(csv_path):
    return np.array([float(row["prob_Abnormal"]) for row in read_csv_rows(csv_path)])


def test_predict_reproduces_test_split_predictions_of_run(tmp_path, trained_run):
    test_csv_path = trained_run / "test/predictions.csv"
    expected_rows = read_csv_rows(test_csv_path)
    expected_probabilities = read_abnormal_probabilities(test_csv_path)
    model = lgffn_jax.load(trained_run / "model", "float32")
    probabilities = model.predict([row["path"] for row in expected_rows])
    assert model.classes == ("Normal", "Abnormal")
    assert (probabilities.dtype, probabilities.shape) == (np.float32, (16, 2))
    np.testing.assert_allclose(probabilities[:, 1], expected_probabilities, atol=1e-6)
    assert model.predict([]).shape == (0, 2)

    output_path = tmp_path / "out.csv"
    run_cli("predict", test_csv_path, "--model", trained_run, "--out", output_path).assert_success()
    for actual, expected in zip(read_csv_rows(output_path), expected_rows, strict=True):
        for column in ("path", "prediction", "label"):
            assert actual[column] == expected[column]
        assert actual["engine"]
        assert actual["precision"]
    np.testing.assert_allclose(
        read_abnormal_probabilities(output_path), expected_probabilities, atol=0.02
    )


def test_table_with_repeated_path_gives_one_result_for_each_row(tmp_path, stored_model):
    paths = [str(save_image(tmp_path / f"{index}.png", IMAGES[index])) for index in (1, 0, 1)]
    manifest_path = write_csv_rows(tmp_path / "list.csv", [{"path": path} for path in paths])
    for table in (pd.DataFrame({"path": paths}), manifest_path):
        for method_name in ("predict", "predict_logits", "embed", "unfamiliar"):
            method = getattr(stored_model, method_name)
            np.testing.assert_array_equal(method(table), method(paths), strict=True)


def test_dataframe_row_that_would_have_no_result_is_rejected(tmp_path, stored_model):
    image_path = str(save_image(tmp_path / "a.png", IMAGES[0]))
    mask_path = str(save_image(tmp_path / "a_mask.png", np.uint8(255 * np.tri(32))))
    for path, error_pattern in ((None, "no path in 1 of its 3"), (mask_path, "masks.* rows: 1")):
        with pytest.raises(lgffn_jax.UserError, match=error_pattern):
            stored_model.predict(pd.DataFrame({"path": [image_path, path, image_path]}))


def test_inaccurate_or_missing_bfloat16_kernel_falls_back_to_float32(trained_run, monkeypatch):
    def select_precision(bfloat16_scale):
        """Loads the model with bfloat16 outputs scaled by this, or failing to compile if None."""

        class FakeBfloat16Engine(OpenVinoEngine):
            def __init__(self, onnx_model, precision, batch_size, int8):
                if bfloat16_scale is None and precision != "float32":
                    raise RuntimeError("could not create a primitive")
                super().__init__(onnx_model, "float32", batch_size)
                self.precision = "float32" if precision == "float32" else "bfloat16"

            def submit_batch(self, pixels):
                wait_for_outputs = super().submit_batch(pixels)
                scale = 1 if self.precision == "float32" else bfloat16_scale
                return lambda: EngineOutputs(*(scale * output for output in wait_for_outputs()))

        monkeypatch.setattr(cache, "OpenVinoEngine", FakeBfloat16Engine)
        return lgffn_jax.load(trained_run).inference_plan.precision

    monkeypatch.setattr(cache, "has_cpu_bfloat16_support", lambda: True)
    assert select_precision(bfloat16_scale=1.01) == "bfloat16+float32"
    assert select_precision(bfloat16_scale=1.5) == "float32"
    assert select_precision(bfloat16_scale=None) == "float32"


def test_prediction_is_independent_of_other_images_in_batch(trained_run):
    model = lgffn_jax.load(trained_run)
    unbatched = np.concatenate([model.predict(image[None]) for image in IMAGES])
    np.testing.assert_array_equal(model.predict(IMAGES), unbatched)


@pytest.mark.parametrize(
    "invalid_array",
    [IMAGES / 255, IMAGES[0], IMAGES.transpose(0, 3, 1, 2)],
    ids=["float", "no_batch_axis", "channels_first"],
)
def test_predict_rejects_array_with_wrong_dtype_or_layout(trained_run, invalid_array):
    with pytest.raises(lgffn_jax.UserError, match=r"uint8 \(N, H, W, 3\)"):
        lgffn_jax.load(trained_run).predict(invalid_array)


def test_predict_with_cached_graph_imports_no_tensorflow_jax_or_telemetry(trained_run):
    script = (
        "import sys, numpy, lgffn_jax\n"
        "lgffn_jax.load(sys.argv[1]).predict(numpy.zeros((1, 32, 32, 3), 'uint8'))\n"
        "print([name for name in sys.argv[2:] if sys.modules.get(name)])"
    )
    lgffn_jax.load(trained_run).predict(IMAGES)  # Caches the ONNX graph, which needs JAX.
    argv = ["-c", script, trained_run, "tensorflow", "openvino_telemetry", "jax", "openvino"]
    assert run_in_subprocess(argv, [sys.executable]).assert_success() == "['openvino']\n"


def test_predict_labels_by_class_directory_and_scores_each_file_once(
    tmp_path, trained_run, patch_directory
):
    overlapping_inputs = patch_directory / "Normal", patch_directory
    output_path = tmp_path / "out.csv"
    argv = "predict", *overlapping_inputs, "--model", trained_run, "--out", output_path
    run_cli(*argv).assert_success()
    labels = [row["label"] for row in read_csv_rows(output_path)]
    assert labels == ["Normal"] * 40 + ["Abnormal"] * 40


def test_predict_does_not_overwrite_input_manifest(tmp_path, trained_run, patch_directory):
    image_path = next(patch_directory.rglob("*.png"))
    manifest_path = write_csv_rows(tmp_path / "list.csv", [{"path": image_path}])
    original_content = manifest_path.read_bytes()
    result = run_cli("predict", manifest_path, "--model", trained_run, "--out", manifest_path)
    result.assert_user_error("overwrite")
    assert manifest_path.read_bytes() == original_content


def test_predict_never_unpickles_weights_and_reports_invalid_model_files(
    tmp_path, writable_run, patch_directory
):
    marker_path = tmp_path / "unpickled"

    class CreatesFileWhenUnpickled:
        def __reduce__(self):
            return open, (str(marker_path), "w")

    def run_predict(model):
        return run_cli("predict", patch_directory, "--model", model, "--out", tmp_path / "out.csv")

    model_directory = writable_run / "model"
    suffixes = {path.suffix for path in model_directory.iterdir() if path.name != "README.md"}
    assert suffixes == {".json", ".safetensors"}
    (model_directory / "weights.safetensors").write_bytes(pickle.dumps(CreatesFileWhenUnpickled()))
    run_predict(writable_run).assert_user_error("weights.safetensors is corrupt")
    assert not marker_path.exists()

    metadata_path = model_directory / "model.json"
    metadata_path.write_text(json.dumps(read_json(metadata_path) | {"format_version": 99}))
    run_predict(writable_run).assert_user_error("newer release")
    metadata_path.write_text("{")
    run_predict(writable_run).assert_user_error("model.json is corrupt")
    run_predict(tmp_path / "missing").assert_user_error(tmp_path / "missing", "doesn't exist")


def test_exported_onnx_matches_predict_in_onnxruntime_at_any_batch_size(tmp_path, trained_run):
    onnx_path = tmp_path / "model.onnx"
    run_cli("export", "--model", trained_run, "--out", onnx_path).assert_success()
    session = onnxruntime.InferenceSession(onnx_path)
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    assert classes == ["Normal", "Abnormal"]
    expected = lgffn_jax.load(trained_run, "float32").predict(IMAGES)
    for batch_size in (1, 11):
        actual = session.run(None, {"images": IMAGES[:batch_size]})[0]
        np.testing.assert_allclose(actual, expected[:batch_size], atol=1e-5)


def test_export_writes_no_file_if_parity_check_fails(tmp_path, trained_run, monkeypatch):
    monkeypatch.setitem(converter.ELEMENTWISE_OP_TYPES, "sub", "Add")
    onnx_path = tmp_path / "model.onnx"
    result = run_cli("export", "--model", trained_run, "--out", onnx_path)
    result.assert_user_error("differ from the model")
    assert not onnx_path.exists()


def test_int8_prediction_prints_validation_accuracy_and_is_stored_in_model_directory(
    tmp_path, writable_run, trained_run, patch_directory
):
    def run_predict(model, precision):
        flags = "--model", model, "--precision", precision, "--out", tmp_path / f"{precision}.csv"
        return run_cli("predict", patch_directory, *flags)

    # Outside its run directory, a model has no validation split to be quantized on.
    unquantized_copy = shutil.copytree(writable_run / "model", tmp_path / "unquantized/model")
    run_predict(unquantized_copy, "int8").assert_user_error("lgffn quantise")
    assert "int8 on 16 validation images" in run_predict(writable_run, "int8").assert_success()
    quantized_copy = shutil.copytree(writable_run / "model", tmp_path / "quantized")
    assert "int8 on 16" in run_predict(quantized_copy, "int8").assert_success()

    run_predict(trained_run, "float32").assert_success()
    int8_probabilities = read_abnormal_probabilities(tmp_path / "int8.csv")
    float32_probabilities = read_abnormal_probabilities(tmp_path / "float32.csv")
    assert 0 < np.abs(int8_probabilities - float32_probabilities).max() < 0.05
    assert read_csv_rows(tmp_path / "int8.csv")[0]["precision"] == "int8"


def test_stored_calibration_applies_to_predict_export_and_evaluate_and_survives_resume(
    tmp_path, writable_run, patch_directory
):
    def run_with_model(*argv):
        return run_cli(*argv, "--model", writable_run)

    metadata_path = writable_run / "model/model.json"
    calibration_data = write_patch_dataset(tmp_path / "site", 30, seed=5)
    logits = lgffn_jax.load(writable_run, "float32").predict_logits(IMAGES)
    run_with_model("calibrate").assert_user_error("at least 10 images", "Normal 8")
    run_with_model("calibrate", calibration_data, "--sensitivity", "95%").assert_success()
    calibration = read_json(metadata_path)["calibration"]
    assert calibration["temperature"] != 1
    assert calibration["threshold"] != 0.5
    expected = 1 / (1 + np.exp((logits[:, 0] - logits[:, 1]) / calibration["temperature"]))
    actual = lgffn_jax.load(writable_run, "float32").predict(IMAGES)[:, 1]
    np.testing.assert_allclose(actual, expected, atol=1e-6)

    csv_path = tmp_path / "out.csv"
    run_with_model(
        "predict", calibration_data / "Abnormal", "--precision=float32", "--out", csv_path
    ).assert_success()
    assert [row["prediction"] for row in read_csv_rows(csv_path)].count("Abnormal") == 29

    onnx_path = tmp_path / "model.onnx"
    run_with_model("export", "--out", onnx_path).assert_success()
    onnx_probabilities = onnxruntime.InferenceSession(onnx_path).run(None, {"images": IMAGES})[0]
    np.testing.assert_allclose(onnx_probabilities[:, 1], expected, atol=1e-4)

    result = run_with_model("evaluate", calibration_data, "--out", tmp_path / "overlapping")
    result.assert_user_error("selected on all 60")
    result = run_with_model("evaluate", writable_run / "split.csv", "--out", tmp_path / "test")
    assert "calibrated on 60" in result.assert_success()
    for row in read_csv_rows(tmp_path / "test/predictions.csv"):
        reaches_threshold = float(row["prob_Abnormal"]) >= calibration["threshold"]
        assert (row["prediction"] == "Abnormal") == reaches_threshold

    # Without test metrics the run resumes, and writes the same weights to model/ again.
    (writable_run / "test/metrics.json").unlink()
    run_training(patch_directory, writable_run, epochs=6).assert_success()
    assert read_json(metadata_path)["calibration"] == calibration

    run_with_model("calibrate", "--reset").assert_success()
    assert lgffn_jax.load(writable_run).metadata.calibration == Calibration()
