"""Grad-CAM, attention maps and embeddings. test_recorded_oracle.py has the oracle's Grad-CAM."""

import dataclasses

import jax
import numpy as np
import pytest
from PIL import Image
from scipy import stats

import lgffn_jax
from lgffn_jax.artifacts.serialization import load_network
from lgffn_jax.inference.explain.explanation import render_explanation
from lgffn_jax.inference.explain.grad_cam import Explainer, compute_grad_cam
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.registry import MODEL_REGISTRY, build_model
from tests.support.cli import run_cli, run_training
from tests.support.files import read_csv_rows
from tests.support.images import make_patch, save_image
from tests.support.synthetic_slides import MARKER_COLOR

PATCH_SIZE = 64
LESION_SIZE = 12
LESION_CLASS_INDEX = 1
DOCUMENTED_HIT_RATES = {"local": 0.82, "global": 0.92}
"""The fraction of each branch's Grad-CAM maps that peak inside the lesion."""


def make_lesion_patch(seed):
    """Returns a normal patch with a square lesion at a random position, and the lesion's mask."""
    image = make_patch(2 * seed, PATCH_SIZE)
    top, left = np.random.default_rng(seed).integers(0, PATCH_SIZE - LESION_SIZE + 1, 2)
    mask = np.zeros((PATCH_SIZE, PATCH_SIZE), bool)
    mask[top : top + LESION_SIZE, left : left + LESION_SIZE] = True
    image[mask] = MARKER_COLOR
    return image, mask


@pytest.fixture(scope="module")
def lesion_dataset(build_once):
    """Class directories of 40 normal patches and 40 with a lesion. Read-only."""

    def write_dataset(directory):
        for seed in range(40):
            save_image(directory / f"Normal/{seed}.png", make_patch(2 * seed + 100, PATCH_SIZE))
            save_image(directory / f"Lesion/{seed}.png", make_lesion_patch(seed)[0])

    return build_once("lesion_dataset", write_dataset)


def train_lesion_model(dataset_directory, run_directory, model_name):
    flags = f"--config.model.name={model_name}", "--config.model.widths=8,16"
    run_training(dataset_directory, run_directory, *flags, epochs=8).assert_success()


@pytest.fixture(scope="module")
def lesion_model(build_once, lesion_dataset):
    """A two-stage LGFFN that was trained on `lesion_dataset`, loaded in float32."""
    run_directory = build_once(
        "lesion_run", lambda path: train_lesion_model(lesion_dataset, path, "lgffn")
    )
    return lgffn_jax.load(run_directory, "float32")


def compute_lesion_maps(explainer, images, branch):
    explanations = explainer.explain(images, LESION_CLASS_INDEX)
    return [explanation.grad_cam[branch] for explanation in explanations]


def is_peak_in_mask(grad_cam, mask):
    upsampled = Image.fromarray(grad_cam).resize(mask.shape, Image.BILINEAR)
    return mask.flat[np.argmax(upsampled)]


def find_peak(grad_cam):
    return np.argwhere(grad_cam == grad_cam.max())[0]


def assert_grad_cam_localizes_lesions(model, branch):
    """Asserts that the maps peak in the lesions, and differ from the maps of random weights."""
    images, masks = zip(*map(make_lesion_patch, range(1000, 1060)), strict=True)
    untrained_network = build_model(model.metadata.architecture, 2, seed=5)
    trained_maps = compute_lesion_maps(model.explainer, images, branch)
    random_maps = compute_lesion_maps(Explainer(untrained_network, model.metadata), images, branch)
    hit_count = sum(map(is_peak_in_mask, trained_maps, masks))
    chance_rate = (LESION_SIZE / PATCH_SIZE) ** 2
    correlation = np.corrcoef(np.ravel(trained_maps), np.ravel(random_maps))[0, 1]
    print(
        f"{branch}: hit rate {hit_count / len(images):.0%}, chance {chance_rate:.1%}; "
        f"r = {correlation:.2f} with random weights"
    )
    # The 1st percentile of the hit count at the documented rate: 42 (local) or 50 (global) of 60.
    assert hit_count >= stats.binom.ppf(0.01, len(images), DOCUMENTED_HIT_RATES[branch])
    assert correlation < 0.5


@pytest.mark.slow
def test_local_grad_cam_localizes_lesions(lesion_model):
    assert_grad_cam_localizes_lesions(lesion_model, "local")


@pytest.mark.slow
def test_global_grad_cam_localizes_lesions(tmp_path, lesion_dataset):
    """Uses a PVT: an LGFFN learns this task in its local branch, so its global map is flat."""
    train_lesion_model(lesion_dataset, tmp_path, "pvt_tiny")
    assert_grad_cam_localizes_lesions(lgffn_jax.load(tmp_path, "float32"), "global")


