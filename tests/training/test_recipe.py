"""The `finetune` recipe: augmentation, schedule, class weights, weight averaging and TTA."""

import json
import shutil
import threading

import jax
import numpy as np
import onnxruntime
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lgffn_jax
from lgffn_jax.compute.devices import DeviceMesh
from lgffn_jax.compute.ops.reference import ReferenceOps
from lgffn_jax.config import load_config
from lgffn_jax.data.loader import PADDING_LABEL, Batch
from lgffn_jax.data.tf_loader import TfDataLoader
from lgffn_jax.imaging.decoding import resize_image
from lgffn_jax.imaging.stain_normalization import EOSIN_VECTOR, HEMATOXYLIN_VECTOR
from lgffn_jax.inference.engines.jax_engine import compute_reference_logits
from lgffn_jax.inference.engines.openvino_engine import OpenVinoEngine
from lgffn_jax.inference.engines.parity import ParityCheck
from lgffn_jax.inference.onnx.converter import convert_to_onnx
from lgffn_jax.inference.tta import average_aligned_maps, expand_tta_views
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.base import count_parameters
from lgffn_jax.models.registry import build_model
from lgffn_jax.system.environment import has_cpu_bfloat16_support
from lgffn_jax.training.augment import (
    STAIN_MATRIX,
    Augmentation,
    apply_random_dihedral,
    jitter_sharpness,
    jitter_stains,
)
from lgffn_jax.training.checkpoints import CheckpointManager
from lgffn_jax.training.history import TrainingHistory
from lgffn_jax.training.optimizer import (
    StepOptions,
    compute_class_weights,
    compute_finetune_epochs,
    create_adamw,
    create_warmup_cosine_schedule,
)
from lgffn_jax.training.steps import StepFunctions
from lgffn_jax.workflows.compare_runs import group_runs_by_config
from lgffn_jax.workflows.evaluation_result import load_evaluation_result
from tests.support.cli import run_cli, run_finetuning
from tests.support.files import read_csv_rows, read_json, read_run_results
from tests.support.images import make_patch, save_image

IMAGES = np.stack([make_patch(seed) for seed in range(8)])
LABELS = np.arange(8) % 2
KEY = jax.random.key(0)


def make_dihedral_views(image):
    return [np.rot90(flipped, turns) for flipped in (image, image[::-1]) for turns in range(4)]


def test_random_dihedral_samples_all_eight_views_uniformly():
    image = np.arange(12).reshape(2, 2, 3)
    augmented = apply_random_dihedral(KEY, np.tile(image, (4000, 1, 1, 1)))
    views, counts = np.unique(augmented, axis=0, return_counts=True)
    assert sorted(views.tolist()) == sorted(view.tolist() for view in make_dihedral_views(image))
    assert counts.min() > 430


def test_random_dihedral_draws_are_stable_across_releases():
    """A run that resumes after an upgrade must get the same augmentation."""
    images = np.random.default_rng(0).integers(0, 256, (64, 3, 3, 3), np.uint8)
    draws = np.asarray(jax.random.bernoulli(KEY, shape=(3, 64))).T
    augmented = np.asarray(apply_random_dihedral(KEY, images))
    for image, actual, draw in zip(images, augmented, draws, strict=True):
        flip_rows, flip_columns, transpose = draw
        flipped = image[:: -1 if flip_rows else 1, :: -1 if flip_columns else 1]
        assert np.array_equal(actual, flipped.swapaxes(0, 1) if transpose else flipped)


@pytest.mark.parametrize("view_count", [1, 2, 4, 8])
def test_tta_views_are_contiguous_distinct_and_invertible(view_count):
    images = np.random.default_rng(0).normal(size=(3, 4, 4, 2)).astype(np.float32)
    expanded = expand_tta_views(images, view_count)
    for image, image_views in zip(images, np.split(np.asarray(expanded), 3), strict=True):
        distinct_views = {view.tobytes() for view in image_views}
        assert len(distinct_views) == view_count
        assert distinct_views <= {view.tobytes() for view in make_dihedral_views(image)}
    np.testing.assert_array_equal(average_aligned_maps(expanded, view_count), images)


