"""Tests training on slide-level labels (`--config slides`), with synthetic features and slides."""

import shutil

import h5py
import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

import lgffn_jax
from lgffn_jax.data.bags import BagDataLoader, BagStore, load_bag_summary
from lgffn_jax.slides.cohort import load_cohort_manifest
from tests.support.cli import run_cli
from tests.support.files import read_csv_rows, read_test_metrics, write_csv_rows
from tests.support.images import make_patch
from tests.support.synthetic_slides import BACKGROUND_COLOR, write_pyramidal_tiff

FEATURE_DIM = 24
LESION_TILE_COUNT = 6
LABEL_COLUMN_FLAG = "--config.data.label_column=Nodal status"


def make_bag(seed, is_tumor, feature_dim=FEATURE_DIM):
    """Makes a slide's tile features. In a tumor, the first `LESION_TILE_COUNT` tiles are shifted.

    The mean is 20, so that training succeeds only if it standardizes the features.
    """
    rng = np.random.default_rng(seed)
    features = rng.normal(20, 1, (rng.integers(20, 60), feature_dim))
    features[:LESION_TILE_COUNT, :8] += 2 * is_tumor
    return features


def write_h5(path, features, dataset_name="features", dtype="f4", **attributes):
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset(dataset_name, data=features, dtype=dtype).attrs.update(attributes)
    return path


def write_cohort(directory, slide_count, first_index=0):
    """Writes feature files in two tools' layouts, and returns the path of their clinical table.

    Each patient has two slides. The table's last row has neither a label nor a file.
    """
    records = []
    for index in range(first_index, first_index + slide_count):
        patient_index = index // 2
        is_tumor = patient_index % 2
        dataset_name, dtype = ("feats", "f2") if index % 2 else ("features", "f4")
        write_h5(
            directory / f"h5_files/S{index}.h5", make_bag(index, is_tumor), dataset_name, dtype
        )
        label = "tumour" if is_tumor else "normal"
        records.append(
            {"slide_id": f"S{index}", "case_id": f"P{patient_index}", "Nodal status": label}
        )
    records.append({"slide_id": "never scanned", "case_id": "P999", "Nodal status": ""})
    return write_csv_rows(
        directory / "clinical.csv", [record | {"age": "61"} for record in records]
    )


def write_slide(path, seed, is_tumor):
    pixels = np.full((256, 256, 3), BACKGROUND_COLOR, np.uint8)
    pixels[64:192, 64:192] = make_patch(2 * seed + is_tumor, 128)
    return write_pyramidal_tiff(path, pixels)


def run_mil_training(data_path, workdir, *flags, command=()):
    return run_cli(
        *command, "--config=slides", f"--config.data.path={data_path}", "--workdir", workdir, *flags
    )


@pytest.fixture(scope="module")
def mil_run(build_once):
    """The run directory of the default config on 50 third-party feature files. Read-only."""

    def train_on_cohort(directory):
        table_path = write_cohort(directory, 50)
        run_mil_training(table_path, directory / "run", LABEL_COLUMN_FLAG).assert_success()

    return build_once("slide_labels_cohort", train_on_cohort) / "run"


@pytest.mark.slow
def test_training_on_clinical_table_splits_by_patient(mil_run, tmp_path):
    split_rows = read_csv_rows(mil_run / "split.csv")
    assert len(split_rows) == 50
    assert len({(row["group"], row["split"]) for row in split_rows}) == 25
    test_paths = [row["path"] for row in split_rows if row["split"] == "test"]
    assert [row["path"] for row in read_csv_rows(mil_run / "test/predictions.csv")] == test_paths
    notes = read_test_metrics(mil_run)["notes"]
    assert any("1 of 51 rows" in note and "no Nodal status" in note for note in notes)
    assert str(mil_run.parent) not in (mil_run / "model/model.json").read_text()
    run_copy = shutil.copytree(mil_run, tmp_path / "run")
    result = run_mil_training(mil_run.parent / "clinical.csv", run_copy, LABEL_COLUMN_FLAG)
    assert "finished already" in result.assert_success()


@pytest.mark.slow
def test_default_config_classifies_slides_and_localizes_lesions_from_50_labels(mil_run):
    model = lgffn_jax.load(mil_run)
    labels = np.arange(40) % 2
    bags = [make_bag(1000 + index, label) for index, label in enumerate(labels)]
    probabilities = model.predict(bags)
    assert roc_auc_score(labels, probabilities[:, 1]) > 0.93
    prediction = model.weigh(bags[1])
    log_odds = np.log(probabilities[1, 1] / probabilities[1, 0])
    assert prediction.attention @ prediction.evidence[:, 1] == pytest.approx(log_odds, abs=1e-4)
    is_lesion = np.arange(len(bags[1])) < LESION_TILE_COUNT
    assert roc_auc_score(is_lesion, prediction.evidence[:, 1]) > 0.85


