"""Tests initializing a network from published weights or from an lgffn_jax model."""

import hashlib
import http.server
import os
import re
import shutil
import socket
import threading
from pathlib import Path

import huggingface_hub.constants
import jax
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx

from lgffn_jax.artifacts.hub import SAFETENSORS_FILENAME, resolve_pretrained_source
from lgffn_jax.artifacts.pretrained import load_pretrained_source, load_pretrained_weights
from lgffn_jax.inference.engines.jax_engine import compute_reference_logits
from lgffn_jax.models.architecture import IMAGENET_PREPROCESSING, Architecture
from lgffn_jax.models.base import flatten_state
from lgffn_jax.models.registry import build_model
from lgffn_jax.system.errors import UserError
from oracle import cases, timm_weights
from tests.support.cli import run_cli, run_in_subprocess, run_training
from tests.support.files import read_csv_rows, read_test_metrics, write_csv_rows
from tests.support.images import write_patch_dataset

STORED_MODEL = Path(__file__).parents[1] / "stored/format_1/run/model"
PIXELS = cases.make_batch(timm_weights.IMAGE_SIZE, 0)[0]
SINGLE_STAGE_FLAGS = "--config.model.name=resnet18_stock", "--config.model.widths=64"


@pytest.fixture(scope="module")
def weight_paths(build_once):
    """Safetensors files of seeded weights in timm's layout, by model name. Read-only."""

    def write_weight_files(directory):
        directory.mkdir(parents=True, exist_ok=True)
        for model_name in timm_weights.TIMM_NAMES:
            shapes = timm_weights.load_recording(model_name)["shapes"]
            weights = timm_weights.make_seeded_weights(shapes)
            safetensors.numpy.save_file(weights, directory / f"{model_name}.safetensors")

    return {path.stem: path for path in build_once("timm_weights", write_weight_files).iterdir()}


def build_pretrained_network(architecture, source_paths, classes=("a", "b")):
    """Returns a network initialized from `source_paths`, and its `TensorLoadRecord`s."""
    network = build_model(architecture, len(classes))
    sources = [load_pretrained_source(path) for path in source_paths]
    return network, load_pretrained_weights(network, architecture, classes, sources)


@pytest.mark.parametrize("model_name", timm_weights.TIMM_NAMES)
def test_imported_weights_reproduce_recorded_timm_logits(weight_paths, model_name):
    expected = np.array(timm_weights.load_recording(model_name)["logits"])
    network = timm_weights.load_timm_network(model_name, weight_paths[model_name])
    actual = compute_reference_logits(network, PIXELS)
    assert np.abs(actual - expected).max() < 1e-4 * max(1, np.abs(expected).max())


def test_fusion_of_pretrained_branches_is_initialized_to_identity(weight_paths):
    branch_model_names = "resnet18_stock", "pvt_v2_b1"
    network, records = build_pretrained_network(
        Architecture("lgffn_stock"), [weight_paths[name] for name in branch_model_names]
    )
    missing_keys = [record.network_key for record in records if record.status == "missing"]
    assert missing_keys
    assert all("linear" in key or "fuse_blocks" in key for key in missing_keys)

    @nnx.jit
    def compute_features(model, pixels):
        return model.forward_features(IMAGENET_PREPROCESSING(pixels))

    fused_features = compute_features(network, PIXELS)
    for model_name in branch_model_names:
        branch_network = timm_weights.load_timm_network(model_name, weight_paths[model_name])
        ((branch_name, expected),) = compute_features(branch_network, PIXELS).items()
        np.testing.assert_allclose(fused_features[branch_name], expected, rtol=1e-4, atol=1e-4)


def test_paper_resnet18_skips_weights_of_strided_blocks(weight_paths):
    """The paper's ResNet18 has transition layers in place of timm's strided blocks."""
    _, records = build_pretrained_network(
        Architecture("resnet18"), [weight_paths["resnet18_stock"]]
    )
    loaded_blocks = {
        ".".join(record.source_key.split(".")[:2])
        for record in records
        if record.status == "loaded" and record.source_key.startswith("layer")
    }
    assert loaded_blocks == {"layer1.0", "layer1.1", "layer2.1", "layer3.1", "layer4.1"}


