"""Tests image formats, sizes, scales and directory layouts as inputs to the commands."""

import re
import shutil

import numpy as np
import pytest
import tifffile
from PIL import ExifTags, Image

import lgffn_jax
from lgffn_jax.data.classes import resolve_classes
from lgffn_jax.data.image_cache import ImageCache
from lgffn_jax.data.manifest import build_manifest
from lgffn_jax.data.sources.factory import load_manifest
from lgffn_jax.imaging.decoding import decode_image, resize_image
from tests.support.cli import run_cli, run_training
from tests.support.files import read_csv_rows, read_json, read_test_metrics, write_csv_rows
from tests.support.images import (
    IMAGE_SIZE,
    make_patch,
    save_image,
    write_16_bit_png,
    write_patch_dataset,
)


def convert_to_16_bit(pixels):
    """Scales 8-bit values to the full 16-bit range."""
    return np.asarray(pixels).astype(np.uint16) * 257


@pytest.fixture(scope="module")
def model(trained_run):
    return lgffn_jax.load(trained_run, "float32")


def test_lossless_formats_give_identical_predictions(tmp_path, trained_run):
    pixels = make_patch()
    for name in ("a.png", "b.PNG", "c.tif", "d.bmp"):
        save_image(tmp_path / name, pixels)
    save_image(tmp_path / "lzw.tiff", pixels, compression="tiff_lzw")
    save_image(tmp_path / "lossless.webp", pixels, lossless=True)
    for name in ("opaque.png", "opaque.tif"):
        save_image(tmp_path / name, Image.fromarray(pixels).convert("RGBA"))
    pixels_16_bit = convert_to_16_bit(pixels)
    tifffile.imwrite(tmp_path / "16_bit.tif", pixels_16_bit, photometric="rgb")
    tifffile.imwrite(
        tmp_path / "planes.tif",
        pixels.transpose(2, 0, 1),
        photometric="rgb",
        planarconfig="separate",
    )
    tifffile.imwrite(
        tmp_path / "16-bit planes.tif",
        pixels_16_bit.transpose(2, 0, 1),
        photometric="rgb",
        planarconfig="separate",
        compression="zlib",
    )
    write_16_bit_png(tmp_path / "16_bit.png", pixels_16_bit)
    run_cli(
        "predict", tmp_path, "--model", trained_run, "--out", tmp_path / "out.csv"
    ).assert_success()
    predictions = read_csv_rows(tmp_path / "out.csv")
    assert len(predictions) == 12
    assert len({row["prob_Abnormal"] for row in predictions}) == 1


def test_color_modes_and_exif_orientation_are_read_as_displayed(tmp_path, model):
    image = Image.fromarray(make_patch())
    gray = image.convert("L")
    palette = image.quantize(64)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # Rotate 90 degrees clockwise for display.
    unrotated = Image.open(save_image(tmp_path / "no_exif.jpg", image))
    cases = [
        (save_image(tmp_path / "palette.png", palette), palette),
        (save_image(tmp_path / "gray.png", gray), gray),
        (save_image(tmp_path / "gray16.png", convert_to_16_bit(gray)), gray),
        (save_image(tmp_path / "gray16.tif", convert_to_16_bit(gray)), gray),
        (save_image(tmp_path / "cmyk.tif", image.convert("CMYK")), image),
        (save_image(tmp_path / "rotated.jpg", image, exif=exif), unrotated.rotate(-90)),
    ]
    actual = model.predict([path for path, _ in cases])
    displayed_images = np.stack([np.asarray(displayed.convert("RGB")) for _, displayed in cases])
    np.testing.assert_array_equal(actual, model.predict(displayed_images))


def test_transparent_pixels_are_composited_on_white(tmp_path, model):
    rgba = np.dstack([make_patch(), np.full((IMAGE_SIZE, IMAGE_SIZE), 255, np.uint8)])
    rgba[:10] = 0
    composited = make_patch()
    composited[:10] = 255
    expected = model.predict(composited[None])
    np.testing.assert_array_equal(model.predict([save_image(tmp_path / "a.png", rgba)]), expected)
    np.testing.assert_array_equal(model.predict([Image.fromarray(rgba)]), expected)