@pytest.mark.slow
def test_evaluation_at_external_site_excludes_calibration_slides(mil_run, tmp_path):
    run_copy = shutil.copytree(mil_run, tmp_path / "run")
    calibration_table = write_cohort(tmp_path / "a", 20, first_index=100)
    evaluation_table = write_cohort(tmp_path / "b", 16, first_index=116)
    run_cli(
        "calibrate", calibration_table, "--model", run_copy, "--sensitivity=0.9"
    ).assert_success()
    shutil.move(tmp_path / "b/h5_files", tmp_path / "moved")
    result = lgffn_jax.evaluate(run_copy, evaluation_table, slides_in=tmp_path / "moved")
    assert (result.metrics["count"], result.metrics["left_out"]) == (12, 4)
    model = lgffn_jax.load(run_copy)
    probabilities = model.predict(list(result.predictions["path"]))
    np.testing.assert_allclose(probabilities[:, 1], result.predictions["prob_tumour"], atol=1e-5)
    assert model.metadata.calibration.threshold is not None


@pytest.mark.slow
def test_mil_model_rejects_incompatible_inputs_and_patch_level_commands(mil_run, tmp_path):
    model = lgffn_jax.load(mil_run)
    with pytest.raises(lgffn_jax.UserError, match="no encoder"):
        model.predict(write_pyramidal_tiff(tmp_path / "a.tif", make_patch(0, 128)))
    with pytest.raises(lgffn_jax.UserError, match=r"from uni.*expects.*unnamed encoder"):
        model.predict(write_h5(tmp_path / "a.h5", make_bag(0, 0), encoder="uni"))
    with pytest.raises(lgffn_jax.UserError, match="at least one tile"):
        model.weigh(np.zeros((0, FEATURE_DIM)))
    for argv in (["predict", tmp_path], ["explain", tmp_path], ["export"]):
        result = run_cli(*argv, "--model", mil_run, "--out", tmp_path / "out/a.onnx")
        result.assert_user_error("MIL", "patch-level model")


@pytest.mark.slow
def test_cross_validation_tests_each_slide_once(tmp_path):
    table_path = write_cohort(tmp_path, 20)
    flags = LABEL_COLUMN_FLAG, "--folds=2", "--config.train.epochs=1", "--models=max"
    run_mil_training(table_path, tmp_path / "study", *flags, command=["study"]).assert_success()
    seed_directory = tmp_path / "study/max/seed0"
    pooled_rows = read_csv_rows(seed_directory / "test/predictions.csv")
    assert len(pooled_rows) == len({row["path"] for row in pooled_rows}) == 20
    groups_by_fold = [
        {row["group"] for row in read_csv_rows(seed_directory / f"fold{fold}/test/predictions.csv")}
        for fold in range(2)
    ]
    assert not set.intersection(*groups_by_fold)
    assert (tmp_path / "study/comparison/comparison.html").exists()
    run_mil_training(
        table_path, tmp_path / "rejected", "--models=mean,resnet18", command=["study"]
    ).assert_user_error("resnet18")


def test_all_invalid_feature_files_are_listed_before_training(tmp_path):
    table_path = write_cohort(tmp_path, 14)
    directory = tmp_path / "h5_files"
    write_h5(directory / "S0.h5", np.zeros((0, FEATURE_DIM)))
    write_h5(directory / "S1.h5", np.r_[make_bag(1, 0), np.full((1, FEATURE_DIM), np.nan)])
    write_h5(directory / "S2.h5", make_bag(2, 1, feature_dim=16))
    write_h5(directory / "S3.h5", make_bag(3, 1), encoder="conch")
    write_h5(directory / "S4.h5", make_bag(4, 0), tile_size_um=256.0)
    (directory / "S5.h5").write_text("truncated")
    (directory / "S6.h5").rename(directory / "S6.pt")
    write_h5(directory / "S7.h5", 1e30 * make_bag(7, 1))
    write_h5(directory / "S8.h5", 0 * make_bag(8, 0))
    with h5py.File(directory / "S9.h5", "w") as file:
        file.create_dataset("features", (2**26, 8), "f4")
    result = run_mil_training(table_path, tmp_path / "run", LABEL_COLUMN_FLAG)
    error_lines = result.assert_user_error("10 files").splitlines()
    expected_phrases = (
        *("no rows", "NaN", "16 values", "conch", "256 µm", "corrupt", "pickle"),
        *("over the limit", "only zeros", "never written"),
    )
    for index, phrase in enumerate(expected_phrases):
        assert any(f"S{index}." in line and phrase in line for line in error_lines), phrase
    assert not (tmp_path / "run").exists()


def test_missing_label_column_and_missing_or_ambiguous_files_are_rejected(tmp_path):
    table_path = write_cohort(tmp_path, 8)
    run_mil_training(table_path, tmp_path / "run").assert_user_error(
        "no column label", "data.label_column", "Nodal status"
    )
    (tmp_path / "h5_files/S0.h5").unlink()
    write_h5(tmp_path / "duplicates/S1.h5", make_bag(1, 0))
    run_mil_training(table_path, tmp_path / "run", LABEL_COLUMN_FLAG).assert_user_error(
        "row 2: no slide named S0", "row 3: S1", "duplicates/S1.h5"
    )