@pytest.mark.slow
def test_run_records_every_tensor_and_resumes_without_pretrained_source(
    tmp_path, patch_directory, weight_paths
):
    source_path = shutil.copy(weight_paths["resnet18_stock"], tmp_path / "patient.safetensors")
    run_directory = tmp_path / "run"
    flags = *SINGLE_STAGE_FLAGS, f"--config.model.pretrained={source_path}"
    stdout = run_training(patch_directory, run_directory, *flags).assert_success()
    assert "25 loaded, 97 skipped, 2 missing" in stdout

    tensor_rows = read_csv_rows(run_directory / "start/tensors.csv")
    trained_weights = safetensors.numpy.load_file(run_directory / "model/weights.safetensors")
    source_weights = safetensors.numpy.load_file(source_path)
    assert {row["source"] for row in tensor_rows} - {""} == set(source_weights)
    assert {row["network"] for row in tensor_rows} - {""} == set(trained_weights)
    stem_kernel = source_weights["conv1.weight"].transpose(2, 3, 1, 0)
    assert np.abs(trained_weights["stages.0.downsample.conv.kernel"] - stem_kernel).max() < 0.02
    # model.json gets shared, and a local path may identify a patient.
    assert str(tmp_path) not in (run_directory / "model/model.json").read_text()

    source_path.unlink()
    stdout = run_training(patch_directory, run_directory, *flags, epochs=2).assert_success()
    assert "Resuming" in stdout


def test_invalid_pretrained_source_is_rejected_before_data_is_read(tmp_path, weight_paths):
    def train_from_source(source, *flags):
        return run_training(
            tmp_path / "absent", tmp_path / "run", f"--config.model.pretrained={source}", *flags
        )

    (tmp_path / "weights.pth").write_bytes(b"\x80\x04pickle")
    train_from_source(tmp_path / "weights.pth").assert_user_error("weights.pth", "safetensors")
    for missing_path in ("patients/mine.safetensors", "tests/mistyped"):
        train_from_source(missing_path).assert_user_error(missing_path, "doesn't exist")
    train_from_source(weight_paths["resnet18_stock"]).assert_user_error(
        "don't fit", "pretrained=None"
    )
    train_from_source(weight_paths["resnet50"], *SINGLE_STAGE_FLAGS).assert_user_error("don't fit")
    assert not (tmp_path / "run").exists()


def test_head_of_lgffn_jax_model_is_loaded_only_for_identical_classes():
    source_weights = safetensors.numpy.load_file(STORED_MODEL / "weights.safetensors")
    for classes, is_head_loaded in (
        (("Normal", "Abnormal"), True),
        (("Abnormal", "Normal"), False),
        (("a", "b", "c"), False),
    ):
        network, _ = build_pretrained_network(Architecture(widths=(8,)), [STORED_MODEL], classes)
        for key, array in flatten_state(nnx.state(network)).items():
            is_loaded = is_head_loaded or ".linear." not in key
            assert np.array_equal(array, source_weights[key]) == is_loaded, key


def test_evaluate_excludes_training_images_of_pretrained_model(
    tmp_path, trained_run, patch_directory
):
    finetuning_directory = write_patch_dataset(tmp_path / "other", 10, seed=9)
    run_training(
        finetuning_directory, tmp_path / "run", f"--config.model.pretrained={trained_run}"
    ).assert_success()
    argv = "evaluate", patch_directory, "--model", tmp_path / "run", "--out", tmp_path / "out"
    assert re.search(r": 64 images .*was trained", run_cli(*argv).assert_success())


def test_test_split_excludes_training_images_of_pretrained_model(
    tmp_path, trained_run, patch_directory
):
    pretrained_flag = f"--config.model.pretrained={trained_run}"
    run_training(
        patch_directory, tmp_path / "run", pretrained_flag, "--config.data.split_seed=1"
    ).assert_success()
    test_paths, pretrained_test_paths = (
        {row["path"] for row in read_csv_rows(run_directory / "test/predictions.csv")}
        for run_directory in (tmp_path / "run", trained_run)
    )
    assert test_paths < pretrained_test_paths
    assert read_test_metrics(tmp_path / "run")["left_out"] == 16 - len(test_paths)

    # With the train and test splits swapped, every test image is excluded.
    swapped_splits = {"train": "test", "test": "train", "val": "val"}
    rows = [
        row | {"split": swapped_splits[row["split"]]}
        for row in read_csv_rows(trained_run / "split.csv")
    ]
    manifest_path = write_csv_rows(tmp_path / "swapped.csv", rows)
    result = run_training(manifest_path, tmp_path / "swapped_run", pretrained_flag)
    result.assert_user_error("selected on all")


