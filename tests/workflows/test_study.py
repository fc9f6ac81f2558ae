"""Tests `lgffn study` and `lgffn compare`."""

import shutil

import numpy as np
import pytest

from lgffn_jax.system.tables import DisplayTable, format_latex_table, format_markdown_table
from lgffn_jax.workflows.run_study import build_variant_overrides
from tests.support.cli import build_train_argv, run_cli
from tests.support.files import read_csv_rows, read_json, read_test_metrics
from tests.support.images import write_patch_dataset


def run_study(data_path, workdir, *flags):
    return run_cli("study", *build_train_argv(data_path, workdir, *flags))


@pytest.mark.slow
def test_study_trains_models_and_seeds_on_one_split_and_compares_them(tmp_path, patch_directory):
    flags = "--models", "lgffn,no_fusion", "--seeds", "0,1"
    run_study(patch_directory, tmp_path, *flags).assert_success()
    runs = sorted(tmp_path.glob("*/seed?"))
    assert len(runs) == 4
    assert len({(run / "split.csv").read_text() for run in runs}) == 1

    output_directory = tmp_path / "comparison"
    reference_row, ablation_row = read_csv_rows(output_directory / "comparison.csv")
    reference_aucs = [read_test_metrics(run)["roc_auc"] for run in runs[:2]]
    ablation_aucs = [read_test_metrics(run)["roc_auc"] for run in runs[2:]]
    assert float(reference_row["roc_auc"]) == pytest.approx(np.mean(reference_aucs))
    assert float(reference_row["roc_auc_sd"]) == pytest.approx(np.std(reference_aucs, ddof=1))
    assert int(reference_row["parameters"]) > int(ablation_row["parameters"])
    paired_test_rows = read_csv_rows(output_directory / "tests.csv")
    for row, ablation_auc, reference_auc in zip(
        paired_test_rows, ablation_aucs, reference_aucs, strict=True
    ):
        auc_difference = float(row["roc_auc_difference"].lstrip("'"))
        assert auc_difference == pytest.approx(ablation_auc - reference_auc)
        p_value = float(row["delong_p"])
        assert p_value <= float(row["delong_p_holm"]) <= 2 * p_value
    for extension in ("html", "md", "tex"):
        report = (output_directory / f"comparison.{extension}").read_text()
        assert "fusion=none" in report
        assert f"{100 * np.mean(reference_aucs):.2f}" in report
        assert "paper" not in report  # The paper's results are quoted only for GasHisSDB.
    figure_filenames = {path.name for path in output_directory.glob("figures/*")}
    assert figure_filenames == {"roc.png", "roc.pdf", "pr.png", "pr.pdf"}

    shutil.rmtree(runs[3])
    stdout = run_study(patch_directory, tmp_path, *flags).assert_success()
    assert (stdout.count("finished already"), stdout.count("Epoch")) == (3, 1)
    result = run_cli("compare", *runs, "--reference", runs[2], "--out", output_directory)
    assert "against lgffn (widths=(8,), fusion=none)" in result.assert_success()


@pytest.mark.slow
def test_cross_validation_pools_one_prediction_per_image(tmp_path, patch_directory):
    flags = "--folds=3", r"--config.data.group_pattern=(\d)\.png"
    run_study(patch_directory, tmp_path, *flags).assert_success()
    seed_directory = tmp_path / "lgffn/seed0"
    pooled_rows = read_csv_rows(seed_directory / "test/predictions.csv")
    fold_rows = []
    for fold in range(3):
        fold_rows += read_csv_rows(seed_directory / f"fold{fold}/test/predictions.csv")
    assert pooled_rows == sorted(fold_rows, key=lambda row: row["path"])
    assert [row["path"] for row in pooled_rows] == sorted(map(str, patch_directory.rglob("*.png")))
    metrics = read_test_metrics(seed_directory)
    assert (metrics["count"], metrics["groups"], metrics["pooled_folds"]) == (80, 10, 3)

    run_cli("review", tmp_path, "--out", tmp_path / "review").assert_success()
    review_rows = read_csv_rows(tmp_path / "review/labels.csv")
    actual = {row["path"]: float(row["prob_Normal"]) for row in review_rows}
    expected = {row["path"]: float(row["prob_Normal"]) for row in pooled_rows}
    assert actual == pytest.approx(expected)


def test_study_validates_all_runs_before_training(tmp_path, patch_directory):
    run_study(patch_directory, tmp_path, "--models=lgffn,resnet").assert_user_error("Did you mean")
    run_study(patch_directory, tmp_path, "--seeds=0,x").assert_user_error("seed must be", "'x'")
    # The default models include AlexNet, for which 32 px patches are too small.
    result = run_cli(
        "study", "--config=paper", f"--config.data.path={patch_directory}", "--workdir", tmp_path
    )
    result.assert_user_error("alexnet", "64 px")
    assert not list(tmp_path.iterdir())


def test_ablation_uses_the_architecture_that_it_is_compared_with():
    for configured_model, models, expected in (
        ("lgffn_slim", ["lgffn_slim", "no_fusion"], "lgffn_slim"),
        ("lgffn", ["no_fusion", "lgffn_stock"], "lgffn_stock"),
        ("lgffn_slim", ["resnet18", "no_fusion"], "lgffn_slim"),
        ("resnet18", ["no_fusion"], "lgffn"),
    ):
        overrides = build_variant_overrides(configured_model, models)
        assert overrides["no_fusion"]["model.name"] == expected


def test_compare_rejects_different_test_sets_and_directories_without_metrics(tmp_path, trained_run):
    data_directory = write_patch_dataset(tmp_path / "data", 8, seed=9)
    evaluation_directory = tmp_path / "evaluation"
    argv = "evaluate", data_directory, "--model", trained_run, "--out", evaluation_directory
    run_cli(*argv).assert_success()
    image_count = read_json(evaluation_directory / "metrics.json")["count"]
    assert image_count == read_test_metrics(trained_run)["count"]
    result = run_cli("compare", trained_run, evaluation_directory, "--out", tmp_path / "out")
    result.assert_user_error("test sets", evaluation_directory)
    result = run_cli("compare", trained_run, data_directory, "--out", tmp_path / "out")
    result.assert_user_error("no metrics.json", data_directory)


def test_latex_and_markdown_tables_escape_special_characters():
    table = DisplayTable(("Model",), [("a_b & 5% \\x|<i>",)])
    expected_latex_row = r"a\_b \& 5\% \textbackslash{}x\textbar{}\textless{}i\textgreater{} \\"
    assert expected_latex_row in format_latex_table(table)
    assert r"| a_b \& 5% \\x\|\<i\> |" in format_markdown_table(table)