@pytest.mark.parametrize(
    ("config_name", "override"),
    [("slides", "augment.flips=true"), ("slides", "model.views=8"), ("paper", "data.tile_mpp=1")],
)
def test_config_key_without_effect_on_model_is_rejected(tmp_path, config_name, override):
    argv = "--config", config_name, f"--config.data.path={tmp_path}", f"--config.{override}"
    key = override.partition("=")[0]
    run_cli(*argv, "--workdir", tmp_path / "run").assert_user_error(key, "at its default")


def test_class_directories_can_mix_slides_and_feature_files(tmp_path):
    for name in ("normal/a.h5", "normal/a.pt", "tumour/b.svs", "tumour/b.svs.h5", "tumour/c.png"):
        write_h5(tmp_path / name, make_bag(0, 0))
    rows = load_cohort_manifest(tmp_path).rows
    assert [path.rpartition("/")[2] for path in rows["path"]] == ["a.h5", "b.svs", "c.png"]
    assert list(rows["label"]) == ["normal", "tumour", "tumour"]


def test_batches_contain_complete_bags_in_precompiled_shapes(tmp_path):
    tile_counts = [3, 130, 128, 700, 40, 2000, 9]
    indices = np.arange(len(tile_counts))
    feature_paths = [
        write_h5(tmp_path / f"{count}.h5", np.full((count, 2), count), dtype="f2")
        for count in tile_counts
    ]
    bags = BagStore([load_bag_summary(path) for path in feature_paths])
    loaders = [
        BagDataLoader(
            bags.read_batch, indices, indices, indices, 2, 0, host, 2, tile_counts=bags.tile_counts
        )
        for host in range(2)
    ]
    compiled_shapes = {batch.inputs.features.shape for batch in loaders[0].iter_example_batches()}
    actual_tile_counts = []
    for shards in zip(*(loader.iter_validation_batches() for loader in loaders), strict=True):
        (shape,) = {shard.inputs.features.shape for shard in shards}
        assert shape in compiled_shapes
        for (features, tile_mask), (label,) in shards:
            assert (features[tile_mask] == tile_mask.sum()).all()
            if label >= 0:  # A negative label marks padding.
                actual_tile_counts.append(tile_mask.sum())
    assert actual_tile_counts == tile_counts


@pytest.mark.slow
def test_training_embeds_slides_and_saved_model_includes_encoder(tmp_path, scaled_model):
    encoder_directory = shutil.copytree(scaled_model, tmp_path / "encoder")
    slide_paths = [
        write_slide(tmp_path / f"in/{index}.tif", index, index % 2) for index in range(10)
    ]
    lgffn_jax.embed(slide_paths[:3], tmp_path / "features", model=encoder_directory)
    blank_path = write_pyramidal_tiff(
        tmp_path / "in/blank.tif", np.full((256, 256, 3), BACKGROUND_COLOR, np.uint8)
    )
    corrupt_path = tmp_path / "in/corrupt.svs"
    corrupt_path.write_text("truncated")
    feature_paths = sorted(tmp_path.glob("features/*.h5"))
    valid_paths = [*feature_paths[:2], *slide_paths[2:]]
    records = [
        {"path": path, "label": index % 2}
        for index, path in enumerate([*valid_paths, blank_path, corrupt_path])
    ]
    table_path = write_csv_rows(tmp_path / "cohort.csv", records)
    run_directory = tmp_path / "run"

    result = run_mil_training(table_path, run_directory, "--config.data.tile_mpp=1")
    result.assert_user_error("16 µm", "32 µm", "never mixed")
    # No flag names the encoder, since the feature files identify it.
    stdout = run_mil_training(table_path, run_directory, "--config.train.epochs=1").assert_success()
    assert " 2.tif: finished already" in stdout
    split_rows = read_csv_rows(run_directory / "split.csv")
    assert {row["path"] for row in split_rows} == set(map(str, valid_paths))
    notes = " ".join(read_test_metrics(run_directory)["notes"])
    assert "blank.tif: no tissue" in notes
    assert "corrupt.svs" in notes

    shutil.rmtree(encoder_directory)
    model = lgffn_jax.load(shutil.copytree(run_directory / "model", tmp_path / "shared"))
    expected = model.predict(feature_paths[0])
    np.testing.assert_allclose(model.predict(slide_paths[0]), expected, atol=1e-6)
    with pytest.raises(lgffn_jax.UserError, match="no tissue"):
        model.predict(blank_path)
    slide_table = lgffn_jax.score_slide(model, slide_paths[0]).slides
    assert slide_table["prob_1"].item() == pytest.approx(expected[0, 1], abs=1e-4)