@settings(max_examples=8)
@given(seed=st.integers(0, 1000), strength=st.floats(0.05, 0.5))
def test_stain_jitter_scales_and_shifts_each_stain_within_strength(seed, strength):
    concentrations = np.random.default_rng(seed).uniform(0, 1, (1, 4, 4, 2))
    pixels = 256 * np.exp(-concentrations @ [HEMATOXYLIN_VECTOR, EOSIN_VECTOR]) - 1
    jittered_pixels = np.asarray(jitter_stains(jax.random.key(seed), pixels, strength), float)
    jittered_concentrations = -np.log((jittered_pixels + 1) / 256) @ np.linalg.inv(STAIN_MATRIX)
    for stain_index in range(2):
        x = concentrations[..., stain_index].ravel()
        y = jittered_concentrations[..., stain_index].ravel()
        (scale, shift), residual, *_ = np.polyfit(x, y, 1, full=True)
        assert residual < 1e-8
        assert 1e-5 < abs(scale - 1) <= strength + 1e-4
        assert abs(shift) <= strength / 5 + 1e-4


def test_sharpness_jitter_blurs_and_sharpens_and_preserves_mean_color():
    images = np.tile(IMAGES[:1], (16, 1, 1, 1)).astype(np.float32)
    jittered = np.asarray(jitter_sharpness(KEY, images, 0.5))
    original_sharpness = np.abs(np.diff(images, axis=1)).mean()
    sharpness_ratios = np.abs(np.diff(jittered, axis=1)).mean((1, 2, 3)) / original_sharpness
    assert sharpness_ratios.min() < 0.9
    assert sharpness_ratios.max() > 1.1
    np.testing.assert_allclose(jittered.mean((1, 2)), images.mean((1, 2)), atol=0.5)


def test_augmentation_is_deterministic_per_key_and_stays_in_pixel_range():
    augment_images = jax.jit(Augmentation(True, 0.25, 0.1, 0.5))
    augmented = augment_images(jax.random.key(0), IMAGES)
    assert np.array_equal(augment_images(jax.random.key(0), IMAGES), augmented)
    assert not np.array_equal(augment_images(jax.random.key(1), IMAGES), augmented)
    assert 0 <= augmented.min() < augmented.max() <= 255
    assert Augmentation()(KEY, IMAGES) is IMAGES


@given(step_count=st.integers(1, 5000))
@settings(max_examples=10)
def test_learning_rate_warms_up_then_decays_and_stays_positive(step_count):
    schedule = create_warmup_cosine_schedule(0.5, step_count)
    learning_rates = np.asarray(schedule(np.arange(step_count)))
    peak_step = step_count // 10
    assert learning_rates[peak_step] == pytest.approx(0.5)
    assert learning_rates[:-3].min(initial=1) > 0
    assert (np.diff(learning_rates[: peak_step + 1]) > 0).all()
    assert (np.diff(learning_rates[peak_step:]) <= 0).all()


@given(class_sizes=st.lists(st.integers(1, 50), min_size=2, max_size=5))
def test_class_weights_give_each_class_equal_total_weight(class_sizes):
    weights = compute_class_weights(np.repeat(np.arange(len(class_sizes)), class_sizes))
    np.testing.assert_allclose(np.multiply(weights, class_sizes), np.mean(class_sizes))


def test_finetune_epochs_increase_for_small_datasets():
    for steps_per_epoch, min_epochs, expected in (
        (1, 6, 20),
        (20, 6, 15),
        (49, 6, 7),
        (125, 6, 6),
        (9999, 6, 6),
        (49, 4, 7),
        (125, 4, 4),
    ):
        assert compute_finetune_epochs(steps_per_epoch, min_epochs) == expected


def build_resnet_steps(options):
    model = build_model(Architecture("resnet18_stock", (8,)), 2)
    optimizer = create_adamw(1e-2, 0)
    return StepFunctions(model, optimizer, DeviceMesh(), ReferenceOps(), options=options)


