"""Tests the output files of evaluations and comparisons, mostly from simulated predictions."""

import dataclasses
import json
import shlex

import numpy as np
import pandas as pd
import pytest
import sklearn.metrics
from matplotlib.backends.backend_agg import FigureCanvasAgg
from scipy import special

import lgffn_jax
from lgffn_jax.artifacts.metadata import Calibration
from lgffn_jax.config import load_config
from lgffn_jax.data.class_map import build_class_map
from lgffn_jax.inference.explain.explanation import (
    CAPTION_HEIGHT_PIXELS,
    PANEL_GAP_PIXELS,
    PANEL_SIZE_PIXELS,
    Explanation,
    render_explanation,
)
from lgffn_jax.metrics.classification import LabeledPredictions
from lgffn_jax.metrics.curves import compute_class_curves
from lgffn_jax.reports import plotting
from lgffn_jax.reports.evaluation_report import print_evaluation_summary
from lgffn_jax.reports.formatting import build_calibrate_command, format_shift_warning
from lgffn_jax.reports.methods_paragraph import format_methods_paragraph
from lgffn_jax.system.serialization import serialize_dataclass
from lgffn_jax.workflows.evaluation import Evaluation
from lgffn_jax.workflows.evaluation_result import load_evaluation_result, save_evaluation
from tests.support.cli import run_cli
from tests.support.files import read_csv_rows, read_json
from tests.support.images import make_patch
from tests.support.predictions import (
    build_argmax_outcomes,
    simulate_binary_outcomes,
    simulate_ordinal_logits,
)

GRADES = ("none", "low", "high", "cancer")


@pytest.fixture(autouse=True)
def disable_figure_rendering(monkeypatch):
    """Skips rendering, which takes most of the time. The tests of `trained_run` check the files."""
    monkeypatch.setattr(plotting, "save_figures", lambda figures, _: dict.fromkeys(figures, b""))


def build_synthetic_evaluation(labeled_predictions, classes, group_size=0, **metadata_overrides):
    """Builds an evaluation of a fictitious fine-tuning run. `group_size=0` gives no groups."""
    row_indices = range(len(labeled_predictions.labels))
    rows = pd.DataFrame(
        {
            "path": [f"/site/{index}.png" for index in row_indices],
            "group": [f"p{index // group_size:03}" if group_size else "" for index in row_indices],
            "copy_set": row_indices,
            "unfamiliar": False,
        }
    )
    config = json.loads(load_config("finetune").to_json())
    config["train"]["epochs"] = 7
    training_record = {
        "data_source": "home",
        "data_fingerprint": "x",
        "images": 900,
        "device": "cpu",
        "images_per_second": 1,
    }
    default_metadata = {
        **dict.fromkeys(("left_out", "copies_of_seen_images", "resize_any"), 0),
        "unfamiliar_share": 0.5,
        "images_per_second": 1,
        "engine": {"name": "nothing", "precision": "float64"},
        "calibration": serialize_dataclass(Calibration()),
        "data": {"source": "/site", "synthetic": False, "fingerprint": "y", "gashissdb_subset": 0},
        "model": {
            "architecture": config["model"],
            "classes": classes,
            "parameters": 1000,
            "training": config | training_record,
        },
    }
    return Evaluation(
        rows=rows,
        classes=classes,
        labeled_predictions=labeled_predictions,
        metadata=default_metadata | metadata_overrides,
        load_patch=lambda row: ("x.png", make_patch()),
    )


def save_and_read_metrics(evaluation, output_directory):
    """Writes the files of `evaluation`, and returns the contents of metrics.json."""
    output_directory.mkdir(exist_ok=True)
    save_evaluation(evaluation, output_directory)
    return read_json(output_directory / "metrics.json")


@pytest.fixture
def ordinal_evaluation():
    """An evaluation of 160 images of the four `GRADES`, in 40 single-label groups."""
    rng = np.random.default_rng(0)
    labels = np.repeat(range(4), 40)
    group_offsets = rng.normal(0, 0.6, 40).repeat(4)
    logits = simulate_ordinal_logits(rng, labels, 1.2, group_offsets)
    return build_synthetic_evaluation(
        build_argmax_outcomes(labels, logits), GRADES, group_size=4, ordered=True
    )