@pytest.mark.slow
def test_explanation_matches_predict_and_is_rotation_equivariant_with_tta(lesion_model):
    image, _ = make_lesion_patch(7)
    (explanation,) = lesion_model.explain([image])
    expected_probabilities = lesion_model.predict([image])[0]
    np.testing.assert_allclose(explanation.probabilities, expected_probabilities, atol=1e-5)
    assert explanation.prediction == explanation.target == "Lesion"
    assert set(explanation.attention) == {"global_to_local", "local_to_global"}
    for stage_maps in explanation.attention.values():
        assert stage_maps.shape == (2, 2, 2)
        np.testing.assert_allclose(stage_maps.sum((1, 2)), 1, atol=1e-5)

    tta_metadata = dataclasses.replace(lesion_model.metadata, tta_view_count=8)
    tta_explainer = Explainer(load_network(lesion_model.directory, tta_metadata), tta_metadata)
    upright, rotated = tta_explainer.explain([image, np.rot90(image)], None)
    np.testing.assert_allclose(
        np.rot90(upright.grad_cam["local"]), rotated.grad_cam["local"], atol=1e-4
    )
    peak_offset = find_peak(upright.grad_cam["local"]) - find_peak(explanation.grad_cam["local"])
    assert np.abs(peak_offset).max() <= 1


def test_received_attention_reproduces_mean_output_of_attention_block():
    block = build_model(Architecture(widths=(8,)), 2).fuse_blocks[0].global_to_local
    target, source = jax.random.normal(jax.random.key(0), (2, 1, 16, 16, 8))
    values = block.reduce(source, jax.numpy.asarray(block.value[...]))
    expected = (block.compute_received_attention(target, source)[..., None] * values).sum((1, 2))
    np.testing.assert_allclose(block(target, source).mean((1, 2)), expected, atol=1e-5)


@pytest.mark.parametrize("model_name", sorted(set(MODEL_REGISTRY) - {"lgffn"}))
def test_every_registered_model_supports_grad_cam(model_name):
    network = build_model(Architecture(model_name), 3)
    images = np.zeros((1, 160, 160, 3), np.float32)
    maps_by_branch = jax.eval_shape(
        lambda x: compute_grad_cam(network, network.forward_features_with_attention(x)[0]), images
    )
    assert maps_by_branch
    for maps in maps_by_branch.values():
        assert maps.shape[-1] == 3
        assert maps.shape[1] > 1


@pytest.mark.slow
def test_explain_command_writes_figure_per_file_and_reports_unreadable_files(
    tmp_path, lesion_model
):
    input_directory = tmp_path / "in"
    output_directory = input_directory / "out"
    for name in ("a/x.png", "b/x.png", "x.tif"):
        save_image(input_directory / name, make_lesion_patch(len(name))[0])
    (input_directory / "empty.png").touch()
    argv = "explain", input_directory, "--model", lesion_model.directory, "--out", output_directory
    run_cli(*argv, "--class=Nope").assert_user_error("Nope")
    for _ in range(2):  # The second run must not read the first run's figures as patches.
        run_cli(*argv, "--class=normal").assert_user_error("empty.png", "were explained")
    rows = read_csv_rows(output_directory / "explanations.csv")
    assert len({row["picture"] for row in rows}) == 3
    for row in rows:
        (explanation,) = lesion_model.explain(row["path"], target="Normal")
        assert (row["prediction"], row["explained_class"]) == ("Lesion", "Normal")
        figure = Image.open(output_directory / row["picture"])
        assert figure.tobytes() == render_explanation(explanation).tobytes()


def test_report_includes_grad_cam_examples(trained_run):
    report_html = (trained_run / "test/report.html").read_text()
    assert 'alt="Grad-CAM and attention for synthetic-' in report_html


@pytest.mark.slow
def test_embeddings_are_head_inputs_and_align_with_csv_rows(tmp_path, lesion_model):
    input_directory = tmp_path / "in"
    csv_path = tmp_path / "predictions.csv"
    npy_path = tmp_path / "embeddings.npy"
    image_paths = [
        save_image(input_directory / f"{seed}.png", make_patch(seed, PATCH_SIZE))
        for seed in range(7)
    ]
    image_paths.pop(3).write_bytes(b"corrupt")
    argv = "predict", input_directory, "--model", lesion_model.directory, "--out", csv_path
    run_cli(*argv, "--embeddings", csv_path).assert_user_error(".npy")
    run_cli(*argv, "--precision=float32", "--embeddings", npy_path).assert_user_error("3.png")
    assert [row["path"] for row in read_csv_rows(csv_path)] == list(map(str, image_paths))
    embeddings = np.load(npy_path)
    np.testing.assert_array_equal(embeddings, lesion_model.embed(image_paths))
    network = load_network(lesion_model.directory, lesion_model.metadata)
    logits = network.resnet.linear(embeddings[:, :16]) + network.pvt.linear(embeddings[:, 16:])
    np.testing.assert_allclose(logits, lesion_model.predict_logits(image_paths), atol=1e-4)
    assert lesion_model.embed([]).shape == (0, 32)
