"""Tests validation at an external site, whose labels and stains differ from the training data."""

import dataclasses
import re
import shlex
import shutil

import numpy as np
import pytest
import safetensors.numpy
from sklearn.metrics import brier_score_loss, confusion_matrix, f1_score, roc_auc_score

import lgffn_jax
from lgffn_jax.artifacts.metadata import WEIGHTS_FILENAME, load_metadata
from lgffn_jax.imaging.decoding import decode_image
from lgffn_jax.imaging.stain_normalization import fit_stains
from tests.support.annotation_files import write_mosaic_slide, write_qupath_annotations
from tests.support.cli import run_cli, run_training
from tests.support.files import read_csv_rows, read_json, read_test_metrics
from tests.support.images import make_patch, save_image, write_patch_dataset

GRADES = "Normal", "Low-grade", "High-grade", "Adenocarcinoma"
CANCER_GRADES = GRADES[2:]


@pytest.fixture(scope="module")
def colon_run(build_once, trained_run, patch_directory):
    """A copy of `trained_run` with each class split in two, and stain normalization. Read-only."""

    def write_run(run_directory):
        shutil.copytree(trained_run, run_directory, ignore=shutil.ignore_patterns("checkpoints"))
        model_directory = run_directory / "model"
        weights = safetensors.numpy.load_file(model_directory / WEIGHTS_FILENAME)
        rng = np.random.default_rng(0)
        head_keys = [key for key in weights if re.search(r"(^|\W)linear\W", key)]
        for key in head_keys:
            repeated = weights[key].repeat(2, -1)
            weights[key] = repeated * rng.uniform(0.8, 1.2, repeated.shape).astype(np.float32)
        safetensors.numpy.save_file(weights, model_directory / WEIGHTS_FILENAME)
        stain_fit = fit_stains("reinhard", map(decode_image, patch_directory.glob("*/*.png")))
        metadata = dataclasses.replace(
            load_metadata(model_directory), classes=GRADES, reference_stain_fit=stain_fit
        )
        metadata.save(model_directory)

    return build_once("colon", write_run)


def write_external_site(directory):
    """Writes synthetic patches with less hematoxylin, under warmer illumination."""
    for seed in range(72):
        patient = seed % 24
        label = "cancer" if seed % 2 else "benign"
        pixels = (255 * (make_patch(3000 + seed) / 255) ** [0.6, 0.9, 1.3]).astype(np.uint8)
        split = "val" if patient < 8 else "test"
        save_image(directory / split / label / f"P{patient:02}_{seed}.png", pixels)
    return directory


def read_csv_column(path, column):
    return np.array([row[column] for row in read_csv_rows(path)], object)


def get_grade_probabilities(row):
    return [float(row[f"prob_{grade}"]) for grade in GRADES]


def test_documented_validation_commands_write_tables_that_match_sklearn(
    tmp_path, colon_run, monkeypatch, request
):
    markdown = (request.config.rootpath / "docs/validation.md").read_text()
    monkeypatch.chdir(tmp_path)
    shutil.copytree(colon_run, "runs/colon")
    site_directory = write_external_site(tmp_path / "site_b")
    script = "".join(re.findall(r"```sh\n(.*?)```", markdown, re.DOTALL)).replace("\\\n", "")
    for program, *argv in map(shlex.split, script.splitlines()):
        if program == "lgffn":
            run_cli(*argv).assert_success()
        else:
            assert (program, argv[0]) == ("cp", "-r")
            shutil.copytree(*argv[1:])
    documented_paths = re.findall(r"`(results/\S+)`", markdown)
    assert len(documented_paths) > 5
    assert [path for path in documented_paths if not (tmp_path / path).exists()] == []
    assert "cancer" in (tmp_path / "results/calibrated/tables.md").read_text()

    # `predict` writes the probabilities of the grades, whose sums must give the same metrics.
    calibrated_threshold = load_metadata(tmp_path / "runs/colon/site_b").calibration.threshold
    for model_name, result_name, threshold in (
        ("model", "as_trained", 0.5),
        ("site_b", "calibrated", calibrated_threshold),
    ):
        csv_path = tmp_path / f"{result_name}.csv"
        lgffn_jax.predict(
            f"runs/colon/{model_name}", site_directory / "test", csv_path, precision="float32"
        )
        labels = np.array(["cancer" in path for path in read_csv_column(csv_path, "path")])
        scores = sum(
            read_csv_column(csv_path, f"prob_{grade}").astype(float) for grade in CANCER_GRADES
        )
        predictions = scores >= threshold
        metrics = read_json(tmp_path / "results" / result_name / "metrics.json")
        assert (metrics["classes"], metrics["stain"]) == (["benign", "cancer"], "Reinhard")
        assert metrics["confusion"] == confusion_matrix(labels, predictions).tolist()
        assert metrics["f1"] == pytest.approx(f1_score(labels, predictions))
        assert metrics["roc_auc"] == pytest.approx(roc_auc_score(labels, scores))
        assert metrics["brier"] == pytest.approx(brier_score_loss(labels, scores), abs=1e-6)

    # From here on, `csv_path` and `predictions` are those of the calibrated model.
    expected_answers = np.where(predictions, "cancer", "benign")
    assert list(read_csv_column(csv_path, "answer")) == list(expected_answers)
    predicted_grades = read_csv_column(csv_path, "prediction")
    assert list(np.isin(predicted_grades, CANCER_GRADES)) == list(predictions)

    # The site's stain fit is stored, so a single image scores as it does among the others.
    model = lgffn_jax.load("runs/colon/site_b", "float32")
    first_row = read_csv_rows(csv_path)[0]
    expected = get_grade_probabilities(first_row)
    np.testing.assert_allclose(model.predict(first_row["path"])[0], expected, atol=1e-5)
    lgffn_jax.explain(model, first_row["path"], "explained")
    (explanation_row,) = read_csv_rows(tmp_path / "explained/explanations.csv")
    np.testing.assert_allclose(get_grade_probabilities(explanation_row), expected, atol=1e-4)
    assert model.decide(model.predict(site_directory / "val/cancer")).count("Normal") <= 0.1 * 12
    result = run_cli("export", "--model", model.directory, "--out", "model.onnx")
    result.assert_user_error("stain normalization")
    flags = "--map=cancer=Adenocarcinoma", "--map=benign=rest", "--out=results/other"
    stdout = run_cli(
        "evaluate", site_directory, "--model", model.directory, *flags
    ).assert_success()
    assert "threshold isn't used" in stdout