def test_case_metrics_and_tables_match_predictions_in_class_order(tmp_path, ordinal_evaluation):
    metrics = save_and_read_metrics(ordinal_evaluation, tmp_path)
    rows_by_group = pd.read_csv(tmp_path / "predictions.csv").groupby("group")
    mean_probabilities = rows_by_group[[f"prob_{grade}" for grade in GRADES]].mean()
    case_labels = rows_by_group["label"].first()
    case_predictions = mean_probabilities.idxmax(axis=1).str.removeprefix("prob_")
    kappa = sklearn.metrics.cohen_kappa_score(
        case_labels, case_predictions, labels=GRADES, weights="quadratic"
    )
    balanced_accuracy = sklearn.metrics.balanced_accuracy_score(case_labels, case_predictions)
    assert metrics["cases"]["kappa"] == pytest.approx(kappa)
    assert metrics["cases"]["balanced_accuracy"] == pytest.approx(balanced_accuracy)
    case_rows = read_csv_rows(tmp_path / "cases.csv")
    assert [row["prediction"] for row in case_rows] == list(case_predictions)

    scores = pd.read_csv(tmp_path / "scores.csv").fillna({"class": ""})
    scores = scores.set_index(["level", "class", "metric"])
    kappa_low, kappa_high = metrics["cases"]["intervals"]["kappa"]
    assert list(scores.loc["case", "", "kappa"]) == pytest.approx(
        [40, kappa, kappa_low, kappa_high]
    )
    _, recall, recall_low, recall_high = scores.loc["image", "low", "recall"]
    for filename in ("tables.md", "tables.tex", "report.html"):
        text = (tmp_path / filename).read_text().partition("Overall")[2]
        assert f"{kappa:.3f} ({kappa_low:.3f} to {kappa_high:.3f})" in text
        assert f"{100 * recall:.1f} ({100 * recall_low:.1f} to {100 * recall_high:.1f})" in text
    lines = (tmp_path / "tables.md").read_text().splitlines()
    count_cells = [line.split(" | ")[:3] for line in lines if " | 40 | 10 | " in line]
    assert count_cells == [[f"| {grade}", "40", "10"] for grade in GRADES]
    assert "<details><summary>Show the 40 rows" in (tmp_path / "report.html").read_text()


def test_mixed_label_groups_remove_case_outputs(tmp_path, ordinal_evaluation):
    save_evaluation(ordinal_evaluation, tmp_path)
    assert (tmp_path / "cases.csv").exists()
    mixed_label_rows = ordinal_evaluation.rows.assign(group=list("abcde") * 32)
    evaluation = dataclasses.replace(ordinal_evaluation, rows=mixed_label_rows)
    assert save_and_read_metrics(evaluation, tmp_path)["cases"] is None
    assert not (tmp_path / "cases.csv").exists()
    assert "no case-level metrics" in (tmp_path / "report.html").read_text()


def assert_result_matches_files(result, directory):
    loaded_result = load_evaluation_result(directory)
    assert result.input_directory == loaded_result.input_directory
    # Unlike ==, repr also distinguishes key order and NumPy scalars from Python's.
    assert repr(result.metrics) == repr(loaded_result.metrics)
    assert result._repr_html_() == loaded_result._repr_html_()
    for name in ("predictions", "prediction_rows", "history"):
        pd.testing.assert_frame_equal(
            getattr(result, name), getattr(loaded_result, name), check_exact=True
        )
    np.testing.assert_equal(result.labeled_predictions, loaded_result.labeled_predictions)


@pytest.mark.parametrize(
    "columns",
    [
        {},
        {"group": "", "unfamiliar": None},
        {"group": ["007", "=1+1"] * 80, "copy_set": [0, 0, *range(1, 159)]},
        {"x": range(160), "y": np.int32(0), "width": 32, "height": 32, "resized_anyway": True},
    ],
    ids=["groups", "no_groups_or_ood_flags", "text_ids_and_duplicates", "tiles"],
)
def test_returned_result_equals_loaded_result(tmp_path, ordinal_evaluation, columns):
    ordinal_evaluation.metadata["resize_any"] = "resized_anyway" in columns
    rows = ordinal_evaluation.rows.assign(**columns)
    evaluation = dataclasses.replace(ordinal_evaluation, rows=rows)
    assert_result_matches_files(save_evaluation(evaluation, tmp_path), tmp_path)