def test_class_weights_scale_per_image_loss():
    class_weights = 0.5, 3
    unweighted_steps = build_resnet_steps(StepOptions())
    weighted_steps = build_resnet_steps(StepOptions(class_weights=class_weights))
    state = unweighted_steps.create_initial_state()
    single_class_batches = [
        Batch(IMAGES, np.where(label == LABELS, label, PADDING_LABEL)) for label in (0, 1)
    ]
    class_losses = [
        unweighted_steps.eval_step(state, batch).loss_sum for batch in single_class_batches
    ]
    actual = weighted_steps.eval_step(state, Batch(IMAGES, LABELS)).loss_sum
    assert actual == pytest.approx(np.dot(class_losses, class_weights), rel=1e-5)


def concatenate_leaves(tree):
    return np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(tree)])


def test_eval_weights_are_moving_average_of_training_weights():
    step_functions = build_resnet_steps(StepOptions(average_weights=True))
    state = step_functions.create_initial_state()
    expected = 0
    for step in range(4):
        state, *_ = step_functions.train_step(state, Batch(IMAGES, LABELS))
        training_weights = concatenate_leaves((state.parameters, state.batch_stats))
        eval_weights = concatenate_leaves(state.eval_weights)
        expected += 8 / (8 + step) * (training_weights - expected)
        np.testing.assert_allclose(eval_weights, expected, atol=1e-6)
    assert not np.allclose(eval_weights, training_weights, atol=1e-4)


def test_recipes_fuse_both_directions_and_compact_has_quarter_of_paper_parameters():
    networks = {
        name: build_model(Architecture.from_json(load_config(name).model), 2)
        for name in ("finetune", "compact")
    }
    for network in networks.values():
        assert all(block.global_to_local and block.local_to_global for block in network.fuse_blocks)
    assert count_parameters(networks["compact"]) <= 27_204_868 / 4


@pytest.mark.skipif(not has_cpu_bfloat16_support(), reason="this CPU doesn't support bfloat16")
@pytest.mark.parametrize("config_name", ["finetune", "compact"])
def test_recipe_network_passes_bfloat16_parity_check(config_name):
    """Otherwise prediction would silently fall back to float32, at half the speed."""
    config = load_config(config_name)
    network = build_model(Architecture.from_json(config.model), 2)
    for block in network.fuse_blocks:
        block.global_to_local.gate.set_value(block.global_to_local.gate[...] + 0.1)
    image_size = config.data.least_image_size
    view_count = config.model.views
    onnx_model = convert_to_onnx(network, image_size, view_count)
    engine = OpenVinoEngine(onnx_model.SerializeToString(), "bfloat16", 1)
    pixels = make_patch(1, image_size)[None]
    parity_check = ParityCheck(pixels, compute_reference_logits(network, pixels, view_count))
    assert parity_check.is_within_tolerance(engine)


@pytest.fixture(scope="module")
def finetuned_run(build_once, patch_directory):
    """The run directory of a two-epoch `finetune` run that upscales 32 px to 64 px. Read-only."""

    def train_model(run_directory):
        stdout = run_finetuning(patch_directory, run_directory).assert_success()
        assert "input size 64 px" in stdout

    return build_once("finetuned_run", train_model)


@pytest.mark.slow
def test_finetune_run_resumes_exactly_and_rejects_more_epochs(
    tmp_path, patch_directory, finetuned_run, monkeypatch
):
    original_save = CheckpointManager.save

    def save_and_raise(self, *args, **kwargs):
        original_save(self, *args, **kwargs)
        raise lgffn_jax.UserError("Stopped by the test.")

    with monkeypatch.context() as scoped_monkeypatch:
        scoped_monkeypatch.setattr(CheckpointManager, "save", save_and_raise)
        run_finetuning(patch_directory, tmp_path).assert_user_error("Stopped by the test")
    assert "Resuming at step 6" in run_finetuning(patch_directory, tmp_path).assert_success()
    assert read_run_results(tmp_path) == read_run_results(finetuned_run)
    result = run_finetuning(patch_directory, tmp_path, "--config.train.epochs=3")
    result.assert_user_error("constant learning rate")


@pytest.mark.slow
def test_logged_learning_rate_matches_schedule(finetuned_run):
    events = EventAccumulator(str(finetuned_run), {"tensors": 0}).Reload()
    learning_rate_by_step = {
        event.step: np.frombuffer(event.tensor_proto.tensor_content, "f")[0]
        for event in events.Tensors("train/learning_rate")
    }
    logged_steps = list(learning_rate_by_step)
    assert logged_steps == [6, 10, 12]
    peak_learning_rate = read_json(finetuned_run / "config.json")["train"]["learning_rate"]
    # Logged steps count from 1, and the schedule's from 0.
    expected = create_warmup_cosine_schedule(peak_learning_rate, 12)(np.array(logged_steps) - 1)
    np.testing.assert_allclose(list(learning_rate_by_step.values()), expected, rtol=1e-6)