def test_stain_adaptation_requires_enough_out_of_distribution_patches(
    tmp_path, colon_run, patch_directory
):
    site_directory = write_external_site(tmp_path / "site_b")
    model = lgffn_jax.load(colon_run, "float32")
    result = run_cli("evaluate", site_directory, "--model", colon_run, "--out", tmp_path / "out")
    result.assert_user_error("--map benign=")
    site_paths = sorted(site_directory.glob("*/*/*.png"))
    assert "already match" in model.at_site(patch_directory / "Abnormal").site.note
    assert "needs 20 patches" in model.at_site(site_paths[:19]).site.note
    adapted_model = model.at_site(site_paths[::-1])
    assert adapted_model.site == model.at_site(site_directory).site
    assert adapted_model.inference_plan is model.inference_plan
    np.testing.assert_allclose(
        adapted_model.predict(site_paths[:1]), model.predict(site_paths)[:1], atol=1e-6
    )

    training_images = [decode_image(path) for path in patch_directory.glob("*/*.png")]
    site_images = [decode_image(path) for path in site_paths]
    normalized_images = [adapted_model.normalize_stains(image) for image in site_images]

    def compute_mean_color_error(images):
        return np.abs(np.mean(images, (0, 1, 2)) - np.mean(training_images, (0, 1, 2))).max()

    assert compute_mean_color_error(normalized_images) < compute_mean_color_error(site_images) / 2

    class_directory = shutil.copytree(site_directory / "test/benign", tmp_path / "Normal")
    flags = "--model", colon_run, "--out", tmp_path / "a.csv", "--precision=float32"
    stdout = run_cli("predict", class_directory, *flags).assert_success()
    assert "all of one class" in " ".join(stdout.split())


@pytest.mark.slow
def test_model_stores_merged_classes_and_reference_stain_fit(tmp_path):
    data_directory = write_patch_dataset(tmp_path / "data", 12, seed=3)
    for index, path in enumerate(sorted(data_directory.glob("Abnormal/*"))):
        label = "high" if index % 2 else "low"
        save_image(data_directory / label / path.name, decode_image(path))
    save_image(data_directory / "Debris/a.png", make_patch())
    shutil.rmtree(data_directory / "Abnormal")
    run_directory = tmp_path / "run"
    stdout = run_training(
        data_directory,
        run_directory,
        "--config.data.merge_classes=any=low+high",
        "--config.data.leave_out_classes=debris",
        "--config.data.class_order=any,Normal",
        "--config.model.stain_normalisation=reinhard",
    ).assert_success()
    assert "Excluded: Debris 1." in stdout
    metadata = load_metadata(run_directory / "model")
    assert metadata.classes == ("any", "Normal")
    training_paths = [
        row["path"] for row in read_csv_rows(run_directory / "split.csv") if row["split"] == "train"
    ]
    assert metadata.reference_stain_fit == fit_stains("reinhard", map(decode_image, training_paths))

    # Evaluating on the original labels needs no --map.
    metrics = lgffn_jax.evaluate(run_directory, data_directory).metrics
    assert metrics["confusion"] == read_test_metrics(run_directory)["confusion"]
    assert metrics["stain"] is None
    assert any("Excluded" in note and "Debris 1." in note for note in metrics["notes"])


def test_slide_gets_stain_fit_and_annotations_map_to_class_sums(tmp_path, colon_run):
    site_directory = write_external_site(tmp_path / "site_b")
    paths_by_label = {
        label: sorted(site_directory.glob(f"test/{label}/*")) for label in ("benign", "cancer")
    }
    slide_path = tmp_path / "s.tif"
    annotations, source_patches = write_mosaic_slide(slide_path, paths_by_label, 0.5)
    model = lgffn_jax.load(colon_run, "float32")
    scored = lgffn_jax.score_slide(model, slide_path, model_mpp=0.5)
    assert "Reinhard" in scored.slides["message"][0]
    tiles = scored.tiles
    patch_paths = [source_patches[x, y][1] for x, y in zip(tiles["x"], tiles["y"], strict=True)]
    probabilities = tiles[[f"prob_{grade}" for grade in GRADES]].to_numpy()
    np.testing.assert_allclose(probabilities, model.predict(patch_paths), atol=1e-4)

    label_map = {"cancer": CANCER_GRADES, "benign": "rest"}
    annotation_path = write_qupath_annotations(tmp_path / "annotations/s", annotations)
    result = lgffn_jax.evaluate(
        model, slide_path, annotations=annotation_path, rename=label_map, model_mpp=0.5
    )
    assert list(result.metrics["dice"]) == list(paths_by_label)
    assert result.metrics["stain"] == "Reinhard"
    expected_tiles = tiles.assign(expected=probabilities[:, 2:].sum(1))
    merged = result.predictions.merge(expected_tiles, on=["x", "y"])
    assert len(merged) == len(source_patches)
    np.testing.assert_allclose(merged["prob_cancer"], merged["expected"], atol=1e-4)