def test_evaluate_returns_result_equal_to_its_output_files(tmp_path, trained_run):
    result = lgffn_jax.evaluate(trained_run, trained_run / "split.csv", tmp_path)
    assert_result_matches_files(result, tmp_path)


def test_loading_legacy_result_recomputes_missing_metrics(tmp_path, ordinal_evaluation):
    ordinal_evaluation.metadata.pop("ordered")
    ordinal_evaluation.rows.loc[4, "copy_set"] = 0  # Joins the first two groups in one cluster.
    metrics = save_and_read_metrics(ordinal_evaluation, tmp_path)
    legacy_metrics = read_json(tmp_path / "metrics.json")
    for key in ("cases", "shift", "balanced_accuracy"):
        del legacy_metrics[key]
    del legacy_metrics["intervals"]["balanced_accuracy"]
    (tmp_path / "metrics.json").write_text(json.dumps(legacy_metrics))
    assert json.loads(json.dumps(load_evaluation_result(tmp_path).metrics)) == metrics
    assert metrics["cases"]["units"] == 39
    assert "kappa" not in metrics


def test_shift_warning_and_calibrate_command_precede_notes_and_metrics(tmp_path, capsys):
    labeled_predictions = simulate_binary_outcomes(np.random.default_rng(0), [150, 150], bias=-5)
    flags = ["--model", "my runs/a", "--map", "cancer=Adenocarcinoma+High-grade"]
    evaluation = build_synthetic_evaluation(
        labeled_predictions, ("normal", "cancer"), calibrate_flags=flags
    )
    metrics = save_and_read_metrics(evaluation, tmp_path)
    print_evaluation_summary(metrics, tmp_path)
    false_negative_count = metrics["confusion"][1][0]
    ordered_phrases = (
        f"{false_negative_count} of its 150 images",
        "as normal",
        "calibrate",
        "out-of-distribution",
        "Accuracy",
    )
    report_html = (tmp_path / "report.html").read_text()
    console_output = "".join(capsys.readouterr())
    for text in (report_html, console_output):
        offsets = [text.index(phrase) for phrase in ordered_phrases]
        assert offsets == sorted(offsets)

    _, command = format_shift_warning(metrics)
    *argv, target_sensitivity = shlex.split(command)
    assert argv == ["lgffn", "calibrate", "SAMPLE", *flags, "--sensitivity"]
    false_positive_rates, true_positive_rates, _ = sklearn.metrics.roc_curve(
        labeled_predictions.labels, labeled_predictions.probabilities[:, 1]
    )
    expected_sensitivity = np.minimum(true_positive_rates, 1 - false_positive_rates).max()
    assert float(target_sensitivity) == pytest.approx(expected_sensitivity, abs=0.01)


@pytest.mark.parametrize(
    ("labels", "label_map"),
    [
        (["normal", "low", "high", "cancer"], {}),
        (["normal", "polyp", "cancer"], {"polyp": "low+high"}),
        (["benign", "polyp", "CA", "fat"], {"benign": "normal", "polyp": "rest", "ca": "cancer"}),
        (["normal", "a", "b", "cancer"], {"a": "low+high", "b": "low+high"}),
    ],
    ids=["identity", "summed_classes", "renamed_and_rest", "merged_labels"],
)
def test_multiclass_calibrate_command_targets_shifted_class_one_vs_rest(labels, label_map):
    model_classes = ("normal", "low", "high", "cancer")
    label_map = label_map | {"fat": "ignore"}
    class_map = build_class_map(model_classes, labels, label_map)
    flags = []
    for label, target in label_map.items():
        flags += ["--map", f"{label}={target}"]
    metrics = {
        "classes": class_map.classes,
        "positive_class": None,
        "mapping": class_map.member_names,
        "calibrate_flags": flags,
    }
    for class_name, member_indices in zip(class_map.classes, class_map.member_indices, strict=True):
        command = build_calibrate_command(metrics, class_name, target_recall=0.9)
        _, _, _, *map_flags, target_flag, _ = shlex.split(command)
        command_label_map = dict(value.split("=") for value in map_flags[1::2])
        binary_class_map = build_class_map(model_classes, labels, command_label_map).to_binary()
        target_index = 1 if target_flag == "--sensitivity" else 0
        assert binary_class_map.member_indices[target_index] == member_indices