def test_bfloat16_weights_are_loaded_as_float32(tmp_path, weight_paths):
    source_kernel = safetensors.numpy.load_file(weight_paths["resnet18_stock"])["conv1.weight"]
    path = tmp_path / "bfloat16.safetensors"
    safetensors.numpy.save_file({"conv1.weight": source_kernel.astype(jax.numpy.bfloat16)}, path)
    network, _ = build_pretrained_network(Architecture("resnet18_stock", (64,)), [path])
    kernel = network.stages[0].downsample.conv.kernel[...]
    assert kernel.dtype == np.float32
    np.testing.assert_allclose(kernel, source_kernel.transpose(2, 3, 1, 0), rtol=0.01)


@pytest.fixture
def hub_requests(tmp_path, monkeypatch):
    """The URLs requested from a mock of `huggingface_hub`, which downloads empty files."""
    urls = []

    def download_empty_file(repo_id, filename, revision):
        path = tmp_path / "downloads" / repo_id / filename
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        return path

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", lambda url, **_: urls.append(url))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_empty_file)
    return urls


@pytest.mark.parametrize(
    ("source_name", "expected_hint"),
    [
        ("rnus/jane_doe", "hf:rnus/jane_doe"),
        ("runs/a--b", "hf:runs/a--b"),
        ("google/jane_doe", "hf:google/jane_doe"),
        ("timm/a.safetensors", "hf:"),
        ("timm/a/b", "hf:OWNER/NAME"),
        ("hf:resnet18", "hf:OWNER/NAME"),
    ],
)
def test_mistyped_path_is_not_sent_to_hub(tmp_path, hub_requests, source_name, expected_hint):
    (tmp_path / "google").mkdir()
    with pytest.raises(UserError, match=f"doesn't exist.*{expected_hint}"):
        resolve_pretrained_source(source_name)
    assert not hub_requests


def test_unambiguous_repo_id_is_downloaded_and_cached_repo_needs_no_prefix(tmp_path, hub_requests):
    for source_name in ("hf:lab/net", "timm/resnet18.tv_in1k", "MahmoodLab/UNI"):
        expected = tmp_path / "downloads" / source_name.removeprefix("hf:") / SAFETENSORS_FILENAME
        assert resolve_pretrained_source(source_name) == expected

    hub_requests.clear()
    cached_path = tmp_path / "hub/models--lab--net/snapshots/main" / SAFETENSORS_FILENAME
    cached_path.parent.mkdir(parents=True)
    cached_path.touch()
    assert resolve_pretrained_source("lab/net") == cached_path
    assert resolve_pretrained_source("hf:lab/net") == cached_path
    assert not hub_requests


def finetune_with_local_hub(port, tmp_path):
    """Runs `--config=finetune` on a missing data path, so it exits just after loading weights."""
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("HF_") and "proxy" not in name.lower()
    }
    env |= {"HF_ENDPOINT": f"http://127.0.0.1:{port}", "HF_HOME": str(tmp_path / "hub")}
    argv = "--config=finetune", f"--workdir={tmp_path}/run", f"--config.data.path={tmp_path}/absent"
    return run_in_subprocess(argv, env=env, timeout=120)


def test_download_failure_suggests_local_weights_file(tmp_path):
    with socket.socket() as non_listening_socket:
        non_listening_socket.bind(("127.0.0.1", 0))
        result = finetune_with_local_hub(non_listening_socket.getsockname()[1], tmp_path)
    result.assert_user_error("timm/resnet18", "--config.model.pretrained=FILE")


def test_repo_is_downloaded_once_and_then_loaded_from_cache(tmp_path, weight_paths):
    content = weight_paths["resnet18_stock"].read_bytes()
    requested_paths = []

    class MockHubHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            requested_paths.append(self.path)
            self.send_response(200 if self.path.endswith(SAFETENSORS_FILENAME) else 404)
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("X-Repo-Commit", "0" * 40)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(content)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        finetune_with_local_hub(server.server_port, tmp_path).assert_user_error("absent")
        assert {path.partition("/resolve/main/")[2] for path in requested_paths} == {
            SAFETENSORS_FILENAME,
            "config.json",
            "preprocessor_config.json",
            "README.md",
        }
        requested_paths.clear()
        finetune_with_local_hub(server.server_port, tmp_path).assert_user_error("absent")
        server.shutdown()
    assert not requested_paths
