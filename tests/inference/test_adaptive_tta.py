"""Adaptive test-time augmentation (TTA): a patch gets passes until its logit margin suffices."""

import math
import shutil

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

import lgffn_jax
from lgffn_jax.artifacts.metadata import TTA_SAMPLE_FILENAME, Calibration, TtaSample
from lgffn_jax.inference.engines.protocol import EngineOutputs
from lgffn_jax.inference.tta import expand_tta_views
from lgffn_jax.inference.tta_margins import fit_tta_margins
from lgffn_jax.inference.tta_scheduler import InferencePass, run_passes
from lgffn_jax.models.dihedral import apply_dihedral_transform
from tests.support.cli import run_cli, run_training
from tests.support.files import read_csv_rows, write_csv_rows
from tests.support.images import IMAGE_SIZE, make_patch, write_patch_dataset

CALIBRATIONS = Calibration(), Calibration(2, 0.7), Calibration(0.5, 0.02)
ORIENTATION_PATTERN = np.arange(4).reshape(2, 2, 1)
VIEW_INDEX_BY_PATTERN = {
    tuple(apply_dihedral_transform(ORIENTATION_PATTERN, index).flat): index for index in range(8)
}


def encode_patch(patch_index):
    """Returns 2 x 2 pixels that encode `patch_index` (// 4) and their own orientation (% 4)."""
    return 4 * patch_index + ORIENTATION_PATTERN