def test_tf_loader_reads_one_batch_per_cpu_concurrently_and_preserves_order(monkeypatch):
    monkeypatch.setattr("os.cpu_count", lambda: 8)
    barrier = threading.Barrier(8, timeout=30)

    def read_inputs(batch_indices):
        barrier.wait()  # Times out unless 8 batches are being read at once.
        return batch_indices.astype(np.uint8)

    indices = np.arange(32)
    loader = TfDataLoader(read_inputs, indices, indices, indices, batch_size=2, seed=0)
    actual = np.concatenate([batch.inputs for batch in loader.iter_validation_batches()])
    assert actual.tolist() == indices.tolist()


@pytest.mark.slow
def test_keep_last_selects_final_epoch_regardless_of_validation_loss(finetuned_run):
    history = TrainingHistory([{"epoch": 1, "val_loss": 0.1}, {"epoch": 2, "val_loss": 0.2}])
    assert history.select_epoch("best") == 1
    assert history.select_epoch("last") == 2
    assert read_json(finetuned_run / "model/model.json")["training"]["epoch"] == 2


@pytest.mark.slow
def test_predict_export_explain_and_test_split_average_the_same_tta_views(tmp_path, finetuned_run):
    single_view_directory = shutil.copytree(finetuned_run / "model", tmp_path / "single_view")
    metadata_path = single_view_directory / "model.json"
    metadata_path.write_text(json.dumps(read_json(metadata_path) | {"views": 1}))
    single_view_engine = lgffn_jax.load(single_view_directory, "float32").inference_plan.engine
    views = make_dihedral_views(resize_image(IMAGES[0], 64))
    view_logits = [
        single_view_engine.submit_batch(np.stack([view] * 4))().logits[0] for view in views
    ]
    assert np.ptp(view_logits, axis=0).max() > 1e-4
    model = lgffn_jax.load(finetuned_run, "float32")
    tta_logits = model.predict_logits(IMAGES[:1])[0]
    np.testing.assert_allclose(tta_logits, np.mean(view_logits, 0), atol=1e-5)

    expected = model.predict(IMAGES[:1])
    onnx_path = tmp_path / "model.onnx"
    run_cli("export", "--model", finetuned_run, "--out", onnx_path).assert_success()
    session = onnxruntime.InferenceSession(onnx_path)
    (onnx_probabilities,) = session.run(None, {"images": np.stack(views[:3])})
    np.testing.assert_allclose(onnx_probabilities, expected.repeat(3, 0), atol=1e-5)

    (explanation,) = model.explain(save_image(tmp_path / "patch.png", IMAGES[0]))
    np.testing.assert_allclose(explanation.probabilities, expected[0], atol=1e-5)

    test_row = read_csv_rows(finetuned_run / "test/predictions.csv")[0]
    assert model.predict(test_row["path"])[0, 1] == pytest.approx(float(test_row["prob_Abnormal"]))


@pytest.mark.slow
def test_runs_are_grouped_across_seeds_but_not_across_augmentation(tmp_path, finetuned_run):
    original = load_evaluation_result(finetuned_run)
    modified = load_evaluation_result(shutil.copytree(finetuned_run / "test", tmp_path / "second"))
    modified.metrics["model"]["training"]["seed"] = 1
    assert len(group_runs_by_config([original, modified])) == 1
    modified.metrics["model"]["training"]["augment"]["stain"] = 0.0
    assert len(group_runs_by_config([original, modified])) == 2


@pytest.mark.slow
def test_larger_input_is_downscaled_to_training_patch_size_before_upscaling(finetuned_run):
    model = lgffn_jax.load(finetuned_run, "float32")
    large_patch = make_patch(3, 64)
    expected = model.predict([resize_image(large_patch, 32)])
    np.testing.assert_array_equal(model.predict([large_patch], resize_any=True), expected)
