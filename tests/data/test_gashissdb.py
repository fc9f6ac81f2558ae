"""Tests downloading and reading GasHisSDB, with a small archive and a mock figshare server."""

import shutil
import signal
import threading
import time
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from lgffn_jax.data.sources import gashissdb
from lgffn_jax.data.sources.factory import load_manifest
from lgffn_jax.imaging.decoding import decode_image
from lgffn_jax.system import download, rar
from lgffn_jax.system.errors import UserError
from tests.support.cli import run_cli, run_training
from tests.support.files import read_csv_rows, read_test_metrics
from tests.support.images import make_patch, save_image
from tools.mock_figshare import serve_mock_figshare
from tools.smoke_test.archive import iter_rar_blocks

CLASS_COUNTS = {"Abnormal": 11, "Normal": 16}
SMALL_SUBSET_FLAGS = "--config.data.subset=80", "--config.data.image_size=32"


def build_rar(members, claimed_size=None):
    """Builds a RAR archive from {name: content}. `claimed_size` overrides the headers' sizes."""
    return b"".join(iter_rar_blocks(members.items(), claimed_size))


def read_test_class_counts(workdir):
    return [sum(row) for row in read_test_metrics(workdir)["confusion"]]


@pytest.fixture(scope="module")
def extracted_directory(tmp_path_factory):
    """GasHisSDB's layout with two subsets, in which all Normal patches are identical and blank."""
    root = tmp_path_factory.mktemp("download") / "GasHisSDB"
    for subset_name, image_size in (("80", 80), ("120x120", 120)):
        for label, count in CLASS_COUNTS.items():
            for index in range(count):
                if label == "Abnormal":
                    pixels = make_patch(index, image_size)
                else:
                    pixels = np.full((image_size, image_size, 3), 250, np.uint8)
                save_image(root / subset_name / label / f"{label}-{index + 1:05}.png", pixels)
    (root / "README.md").write_text("About")
    (root / "80/Normal/._Normal-00001.png").write_bytes(b"\0")
    return root


@pytest.fixture(scope="module")
def archive_bytes(extracted_directory):
    paths = sorted(path for path in extracted_directory.rglob("*") if path.is_file())
    return build_rar(
        {str(path.relative_to(extracted_directory.parent)): path.read_bytes() for path in paths}
    )


@pytest.fixture
def server(archive_bytes, monkeypatch, tmp_path):
    """A mock figshare server that serves `archive_bytes`, with an empty download cache."""
    (tmp_path / "served.rar").write_bytes(archive_bytes)
    with serve_mock_figshare(tmp_path / "served.rar") as mock_server:
        for name, value in {
            **mock_server.environment,
            "LGFFN_CACHE": str(tmp_path / "cache"),
        }.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setattr(download, "RETRY_POLICY", download.RETRY_POLICY.new(backoff_factor=0))
        monkeypatch.setattr(gashissdb, "ARCHIVE_BYTES", len(archive_bytes))
        for subset in (80, 120):
            monkeypatch.setitem(gashissdb.CLASS_COUNTS_BY_SUBSET, subset, CLASS_COUNTS)
        yield mock_server


@pytest.mark.slow
def test_paper_config_announces_download_resumes_it_and_trains(tmp_path, server):
    server.link_errors = ["cut", *[503] * 8]
    failed_result = run_training(None, tmp_path / "run", *SMALL_SUBSET_FLAGS)
    failed_result.assert_user_error("HTTP 503", "same command resumes")
    assert "4 GB" in failed_result.stdout
    run_training(None, tmp_path / "run", *SMALL_SUBSET_FLAGS).assert_success()
    assert server.range_start_offsets[0] == 0 < server.range_start_offsets[1]
    # In the paper's protocol, duplicates are split like any other images.
    assert read_test_class_counts(tmp_path / "run") == [3, 2]
    assert (
        "finished already"
        in run_training(None, tmp_path / "run", *SMALL_SUBSET_FLAGS).assert_success()
    )
    assert len(server.range_start_offsets) == 2


