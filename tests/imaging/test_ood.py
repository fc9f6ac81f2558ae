"""Tests that out-of-distribution (OOD) patches are flagged in every output with a prediction."""

import shutil

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageFilter

import lgffn_jax
from lgffn_jax.imaging.decoding import decode_image, resize_image
from lgffn_jax.imaging.ood import OodDetector
from lgffn_jax.imaging.rescaling import InputSpec
from tests.support.cli import run_cli, run_training
from tests.support.files import read_csv_rows, read_json
from tests.support.images import make_patch, save_image

INK_COLORS = (40, 150, 90), (40, 80, 190), (220, 50, 50), (45, 45, 45)


def add_ink(pixels, rng):
    """Draws a translucent stroke whose width is a third of the patch's."""
    image_size = len(pixels)
    angle = rng.uniform(0, np.pi)
    center = rng.uniform(0.3, 0.7, 2) * image_size
    offset = image_size * np.array([np.cos(angle), np.sin(angle)])
    stroke = Image.new("L", (image_size, image_size))
    ImageDraw.Draw(stroke).line([*(center - offset), *(center + offset)], 255, image_size // 3)
    alpha = np.asarray(stroke.filter(ImageFilter.GaussianBlur(image_size / 48)))[..., None] / 255
    return (pixels * (1 - alpha + alpha * rng.choice(INK_COLORS) / 255)).astype(np.uint8)


def add_blur(pixels, _rng):
    return np.asarray(Image.fromarray(pixels).filter(ImageFilter.GaussianBlur(3)))


def fill_black(pixels, _rng):
    return np.zeros_like(pixels)


def add_noise(pixels, rng):
    return (pixels + rng.normal(0, 30, pixels.shape)).clip(0, 255).astype(np.uint8)


CORRUPTIONS = {"ink": add_ink, "blur": add_blur, "black": fill_black, "noise": add_noise}


def test_ood_fractions_of_clean_and_corrupted_real_patches(real_data):
    input_spec = InputSpec((96, 96), None, 160)
    rng = np.random.default_rng(1)

    def load_patches(pattern):
        return [decode_image(path) for path in sorted(real_data.glob(pattern))]

    def extract_features(pattern):
        return np.array([input_spec.extract_ood_features(patch) for patch in load_patches(pattern)])

    detector = OodDetector.fit(
        extract_features("pcam/train/*/*"), extract_features("pcam/valid/*/*")
    )

    def compute_ood_fraction(patches):
        return np.mean([input_spec.is_ood(patch, detector) for patch in patches])

    test_patches = load_patches("pcam/test/*/*")
    sample = test_patches[::4]
    clean_fraction = compute_ood_fraction(test_patches)
    corrupted_fractions = {
        name: compute_ood_fraction([corrupt_patch(patch, rng) for patch in sample])
        for name, corrupt_patch in CORRUPTIONS.items()
    }
    downscaled_patches = [resize_image(np.tile(patch, (2, 2, 1)), 96) for patch in sample]
    fractions = {  # docs/prediction.md quotes these.
        "test": clean_fraction,
        **corrupted_fractions,
        "kather": compute_ood_fraction(load_patches("kather/*/*")),
        "twice the µm per pixel": compute_ood_fraction(downscaled_patches),
        "half the µm per pixel": compute_ood_fraction([patch[24:72, 24:72] for patch in sample]),
    }
    print({name: f"{fraction:.1%}" for name, fraction in fractions.items()})
    assert clean_fraction <= 0.03
    assert min(corrupted_fractions.values()) >= 0.95


def test_every_output_flags_ood_patches(tmp_path, trained_run):
    rng = np.random.default_rng(0)
    for name, corrupt_patch in CORRUPTIONS.items():
        save_image(tmp_path / f"data/Abnormal/{name}.png", corrupt_patch(make_patch(1), rng))
    validation_path = next(
        row["path"] for row in read_csv_rows(trained_run / "split.csv") if row["split"] == "val"
    )
    for command, clean_paths, output_name, table_name in (
        ("predict", [validation_path], "predictions.csv", "predictions.csv"),
        ("explain", [validation_path], "explained", "explained/explanations.csv"),
        ("evaluate", [], "evaluated", "evaluated/predictions.csv"),
    ):
        options = "--model", trained_run, "--out", tmp_path / output_name
        stdout = run_cli(command, tmp_path / "data", *clean_paths, *options).assert_success()
        ood_percentage = f"{4 / (4 + len(clean_paths)):.1%}"
        assert any(
            "out-of-distribution" in line and ood_percentage in line for line in stdout.splitlines()
        ), stdout
        ood_flags = [row["unfamiliar"] for row in read_csv_rows(tmp_path / table_name)]
        assert ood_flags == ["true"] * 4 + ["false"] * len(clean_paths)
    assert read_json(tmp_path / "evaluated/metrics.json")["unfamiliar_share"] == 1
    report_html = (tmp_path / "evaluated/report.html").read_text()
    assert report_html.index("Unfamiliar") < report_html.index("<h2>")
    is_ood = lgffn_jax.load(trained_run).unfamiliar([np.zeros_like(make_patch()), validation_path])
    assert is_ood.tolist() == [True, False]


def test_missing_ood_detector_is_reported_and_added_by_rerunning_training(
    tmp_path, trained_run, patch_directory
):
    run_directory = shutil.copytree(trained_run, tmp_path / "run")
    (run_directory / "model/familiar.safetensors").unlink()
    image_path = save_image(tmp_path / "a.png", make_patch())
    output_path = tmp_path / "predictions.csv"
    result = run_cli("predict", image_path, "--model", run_directory, "--out", output_path)
    assert "(OOD) detector" in result.assert_success()
    assert read_csv_rows(output_path)[0]["unfamiliar"] == ""
    with pytest.raises(lgffn_jax.UserError, match="training command"):
        lgffn_jax.load(run_directory).unfamiliar([make_patch()])
    run_training(patch_directory, run_directory, epochs=6).assert_success()
    assert lgffn_jax.load(run_directory).unfamiliar([np.zeros_like(make_patch())]).all()