def test_case_predictions_apply_threshold_to_summed_positive_classes(tmp_path, ordinal_evaluation):
    ordinal_evaluation.metadata["calibration"] |= {"threshold": 0.02, "positive": [2, 3]}
    save_evaluation(ordinal_evaluation, tmp_path)
    cases = pd.read_csv(tmp_path / "cases.csv")
    is_positive = cases["prob_high"] + cases["prob_cancer"] >= 0.02
    assert list(cases["prediction"].isin(GRADES[2:])) == list(is_positive)


def test_compare_aligns_mapped_classes_in_different_order(tmp_path, ordinal_evaluation):
    labels, predictions, probabilities = ordinal_evaluation.labeled_predictions
    permuted_predictions = LabeledPredictions(
        (labels + 1) % 4, (predictions + 1) % 4, np.roll(probabilities, 1, axis=1)
    )
    permuted_evaluation = build_synthetic_evaluation(
        permuted_predictions,
        (GRADES[3], *GRADES[:3]),
        group_size=4,
        mapping={"cancer": ["G3", "G4"]},
    )
    save_and_read_metrics(ordinal_evaluation, tmp_path / "a")
    save_and_read_metrics(permuted_evaluation, tmp_path / "b")
    stdout = run_cli(
        "compare", tmp_path / "a", tmp_path / "b", "--out", tmp_path / "out"
    ).assert_success()
    (mapping_note,) = [line for line in stdout.splitlines() if "cancer = G3 + G4" in line]
    assert "/b: " in mapping_note
    assert "summed" in mapping_note

    (test_row,) = read_csv_rows(tmp_path / "out/tests.csv")
    assert float(test_row["roc_auc_difference"]) == 0
    assert float(test_row["delong_p"]) == 1
    ordinal_row, permuted_row = read_csv_rows(tmp_path / "out/comparison.csv")
    assert ordinal_row["kappa"]
    assert not permuted_row["kappa"]
    assert ordinal_row["case_accuracy"] == permuted_row["case_accuracy"] != permuted_row["accuracy"]

    binary_predictions = simulate_binary_outcomes(np.random.default_rng(0), [80, 80])
    binary_evaluation = build_synthetic_evaluation(binary_predictions, GRADES[::3], group_size=4)
    save_and_read_metrics(binary_evaluation, tmp_path / "c")
    result = run_cli("compare", tmp_path / "a", tmp_path / "c", "--out", tmp_path / "out")
    result.assert_user_error("--map")


def test_slide_level_report_counts_slides_and_loads_no_patches(tmp_path, capsys):
    labeled_predictions = simulate_binary_outcomes(np.random.default_rng(0), [30, 4], distance=1)
    evaluation = build_synthetic_evaluation(labeled_predictions, ("a", "b"), unfamiliar_share=None)
    model_metadata = evaluation.metadata["model"]
    model_metadata["features"] = {"width": 8}
    model_metadata["architecture"] = {**load_config("paper").model, "name": "attention"}
    metrics = save_and_read_metrics(dataclasses.replace(evaluation, load_patch=None), tmp_path)
    print_evaluation_summary(metrics, tmp_path)
    for text in ("".join(capsys.readouterr()), (tmp_path / "tables.md").read_text()):
        assert "4 of the 5 slides" in text
        assert "image" not in text.lower()
    methods_paragraph = (tmp_path / "methods.md").read_text()
    assert "multiple-instance learning" in methods_paragraph
    assert "gated attention" in methods_paragraph
    assert "</b> classified as b" in (tmp_path / "report.html").read_text()


def test_methods_paragraph_states_recorded_settings(tmp_path, ordinal_evaluation, trained_run):
    finetuned_methods = format_methods_paragraph(
        save_and_read_metrics(ordinal_evaluation, tmp_path)
    )
    random_init_methods = (trained_run / "test/methods.md").read_text()
    for phrase in (
        "900 images in 4 classes (home)",
        "7 epochs",
        "stain jitter",
        "160 images in 40 groups from site",
    ):
        assert phrase in finetuned_methods
        assert phrase not in random_init_methods
    jax_version = read_json(trained_run / "config.json")["versions"]["jax"]
    for phrase in ("random weights", "No data augmentation", "6 epochs", f"JAX {jax_version}"):
        assert phrase in random_init_methods
        assert phrase not in finetuned_methods
    for phrase in ("48 images for training", "16 images for validation", "16 images for testing"):
        assert phrase in random_init_methods