def test_corrupt_download_or_wrong_class_counts_are_rejected(
    tmp_path, server, archive_bytes, monkeypatch
):
    corrupt_bytes = bytearray(archive_bytes)
    corrupt_bytes[archive_bytes.rindex(b"IDAT") + 20] ^= 1  # In the last PNG's pixel data.
    server.archive_path.write_bytes(corrupt_bytes)
    run_training(None, tmp_path / "run", *SMALL_SUBSET_FLAGS).assert_user_error(
        "corrupt", "downloads it again"
    )
    server.archive_path.write_bytes(archive_bytes)
    monkeypatch.setitem(gashissdb.CLASS_COUNTS_BY_SUBSET, 80, {"Abnormal": 12, "Normal": 16})
    run_training(None, tmp_path / "run", *SMALL_SUBSET_FLAGS).assert_user_error(
        "Abnormal 11", "Abnormal 12"
    )


def test_disk_space_for_download_extraction_and_decoding_is_checked_first(
    server, archive_bytes, monkeypatch
):
    pixel_count = 27 * 80 * 80
    extracted_bytes = pixel_count * 2
    decoded_bytes = pixel_count * 3
    required_bytes = len(archive_bytes) + extracted_bytes + decoded_bytes
    disk_usage = types.SimpleNamespace(free=required_bytes - 1)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk_usage)
    with pytest.raises(UserError, match=r"disk space.*LGFFN_CACHE"):
        gashissdb.read_gashissdb(None, 80)
    disk_usage.free += 1
    assert not server.link_expiry_times
    server.link_errors = ["cut", 404]
    with pytest.raises(UserError, match="HTTP 404"):
        gashissdb.read_gashissdb(None, 80)
    # The third that is already downloaded needs no additional space.
    disk_usage.free -= len(archive_bytes) // 3
    assert len(gashissdb.read_gashissdb(None, 80).rows) == 27


def test_concurrent_reads_of_two_subsets_share_one_download(server):
    server.link_errors = ["cut"] * 3
    with ThreadPoolExecutor() as executor:
        manifests = executor.map(lambda subset: gashissdb.read_gashissdb(None, subset), (80, 120))
        assert [len(manifest.rows) for manifest in manifests] == [27, 27]
    assert server.range_start_offsets == sorted(set(server.range_start_offsets))


def test_sigint_during_unrar_callback_stops_extraction(tmp_path, monkeypatch, request):
    class InterruptingBuffer(rar.io.BytesIO):
        def write(self, chunk):
            if chunk == b"first":
                signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
            time.sleep(0.05)
            return super().write(chunk)

    monkeypatch.setattr(rar, "io", types.SimpleNamespace(BytesIO=InterruptingBuffer))
    members = {"0": b"other", "1": b"first", **dict.fromkeys(map(str, range(2, 100)), b"other")}
    (tmp_path / "a.rar").write_bytes(build_rar(members))
    # Restore the default handler, since a shell's background job inherits an ignored SIGINT.
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous_handler))
    with pytest.raises(KeyboardInterrupt):
        rar.extract_archive(tmp_path / "a.rar", tmp_path / "out", Path)
    extracted_members = {path.name: path.read_bytes() for path in (tmp_path / "out").iterdir()}
    assert extracted_members.items() < members.items()


def test_archive_and_each_directory_level_give_same_manifest(
    tmp_path, extracted_directory, archive_bytes
):
    (tmp_path / "GasHisSDB.rar").write_bytes(archive_bytes)
    sources = (
        tmp_path / "GasHisSDB.rar",
        extracted_directory.parent,
        extracted_directory,
        extracted_directory / "120x120",
    )
    manifests = [load_manifest(str(source), 120) for source in sources]
    assert {manifest.gashissdb_subset for manifest in manifests} == {120}
    distinct_contents = {
        tuple((row.label, decode_image(row.path).tobytes()) for row in manifest.rows.itertuples())
        for manifest in manifests
    }
    assert [len(labeled_images) for labeled_images in distinct_contents] == [27]
    run_training(extracted_directory, tmp_path / "run").assert_user_error(
        "no 160 px subset", "80, 120"
    )