class LookupEngine:
    """A fake engine that returns `logits[patch_index, view_index]` for `encode_patch` images."""

    def __init__(self, logits, batch_size=4, max_pending_batches=2):
        self.logits = logits
        self.batch_size = batch_size
        self.max_pending_batches = max_pending_batches
        self.batch_count = 0

    def submit_batch(self, pixels):
        assert len(pixels) == self.batch_size
        self.batch_count += 1
        logits = [
            self.logits[image.min() // 4, VIEW_INDEX_BY_PATTERN[tuple(image.ravel() % 4)]]
            for image in pixels
        ]
        return lambda: EngineOutputs(np.array(logits), np.array(logits))


def simulate_tta_sample(seed, image_count, class_separation=3.0, class_count=2):
    rng = np.random.default_rng(seed)
    labels = np.arange(image_count) % class_count
    patch_noise = rng.normal(0, 1.5, (image_count, class_count))
    view_noise = rng.normal(0, 0.4, (image_count, 8, class_count))
    patch_logits = class_separation * np.eye(class_count)[labels] + patch_noise
    return TtaSample(patch_logits[:, None] + view_noise, labels)


def build_adaptive_passes(engine, margins):
    """Builds a pass for each view count in `margins`, and a final one that reaches 8 views."""
    return [
        InferencePass(lambda: engine, range(view_count // 2, view_count), margin)
        for view_count, margin in (margins | {8: 0}).items()
    ]


def score_patches(patch_count, passes, calibration):
    requests = ((encode_patch(index), passes) for index in range(patch_count))
    return list(run_passes(requests, calibration))


def predict_labels(logits, calibration):
    return calibration.predict_labels(calibration.compute_probabilities(np.array(logits)))


def test_host_and_device_generate_the_same_tta_views():
    image = make_patch()
    host_views = [apply_dihedral_transform(image, index) for index in range(8)]
    np.testing.assert_array_equal(expand_tta_views(image[None], 8), host_views)


@given(
    st.lists(st.booleans(), max_size=60),
    st.integers(1, 9),
    st.integers(1, 4),
    st.sampled_from(CALIBRATIONS),
)
def test_scheduler_result_is_independent_of_batching_and_other_patches(
    readable_flags, batch_size, max_pending_batches, calibration
):
    main_logits = simulate_tta_sample(0, 60).logits
    float32_logits = simulate_tta_sample(1, 60).logits
    main_engine = LookupEngine(main_logits, batch_size, max_pending_batches)
    float32_engine = LookupEngine(float32_logits, 10 - batch_size, 5 - max_pending_batches)
    margins = {1: 3, 2: 2, 4: 1, 8: 0.5}
    passes = build_adaptive_passes(main_engine, margins)
    passes[-1] = passes[-1]._replace(min_margin=margins[8])
    passes.append(InferencePass(lambda: float32_engine, range(8)))

    def compute_expected_logits(index):
        for view_count, margin in margins.items():
            logits = main_logits[index, :view_count].mean(0)
            if calibration.compute_margins(logits[None])[0] >= margin:
                return logits
        return float32_logits[index].mean(0)

    requests = (
        (encode_patch(index) if is_readable else None, passes)
        for index, is_readable in enumerate(readable_flags)
    )
    results = run_passes(requests, calibration)
    for index, (is_readable, result) in enumerate(zip(readable_flags, results, strict=True)):
        assert (result is not None) == is_readable
        if is_readable:
            np.testing.assert_array_equal(result.logits, compute_expected_logits(index))


def test_scheduler_fills_batches_and_bounds_backlog_of_rarely_used_engine():
    logits = np.tile([0.0, 5.0], (1000, 8, 1))
    logits[0] = 0  # Only the first patch is borderline, and needs every pass.
    main_engine = LookupEngine(logits)
    float32_engine = LookupEngine(logits, batch_size=16)
    passes = build_adaptive_passes(main_engine, {1: 1, 2: 1, 4: 1})
    passes[-1] = passes[-1]._replace(min_margin=1)
    passes.append(InferencePass(lambda: float32_engine, range(8)))
    request_count = 0

    def iter_requests():
        nonlocal request_count
        for index in range(1000):
            request_count += 1
            yield encode_patch(index), passes

    results = run_passes(iter_requests(), Calibration())
    backlog_sizes = [request_count - index for index, _ in enumerate(results)]
    assert max(backlog_sizes) < 50
    total_view_count = 999 + 8
    assert main_engine.batch_count == math.ceil(total_view_count / main_engine.batch_size)
    assert float32_engine.batch_count == 1


@settings(max_examples=12)
@given(st.integers(0, 99), st.sampled_from(CALIBRATIONS), st.integers(2, 4))
def test_fitted_margins_preserve_all_labels_of_the_sample(seed, calibration, class_count):
    sample = simulate_tta_sample(seed, 60, class_count=class_count)
    margins = fit_tta_margins(sample, calibration)
    passes = build_adaptive_passes(LookupEngine(sample.logits), margins)
    adaptive_logits = [result.logits for result in score_patches(60, passes, calibration)]
    expected = predict_labels(sample.logits.mean(1), calibration)
    np.testing.assert_array_equal(predict_labels(adaptive_logits, calibration), expected)


@pytest.mark.parametrize("calibration", CALIBRATIONS[:2], ids=["uncalibrated", "calibrated"])
@pytest.mark.parametrize("sample_separation", [3, 12], ids=["representative_sample", "easy_sample"])
def test_fitted_margins_preserve_held_out_labels_and_auc_with_fewer_views(
    calibration, sample_separation
):
    margins = fit_tta_margins(simulate_tta_sample(0, 256, sample_separation), calibration)
    view_logits, labels = simulate_tta_sample(1, 5000)
    passes = build_adaptive_passes(LookupEngine(view_logits), margins)
    results = score_patches(5000, passes, calibration)
    adaptive_logits = np.array([result.logits for result in results])
    full_logits = view_logits.mean(1)
    adaptive_labels = predict_labels(adaptive_logits, calibration)
    assert np.mean(adaptive_labels == predict_labels(full_logits, calibration)) >= 0.999
    assert np.mean([result.tta_view_count for result in results]) < 4
    # A sample without errors can't bound the loss of AUC on harder patches.
    if sample_separation == 3:
        adaptive_auc = roc_auc_score(labels, np.diff(adaptive_logits).ravel())
        full_auc = roc_auc_score(labels, np.diff(full_logits).ravel())
        assert abs(adaptive_auc - full_auc) < 0.003


def train_with_four_views(manifest_path, run_directory):
    result = run_training(manifest_path, run_directory, "--config.model.views=4", epochs=6)
    return result.assert_success()


@pytest.fixture(scope="module")
def tta_manifest(build_once):
    """The path of a manifest with enough validation patches to fit adaptive TTA margins."""

    def write_dataset(directory):
        image_paths = write_patch_dataset(directory / "data", 56).glob("*/*")
        splits = ["train"] * 48 + ["val"] * 52 + ["test"] * 12
        rows = [
            {"path": path, "label": path.parent.name, "split": split}
            for path, split in zip(sorted(image_paths, key=lambda p: p.name), splits, strict=True)
        ]
        write_csv_rows(directory / "data.csv", rows)

    return build_once("tta_dataset", write_dataset) / "data.csv"


@pytest.fixture(scope="module")
def tta_run(build_once, tta_manifest):
    """The run directory of a model with four TTA views, trained on `tta_manifest`. Read-only."""
    return build_once("tta_run", lambda path: train_with_four_views(tta_manifest, path))


@pytest.mark.slow
def test_adaptive_tta_needs_auto_precision_and_skips_embeddings_and_ood_patches(tmp_path, tta_run):
    def run_predict(*flags):
        output_path = tmp_path / "out.csv"
        argv = "predict", tta_run / "split.csv", "--model", tta_run, "--out", output_path, *flags
        return run_cli(*argv).assert_success(), read_csv_rows(output_path)

    stdout, adaptive_rows = run_predict()
    _, float32_rows = run_predict("--precision=float32")
    _, embedding_rows = run_predict("--embeddings", tmp_path / "embeddings.npy")
    assert "4 views on average" in stdout
    assert "1" in {row["views"] for row in adaptive_rows}
    expected_classes = [row["prediction"] for row in float32_rows]
    assert [row["prediction"] for row in adaptive_rows] == expected_classes
    assert {row["views"] for row in float32_rows} == {"4"}
    assert {row["views"] for row in embedding_rows} == {"4"}

    model = lgffn_jax.load(tta_run)
    image_paths = [row["path"] for row in adaptive_rows[:12]]
    unbatched = np.concatenate([model.predict([path]) for path in image_paths])
    np.testing.assert_array_equal(model.predict(image_paths), unbatched)

    black_image = np.zeros((IMAGE_SIZE, IMAGE_SIZE, 3), np.uint8)
    (prediction,) = model.iter_predictions([black_image], adaptive=True)
    assert prediction.is_ood
    assert prediction.tta_view_count == 4


@pytest.mark.slow
def test_training_restores_missing_tta_sample_and_threshold_changes_view_counts(
    tmp_path, tta_manifest, tta_run
):
    run_directory = shutil.copytree(tta_run, tmp_path / "run")
    sample_path = run_directory / "model" / TTA_SAMPLE_FILENAME
    original_sample = sample_path.read_bytes()
    images = [make_patch(seed) for seed in range(40)]

    def count_views():
        predictions = lgffn_jax.load(run_directory).iter_predictions(images, adaptive=True)
        return [prediction.tta_view_count for prediction in predictions]

    original_view_counts = count_views()
    sample_path.write_bytes(b"?")
    with pytest.raises(lgffn_jax.UserError, match=f"{TTA_SAMPLE_FILENAME} is corrupt"):
        count_views()
    sample_path.unlink()
    assert set(count_views()) == {4}
    assert "finished already" in train_with_four_views(tta_manifest, run_directory)
    assert sample_path.read_bytes() == original_sample

    run_cli("calibrate", "--model", run_directory, "--sensitivity", "99%").assert_success()
    adaptive_model = lgffn_jax.load(run_directory, "auto")
    float32_model = lgffn_jax.load(run_directory, "float32")
    expected_classes = float32_model.decide(float32_model.predict(images))
    assert adaptive_model.decide(adaptive_model.predict(images)) == expected_classes
    assert count_views() != original_view_counts