def test_methods_paragraph_counts_images_excluded_by_patient(tmp_path, ordinal_evaluation):
    metrics = save_and_read_metrics(ordinal_evaluation, tmp_path)
    assert "their patients" not in format_methods_paragraph(metrics)
    methods = format_methods_paragraph(metrics | {"left_out_by_patient": 37})
    assert "37 images were excluded because their patients" in methods


def test_methods_paragraph_gives_vit_learning_rate_but_no_optimizer_for_probe(
    tmp_path, ordinal_evaluation
):
    metrics = save_and_read_metrics(ordinal_evaluation, tmp_path)
    model_metadata = metrics["model"]
    training = model_metadata["training"]
    vit_architecture = model_metadata["architecture"] | {"name": "vit", "vit": {"depth": 8}}
    model_metadata["architecture"] = vit_architecture
    training["model"] = vit_architecture
    training["train"] |= {"vit_learning_rate": 1e-4, "layer_decay": 0.85}
    vit_methods = format_methods_paragraph(metrics)
    for phrase in ("8 blocks", "ViT learning rate 0.0001", "decay of 0.85", "AdamW", "epoch"):
        assert phrase in vit_methods

    probe_architecture = vit_architecture | {"name": "probe", "encoder": vit_architecture}
    model_metadata["architecture"] = probe_architecture
    training["probe_c"] = 0.01
    probe_methods = format_methods_paragraph(metrics)
    assert "frozen encoder" in probe_methods
    assert "C = 0.01" in probe_methods
    assert "AdamW" not in probe_methods
    assert "epoch" not in probe_methods


@pytest.mark.parametrize(
    ("class_count", "name_prefix"), [(2, "x"), (8, "a class"), (16, "long " * 9)]
)
def test_curve_legend_is_inside_figure_and_outside_axes(class_count, name_prefix):
    labels = np.arange(160) % class_count
    logits = simulate_ordinal_logits(np.random.default_rng(0), labels, 1)
    class_names = [f"{name_prefix}{index}" for index in range(class_count)]
    curves = compute_class_curves(build_argmax_outcomes(labels, logits), class_names)
    for figure in plotting.plot_roc_and_pr_curves(curves).values():
        FigureCanvasAgg(figure).draw()
        legend_bbox = figure.legends[0].get_window_extent()
        assert not legend_bbox.overlaps(figure.axes[0].get_tightbbox())
        assert all(figure.bbox.contains(*corner) for corner in legend_bbox.corners())


def measure_attention_redness(attention_logits, grid_size):
    """Renders an explanation, and returns red minus blue for each pixel of its attention panel.

    It also asserts that the panel's colorbar runs from blue to red.
    """
    attention = special.softmax(attention_logits).reshape(1, grid_size, grid_size)
    explanation = Explanation(
        patch=make_patch(),
        probabilities=np.ones(1),
        prediction="a",
        target="a",
        grad_cam={"local": np.zeros((3, 3))},
        attention={"global_to_local": attention},
        is_ood=False,
        classes=("a",),
    )
    # The attention panel follows the patch and the Grad-CAM panel.
    left = 2 * PANEL_SIZE_PIXELS + 3 * PANEL_GAP_PIXELS
    top = PANEL_GAP_PIXELS + CAPTION_HEIGHT_PIXELS
    pixels = np.asarray(render_explanation(explanation), int)[top:, left : left + PANEL_SIZE_PIXELS]
    redness = pixels[..., 0] - pixels[..., 2]
    colorbar_redness = redness[PANEL_SIZE_PIXELS + 5]
    assert colorbar_redness[0] < -20
    assert colorbar_redness[-1] > 20
    return redness[:PANEL_SIZE_PIXELS]


@pytest.mark.parametrize("grid_size", [2, 8, 12])
def test_attention_heatmap_is_colored_only_where_nonuniform(grid_size):
    uniform_redness = measure_attention_redness(np.zeros(grid_size**2), grid_size)
    assert np.abs(uniform_redness).max() <= 2
    peaked_redness = measure_attention_redness(3 * np.eye(grid_size**2)[0], grid_size)
    assert peaked_redness[0, 0] > 20
    assert peaked_redness[-1, -1] < 0