def test_unsafe_oversized_or_corrupt_archive_extracts_nothing(tmp_path, monkeypatch, archive_bytes):
    monkeypatch.setenv("LGFFN_CACHE", str(tmp_path / "a/b/c"))
    valid_name = "GasHisSDB\\80\\Normal\\a.png"
    oversized_members = {
        f"{valid_name}{index}": b"x"
        for index in range(rar.MAX_EXTRACTED_BYTES // rar.MAX_MEMBER_BYTES + 1)
    }
    for content, phrase in (
        (
            build_rar({valid_name: b"x", "..\\..\\..\\80\\Normal\\escaped.png": b"x"}),
            "points outside",
        ),
        (build_rar(oversized_members, claimed_size=rar.MAX_MEMBER_BYTES), "limit of 32 GB"),
        (archive_bytes[: len(archive_bytes) // 2], "corrupt"),
        (b"<html>", "not a RAR"),
    ):
        (tmp_path / "data.rar").write_bytes(content)
        run_training(
            tmp_path / "data.rar", tmp_path / "run", *SMALL_SUBSET_FLAGS
        ).assert_user_error(phrase)
    assert not list(tmp_path.rglob("*.png"))


@pytest.mark.slow
def test_tfds_builder_matches_training_split_and_prepared_dataset_trains(
    tmp_path, extracted_directory, monkeypatch
):
    from lgffn_jax.data.tfds_builder import GasHisSDB

    monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path / "tfds"))
    source = shutil.copytree(extracted_directory, tmp_path / "GasHisSDB")
    run_training("tfds:gashissdb", tmp_path / "run").assert_user_error(
        "No prepared TFDS", "gashissdb"
    )
    builder = GasHisSDB(source, subset=80)
    builder.download_and_prepare()
    run_training(source, tmp_path / "run", *SMALL_SUBSET_FLAGS).assert_success()
    split_rows = read_csv_rows(tmp_path / "run/split.csv")
    for tfds_split, split in (("train", "train"), ("validation", "val"), ("test", "test")):
        actual = {
            (
                example["file_name"].decode(),
                gashissdb.CLASSES[example["label"]],
                example["image"].tobytes(),
            )
            for example in builder.as_dataset(tfds_split).as_numpy_iterator()
        }
        expected = {
            (Path(row["path"]).name, row["label"], decode_image(row["path"]).tobytes())
            for row in split_rows
            if row["split"] == split
        }
        assert actual == expected

    run_training("gashissdb", tmp_path / "by name", "--config.data.image_size=32").assert_success()
    assert read_test_class_counts(tmp_path / "by name") == [3, 2]
    save_image(source / "80/Normal/Normal-00001.png", make_patch(99, 80))
    assert not GasHisSDB(source, subset=80).is_prepared()


@pytest.mark.slow
def test_comparison_includes_paper_metrics_for_160_px_subset(tmp_path):
    for label, first_seed in (("Abnormal", 0), ("Normal", 10)):
        for index in range(10):
            save_image(
                tmp_path / "GasHisSDB/160" / label / f"{index}.png", make_patch(first_seed + index)
            )
    stdout = run_training(tmp_path / "GasHisSDB", tmp_path / "run").assert_success()
    assert "aren't comparable" in stdout
    run_cli("compare", tmp_path / "run", "--out", tmp_path / "out").assert_success()
    accuracy_by_model = {
        row["model"]: row["accuracy"] for row in read_csv_rows(tmp_path / "out/comparison.csv")
    }
    assert accuracy_by_model["LGFFN-GHI (the paper's figures)"] == "0.96814"