def write_invalid_images(directory):
    """Adds files that must be rejected to a synthetic class directory, and returns their names."""
    stack = np.full((6, IMAGE_SIZE, IMAGE_SIZE), 200, np.uint8)
    pixels_12_bit = make_patch().astype(np.uint16) * 16
    tifffile.imwrite(directory / "six_pages.tif", stack, photometric="minisblack")
    tifffile.imwrite(
        directory / "six_channels.tif",
        stack.transpose(1, 2, 0),
        photometric="rgb",
        extrasamples=[0, 0, 0],
    )
    tifffile.imwrite(
        directory / "six_planes.tif", stack, photometric="minisblack", planarconfig="separate"
    )
    planes_16_bit = convert_to_16_bit(make_patch().transpose(2, 0, 1))
    tifffile.imwrite(
        directory / "planes_16_bit.tif", planes_16_bit, photometric="rgb", planarconfig="separate"
    )
    tifffile.imwrite(directory / "floats.tif", np.ones((IMAGE_SIZE, IMAGE_SIZE), np.float32))
    tifffile.imwrite(directory / "twelve.tif", pixels_12_bit, photometric="rgb")
    tifffile.imwrite(
        directory / "twelve_lzw.tif", pixels_12_bit, photometric="rgb", compression="zlib"
    )
    write_16_bit_png(directory / "twelve.png", pixels_12_bit)
    save_image(directory / "twelve_gray.png", pixels_12_bit[..., 0].copy())
    for name in ("truncated.png", "truncated.jpg", "truncated.tif"):
        content = save_image(directory / name, make_patch()).read_bytes()
        (directory / name).write_bytes(content[: len(content) * 3 // 4])
    (directory / "empty.png").touch()
    (directory / "text.jpg").write_text("not an image")
    (directory / "dangling.png").symlink_to("nowhere")
    save_image(directory / "oversized.png", make_patch(image_size=2 * IMAGE_SIZE))
    return [path.name for path in directory.iterdir() if not path.name.startswith("synthetic")]


def test_invalid_images_are_listed_before_training_and_predict_scores_valid_ones(
    tmp_path, trained_run
):
    data = write_patch_dataset(tmp_path / "data", 10)
    invalid_names = write_invalid_images(data / "Normal")
    assert len(invalid_names) == 16
    run_training(data, tmp_path / "run").assert_user_error(
        *invalid_names, "12- or 14-bit", "6 channels", "an empty file"
    )
    assert not (tmp_path / "run").exists()
    run_cli(
        "evaluate", data, "--model", trained_run, "--out", tmp_path / "scores"
    ).assert_user_error(*invalid_names)
    run_cli(
        "predict", data, "--model", trained_run, "--out", tmp_path / "out.csv"
    ).assert_user_error(*invalid_names)
    assert len(read_csv_rows(tmp_path / "out.csv")) == 20


@pytest.mark.slow
def test_discovery_skips_non_images_and_supports_subdirectories_symlinks_and_unicode(tmp_path):
    data = write_patch_dataset(tmp_path / "my data.v2", 10)
    (data / "Abnormal").rename(data / "опухоль 腫瘍.1")
    for name in (".DS_Store", "README.md", "Normal/Thumbs.db", "Normal/._x.png", "docs/README.txt"):
        (data / name).parent.mkdir(exist_ok=True)
        (data / name).write_bytes(b"\0")
    for name in (".ipynb_checkpoints/a.png", "__MACOSX/Normal/a.png", "Normal/.hidden/a.png"):
        save_image(data / name, make_patch())
    save_image(data / "Normal/case 1/région.2.x.png", make_patch(1))
    save_image(tmp_path / "elsewhere/a.png", make_patch(2))
    (data / "Normal/linked").symlink_to(tmp_path / "elsewhere")
    (data / "Normal/link.png").symlink_to(save_image(tmp_path / "b.png", make_patch(3)))
    (data / "Normal/loop").symlink_to(data)
    run_training(data, tmp_path / "run").assert_success()
    assert read_test_metrics(tmp_path / "run")["classes"] == ["Normal", "опухоль 腫瘍.1"]
    assert len(read_csv_rows(tmp_path / "run/split.csv")) == 23


@pytest.mark.slow
def test_mixed_sizes_are_counted_and_resized_identically_in_training_and_inference(tmp_path):
    data = write_patch_dataset(tmp_path / "data", 10, image_size=28)
    larger_path = save_image(data / "Normal/a larger one.png", make_patch(image_size=40)[:36])
    stdout = run_training(data, tmp_path / "run", "--config.data.mpp=0.5").assert_success()
    assert re.search(r"28 x 28 px at 0\.5 µm per pixel \(1 .*other size.* 32 px", stdout)
    assert read_json(tmp_path / "run/model/model.json")["patch_microns"] == 14
    manifest = load_manifest(str(data))
    cached_batch = ImageCache(manifest, None, False, 32).read_batch(
        np.flatnonzero(manifest.rows["path"] == str(larger_path))
    )
    np.testing.assert_array_equal(cached_batch[0], resize_image(decode_image(larger_path), 32))
    model = lgffn_jax.load(tmp_path / "run")
    np.testing.assert_array_equal(model.predict([larger_path]), model.predict(cached_batch))


@pytest.mark.parametrize(
    ("image_size", "is_accepted"), [(21, False), (22, True), (48, True), (49, False)]
)
def test_size_far_from_training_size_requires_resize_any(
    tmp_path, trained_run, model, image_size, is_accepted
):
    patch = make_patch(image_size=image_size)
    path = save_image(tmp_path / "a.png", patch)
    argv = "predict", path, "--model", trained_run, "--out", tmp_path / "out.csv"
    if is_accepted:
        run_cli(*argv).assert_success()
        return
    run_cli(*argv).assert_user_error("a.png", "slide", "--resize-any")
    run_cli(*argv, "--resize-any").assert_success()
    with pytest.raises(lgffn_jax.UserError, match="resize_any=True"):
        model.predict(patch[None])


def test_segmentation_masks_are_excluded_and_counted(tmp_path, trained_run):
    # A mask keyword that is in every path, as "label" is here, must be ignored.
    data = write_patch_dataset(tmp_path / "labelled", 10)
    mask = 255 * (make_patch()[..., 0] < 150).astype("u1")
    for path in list(data.glob("Normal/*")):
        save_image(path.with_name(f"{path.stem}_mask.png"), mask // 255)
    for path in list(data.glob("Abnormal/*")):
        save_image(
            data / "Abnormal/label" / path.with_suffix(".jpg").name, mask.repeat(8, 0).repeat(8, 1)
        )
        (data / "Abnormal/image").mkdir(exist_ok=True)
        path.rename(data / "Abnormal/image" / path.name)
    # Tissue is retained, even with mask keywords in its name.
    save_image(data / "Normal/unmasked_label_roi.png", make_patch(7))
    manifest = load_manifest(str(data))
    assert len(manifest.rows) == 21
    assert "20 segmentation masks" in manifest.notes[0]
    stdout = run_cli(
        "predict", data, "--model", trained_run, "--out", tmp_path / "p.csv"
    ).assert_success()
    assert "20 segmentation masks" in stdout
    assert [row["path"] for row in read_csv_rows(tmp_path / "p.csv")] == list(manifest.rows["path"])


def write_tiff_with_mpp(path, pixels, mpp, metadata_format="tags"):
    """Writes a TIFF that stores `mpp` in resolution tags, ImageJ metadata or OME metadata."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options_by_format = {
        "tags": {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"},
        "imagej": {"imagej": True, "resolution": (1 / mpp,) * 2, "metadata": {"unit": "micron"}},
        "ome": {"ome": True, "metadata": {"PhysicalSizeX": mpp, "PhysicalSizeY": mpp}},
    }
    tifffile.imwrite(path, pixels, photometric="rgb", **options_by_format[metadata_format])
    return path


@pytest.fixture(scope="module")
def run_with_mpp(build_once, tmp_path_factory):
    """A run that infers 0.5 µm per pixel from TIFF tags. One of its patches is at 1. Read-only."""

    def train_model(workdir):
        data = tmp_path_factory.mktemp("tagged")
        for seed in range(20):
            label = "Abnormal" if seed % 2 else "Normal"
            mpp = 1 if seed == 0 else 0.5
            write_tiff_with_mpp(data / label / f"{seed}.tif", make_patch(seed), mpp)
        stdout = run_training(data, workdir).assert_success()
        assert "at 0.5 µm per pixel" in stdout
        assert "1 images at other scales" in stdout

    return build_once("run_with_mpp", train_model)


@pytest.mark.parametrize("mpp_source", ["tags", "imagej", "ome", "manifest", "flag"])
@pytest.mark.slow
def test_different_mpp_is_rescaled_to_model_mpp_or_rejected(tmp_path, run_with_mpp, mpp_source):
    output_path = tmp_path / "p.csv"

    def run_predict(pixels, mpp, *extra_flags):
        if mpp_source == "flag":
            input_path = save_image(tmp_path / "a.png", pixels)
            extra_flags += (f"--mpp={mpp}",)
        elif mpp_source == "manifest":
            image_path = save_image(tmp_path / "a.png", pixels)
            input_path = write_csv_rows(tmp_path / "list.csv", [{"path": image_path, "mpp": mpp}])
        else:
            input_path = write_tiff_with_mpp(tmp_path / "a.tif", pixels, mpp, mpp_source)
        flags = "--model", run_with_mpp, "--precision=float32", "--out", output_path
        return run_cli("predict", input_path, *flags, *extra_flags)

    model = lgffn_jax.load(run_with_mpp, "float32")
    for pixels, mpp, expected_crop in (
        (make_patch(), 1, make_patch()[8:24, 8:24]),
        (make_patch(image_size=64), 0.25, make_patch(image_size=64)),
        (make_patch(), 0.46, make_patch()),
    ):
        run_predict(pixels, mpp).assert_success()
        actual = float(read_csv_rows(output_path)[0]["prob_Abnormal"])
        expected = model.predict([resize_image(expected_crop, IMAGE_SIZE)])[0, 1]
        assert actual == pytest.approx(expected)
        assert model.predict([pixels], mpp=mpp)[0, 1] == expected
    run_predict(make_patch(), 0.25).assert_user_error("at 0.25", "at 0.5")
    run_predict(make_patch(), 0.25, "--resize-any").assert_success()
    assert read_csv_rows(output_path)[0]["resized_anyway"] == "true"


@pytest.mark.slow
def test_evaluate_records_force_resized_image_count(tmp_path, run_with_mpp):
    data = write_patch_dataset(tmp_path / "data", 3, seed=40)
    argv = "evaluate", data, "--model", run_with_mpp, "--out", tmp_path / "out", "--mpp=0.25"
    run_cli(*argv).assert_user_error("at 0.25", "at 0.5")
    stdout = run_cli(*argv, "--resize-any").assert_success()
    assert re.search(r"\b6 images .*size or scale.*resized", stdout)
    metrics = read_json(tmp_path / "out/metrics.json")
    assert (metrics["resize_any"], metrics["resized_anyway"]) == (True, 6)


def test_labels_are_matched_to_model_classes_by_name(tmp_path, trained_run):
    def run_evaluate(output_name):
        return run_cli(
            "evaluate", tmp_path / "data", "--model", trained_run, "--out", tmp_path / output_name
        )

    data = write_patch_dataset(tmp_path / "data", 6, seed=1)
    run_evaluate("original").assert_success()
    (data / "Abnormal").rename(data / "abnormal")  # It now sorts last.
    (data / "Normal").rename(data / "NORMAL")
    run_evaluate("recased").assert_success()
    expected = read_json(tmp_path / "original/metrics.json")
    actual = read_json(tmp_path / "recased/metrics.json")
    assert actual["confusion"] == expected["confusion"]
    assert actual["roc_auc"] == expected["roc_auc"]

    shutil.rmtree(data / "NORMAL")
    assert "no images of Normal" in run_evaluate("single_class").assert_success()
    actual = read_json(tmp_path / "single_class/metrics.json")
    assert actual["recall"] == expected["recall"]
    assert (actual["specificity"], actual["roc_auc"]) == (None, None)
    (data / "abnormal").rename(data / "tumour")
    run_evaluate("unknown").assert_user_error("tumour", "Normal, Abnormal")


def test_untrainable_dataset_is_rejected_with_class_counts(tmp_path):
    data = tmp_path / "data"
    workdir = tmp_path / "run"
    run_training(data, workdir).assert_user_error(data, "doesn't exist")
    data.mkdir()
    run_training(data, workdir).assert_user_error("no images")
    write_patch_dataset(data, 10)
    run_training(data / "Normal", workdir).assert_user_error("no class directory")
    (data / "Other").mkdir()
    run_training(data, workdir).assert_user_error("Normal 10", "Other 0")
    for name in ("Other", "Normal"):
        shutil.rmtree(data / name)
    run_training(data, workdir).assert_user_error("Abnormal 10")
    run_training(write_patch_dataset(tmp_path / "two", 1), workdir).assert_user_error("too few")
    presplit_data = tmp_path / "presplit"
    for seed, split in enumerate(("train", "val", "test")):
        write_patch_dataset(presplit_data / split, 4, seed)
    shutil.rmtree(presplit_data / "train/Normal")
    run_training(presplit_data, workdir).assert_user_error(
        "Training", "no images of Normal", "Abnormal 4, Normal 0"
    )
    assert not workdir.exists()


@pytest.mark.parametrize(("image_count", "batch_size"), [(7, 4), (3, 8)])
@pytest.mark.slow
def test_each_image_is_scored_once_and_partial_batch_trains(tmp_path, image_count, batch_size):
    data = tmp_path / "data"
    workdir = tmp_path / "run"
    write_patch_dataset(data / "Train", 2)
    for index in range(image_count):
        for split in ("valid", "test"):
            save_image(data / split / "Normal" / f"{index}.png", make_patch(100 + index))
    stdout = run_training(data, workdir, f"--config.train.batch_size={batch_size}").assert_success()
    assert re.search("val split .*no images of Abnormal", stdout)
    metrics = read_test_metrics(workdir)
    predictions = read_csv_rows(workdir / "test/predictions.csv")
    assert metrics["count"] == len({row["path"] for row in predictions}) == image_count
    assert metrics["roc_auc"] is None
    # The validation and test images are the same, so the losses differ if padding is counted.
    expected_loss = np.mean([-np.log(float(row["prob_Normal"])) for row in predictions])
    actual_loss = float(read_csv_rows(workdir / "history.csv")[0]["val_loss"])
    assert actual_loss == pytest.approx(expected_loss, abs=1e-5)


@pytest.mark.slow
def test_missing_validation_split_is_drawn_from_training_split(tmp_path):
    write_patch_dataset(tmp_path / "data/train", 10)
    write_patch_dataset(tmp_path / "data/test", 3, seed=1)
    stdout = run_training(tmp_path / "data", tmp_path / "run").assert_success()
    assert re.search(r"from the training images.*: val\.", stdout)
    splits = [row["split"] for row in read_csv_rows(tmp_path / "run/split.csv")]
    assert [splits.count(name) for name in ("train", "val", "test")] == [16, 4, 6]


@pytest.mark.slow
def test_image_cache_is_invalidated_when_files_change(tmp_path):
    data = write_patch_dataset(tmp_path / "data", 10)
    fingerprints = set()
    image_path = data / "Normal/first.bmp"

    def overwrite_preserving_size_and_mtime():
        backup_path = shutil.copy2(image_path, tmp_path / "backup")
        shutil.copystat(backup_path, save_image(image_path, make_patch(2)))

    changes = [
        lambda: save_image(image_path, make_patch(1)),
        overwrite_preserving_size_and_mtime,
        lambda: save_image(data / "Normal/added.png", make_patch(3)),
        lambda: image_path.rename(data / "Abnormal/first.bmp"),
    ]
    for index, apply_change in enumerate(changes):
        apply_change()
        manifest = load_manifest(str(data))
        cached_batch = ImageCache(manifest, None, False, 32).read_batch(
            np.arange(len(manifest.rows))
        )
        np.testing.assert_array_equal(
            cached_batch, [decode_image(path) for path in manifest.rows["path"]]
        )
        if index < 2:
            run_training(data, tmp_path / f"{index}").assert_success()
            fingerprints.add(read_json(tmp_path / f"{index}/config.json")["data_fingerprint"])
    assert len(fingerprints) == 2


def test_whole_slide_is_rejected_before_decoding(tmp_path, trained_run):
    (tmp_path / "case.svs").write_bytes(b"II*\0")
    write_16_bit_png(tmp_path / "huge.png", make_patch(), header_image_size=60_000)
    for name in ("case.svs", "huge.png"):
        flags = "--model", trained_run, "--out", tmp_path / "out.csv", "--resize-any"
        run_cli("predict", tmp_path / name, *flags).assert_user_error(name, "slide")
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize(
    ("class_names", "expected_positive"),
    [
        (("Abnormal", "Normal"), "Abnormal"),
        (("benign", "malignant"), "malignant"),
        (("0", "1"), "1"),
        (("1_cancer", "2_healthy"), "1_cancer"),
        (("non-tumor", "tumor"), "tumor"),
        (("MSI", "MSS"), None),
        (("benign", "normal"), None),
    ],
)
def test_positive_class_is_inferred_from_names_not_order(class_names, expected_positive):
    manifest = build_manifest([(f"/{name}", name, "", "") for name in class_names], "data")
    if expected_positive:
        assert resolve_classes(manifest, None)[1] == expected_positive
    else:
        with pytest.raises(lgffn_jax.UserError, match=r"data\.positive_class"):
            resolve_classes(manifest, None)
    assert resolve_classes(manifest, class_names[0].upper()) == class_names[::-1]
