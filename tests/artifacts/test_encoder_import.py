"""Tests an imported encoder's identification, settings, download, file formats and memory use."""

import hashlib
import json
import pickle
import shutil
import tracemalloc
import zipfile

import huggingface_hub
import numpy as np
import pytest
import safetensors.numpy
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies

from lgffn_jax.artifacts import pretrained
from lgffn_jax.artifacts.architecture_inference import (
    VitOverrides,
    get_native_image_size,
    infer_encoder_architecture,
)
from lgffn_jax.artifacts.hub import SHARD_INDEX_FILENAME, resolve_pretrained_source
from lgffn_jax.artifacts.serialization import load_network, save_weights
from lgffn_jax.config import load_config
from lgffn_jax.models.registry import get_preprocessing
from lgffn_jax.system.errors import UserError
from lgffn_jax.workflows import encoders
from lgffn_jax.workflows.encoders import compute_encoder_id, load_encoder
from lgffn_jax.workflows.training import initialization
from lgffn_jax.workflows.training.run_config import RunConfig
from oracle import timm_weights
from oracle.tiny_vits import write_tiny_vit
from tests.support.cli import run_cli
from tests.support.hub import serve_mock_hub

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
INCEPTION = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)
LUNIT = (0.70322989, 0.53606487, 0.66096631), (0.21716536, 0.26081574, 0.20723464)
BIOPTIMUS = (0.707223, 0.578729, 0.703617), (0.211883, 0.230117, 0.177517)
KAIKO_TAG = "kaiko_ai_towards_large_pathology_fms"
LUNIT_NAME = "vit_small_patch16_224.lunit_dino"
MAIN_COMMIT = "a" * 40
TAG_COMMIT = "b" * 40


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    """Keeps these imports from evicting the cached encoders of other tests."""
    monkeypatch.setenv("LGFFN_CACHE", str(tmp_path / "cache"))


def write_timm_model(directory, shapes, statistics, image_size=224, **config):
    """Writes tensors of ones with `shapes`, and a config.json that states `statistics`."""
    directory.mkdir(parents=True)
    arrays = {key: np.ones(shape, np.float32) for key, shape in shapes.items()}
    safetensors.numpy.save_file(arrays, directory / "model.safetensors")
    mean, std = statistics
    data_config = {"input_size": [3, image_size, image_size], "mean": mean, "std": std}
    config["pretrained_cfg"] = data_config | {"tag": "inherited"}
    (directory / "config.json").write_text(json.dumps(config))
    return directory


def write_timm_vit(
    directory, statistics, width=384, patch_size=16, register_count=0, depth=1, **config
):
    """Writes a ViT in timm's format, with a minimal MLP and 2 x 2 position embeddings."""
    weight_shapes = {"patch_embed.proj": (width, 3, patch_size, patch_size), "norm": (width,)}
    for index in range(depth):
        weight_shapes |= {
            f"blocks.{index}.norm1": (width,),
            f"blocks.{index}.norm2": (width,),
            f"blocks.{index}.attn.qkv": (3 * width, width),
            f"blocks.{index}.attn.proj": (width, width),
            f"blocks.{index}.mlp.fc1": (8, width),
            f"blocks.{index}.mlp.fc2": (width, 8),
        }
    shapes = {"cls_token": (1, 1, width), "pos_embed": (1, 4, width)}
    if register_count:
        shapes["reg_token"] = (1, register_count, width)
    for layer, shape in weight_shapes.items():
        shapes |= {f"{layer}.weight": shape, f"{layer}.bias": shape[:1]}
    return write_timm_model(directory, shapes, statistics, architecture="vit_any", **config)


def write_resnet50(directory, statistics, has_head=False):
    """Writes a ResNet50 in timm's format."""
    shapes = timm_weights.load_recording("resnet50")["shapes"]
    shapes = {key: shape for key, shape in shapes.items() if has_head or not key.startswith("fc.")}
    return write_timm_model(directory, shapes, statistics, architecture="resnet50")


def infer_settings(directory, **overrides):
    """Returns the fixed image size, the (mean, std) and the ViT's pooling of a frozen encoder."""
    source = pretrained.load_pretrained_source(resolve_pretrained_source(str(directory)))
    architecture = infer_encoder_architecture([source], VitOverrides(**overrides))
    preprocessing = get_preprocessing(architecture)
    pooling = architecture.vit and architecture.vit.pooling
    return get_native_image_size(source), (preprocessing.mean, preprocessing.std), pooling


def update_config(directory, **changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


KAIKO_LARGE = {"width": 1024, "patch_size": 14, "register_count": 4, "image_size": 518}
H0_MINI = {"width": 768, "patch_size": 14, "register_count": 4, "global_pool": ""}
WRONG_MEAN_CASES = [
    (f"vit_large_patch14_reg4_224.{KAIKO_TAG}", KAIKO_LARGE, IMAGENET, INCEPTION),
    (f"vit_small_patch8_224.{KAIKO_TAG}", {"patch_size": 8}, IMAGENET, INCEPTION),
    ("mSTAR", {"width": 1024}, INCEPTION, IMAGENET),
    (LUNIT_NAME, {}, INCEPTION, LUNIT),
]


@pytest.mark.parametrize(("name", "options", "config_statistics", "expected"), WRONG_MEAN_CASES)
def test_vit_with_wrong_config_gets_authors_settings_and_is_rejected_if_renamed(
    tmp_path, name, options, config_statistics, expected
):
    directory = write_timm_vit(tmp_path / name, config_statistics, **options)
    assert infer_settings(directory) == (224, expected, "class")
    renamed_directory = directory.rename(tmp_path / "weights")
    with pytest.raises(UserError, match=r"weights.*ambiguous.*hf_hub_id"):
        infer_settings(renamed_directory)
    assert infer_settings(renamed_directory, mean=expected[0], std=expected[1])[1] == expected


@pytest.mark.parametrize("directory_name", ["H0-mini", "renamed"])
def test_h0_mini_uses_class_token_under_any_name(tmp_path, directory_name):
    directory = write_timm_vit(tmp_path / directory_name, BIOPTIMUS, **H0_MINI)
    assert infer_settings(directory) == (224, BIOPTIMUS, "class")


@pytest.mark.parametrize("evidence", ["README.md", "hf_hub_id", "SHA-256", "repo ID"])
def test_renamed_encoder_is_identified_and_logs_evidence(tmp_path, monkeypatch, capsys, evidence):
    directory = write_timm_vit(tmp_path / "weights", INCEPTION)
    if evidence == "README.md":
        (directory / "README.md").write_text(f"---\n---\n# Model card for {LUNIT_NAME}\n")
    elif evidence == "hf_hub_id":
        update_config(directory, hf_hub_id=f"1aurent/{LUNIT_NAME}")
    elif evidence == "SHA-256":
        digest = hashlib.sha256((directory / "model.safetensors").read_bytes()).hexdigest()
        known_encoders = [
            encoder._replace(file_digests=(digest,)) if encoder.name == "Lunit" else encoder
            for encoder in pretrained.KNOWN_ENCODERS
        ]
        monkeypatch.setattr(pretrained, "KNOWN_ENCODERS", known_encoders)
        directory = directory.rename(tmp_path / "midnight")
    else:
        snapshot = tmp_path / f"models--1aurent--{LUNIT_NAME}/snapshots/{MAIN_COMMIT}"
        snapshot.parent.mkdir(parents=True)
        directory.rename(snapshot)
        directory.symlink_to(snapshot)
    for _ in ("import", "cache hit"):
        assert load_encoder(directory).metadata.preprocessing.mean == LUNIT[0]
        stdout = capsys.readouterr().out
        for expected in ("224 px", "0.7032", "class pooling", "Lunit's authors", evidence):
            assert expected in stdout


def test_other_model_with_backbone_of_known_encoder_keeps_its_config(tmp_path):
    declared_directory = write_timm_vit(tmp_path / "a", INCEPTION, hf_hub_id="lab/net")
    timm_directory = write_timm_vit(tmp_path / "vit_any.inherited", INCEPTION)
    for directory in (declared_directory, timm_directory):
        assert infer_settings(directory)[1] == INCEPTION
    assert infer_settings(write_timm_vit(tmp_path / "b", BIOPTIMUS))[1] == BIOPTIMUS
    assert infer_settings(write_timm_vit(tmp_path / "c", IMAGENET, width=1024))[1] == IMAGENET


def test_lunit_resnet_gets_authors_settings_and_is_rejected_if_renamed(tmp_path):
    directory = write_resnet50(tmp_path / "resnet50.lunit_bt", IMAGENET)
    assert infer_settings(directory) == (224, LUNIT, None)
    encoder = load_encoder(directory)
    assert (encoder.metadata.preprocessing.mean, encoder.metadata.preprocessing.std) == LUNIT
    assert infer_settings(encoder.directory) == (224, LUNIT, None)
    with pytest.raises(UserError, match=r"ambiguous.*Lunit"):
        infer_settings(directory.rename(tmp_path / "weights"))


def test_fine_tuned_lunit_resnet_gets_authors_mean_and_keeps_it_on_resume(tmp_path, monkeypatch):
    directory = write_resnet50(tmp_path / "resnet50.lunit_swav", IMAGENET)
    overrides = {"model.name": "resnet50", "model.pretrained": str(directory)}
    run_config = RunConfig.from_config(load_config("finetune", overrides))
    resolved = initialization.WeightInitializer(str(directory)).resolve_config(run_config, tmp_path)
    assert get_preprocessing(resolved.model.architecture).mean == LUNIT[0]
    stored_record = json.loads(json.dumps(resolved.serialize()))
    monkeypatch.setattr(initialization, "read_existing_run_record", lambda _: stored_record)
    resumed = initialization.WeightInitializer("deleted").resolve_config(run_config, tmp_path)
    assert resumed.model == resolved.model


def test_cnn_with_classification_head_uses_its_config(tmp_path):
    directory = write_resnet50(tmp_path / "weights", INCEPTION, has_head=True)
    assert infer_settings(directory) == (None, INCEPTION, None)


def test_import_cached_before_encoder_was_known_is_not_reused(tmp_path, monkeypatch):
    directory = write_timm_vit(tmp_path / f"vit_small_patch8_224.{KAIKO_TAG}", IMAGENET)
    with monkeypatch.context() as previous_release:
        previous_release.setattr(encoders, "IMPORTER_VERSION", 1)
        previous_release.setattr(pretrained, "KNOWN_ENCODERS", ())
        stale_encoder = load_encoder(directory)
    encoder = load_encoder(directory)
    assert encoder.metadata.preprocessing.mean == INCEPTION[0]
    assert compute_encoder_id(encoder) != compute_encoder_id(stale_encoder)


@pytest.mark.parametrize(
    ("config", "flags", "expected"),
    [
        ("probe", [], "224 px, mean (0.7032, 0.5361, 0.661), deviation"),
        ("probe", ["--config.data.image_size=64"], "64 px [data.image_size]"),
        ("finetune:vit", ["--config.model.vit_pooling=class"], "class pooling [model.vit_pooling]"),
    ],
)
def test_training_logs_encoder_settings_before_reading_data(tmp_path, config, flags, expected):
    directory = write_timm_vit(tmp_path / LUNIT_NAME, INCEPTION)
    result = run_cli(
        f"--config={config}",
        f"--workdir={tmp_path}/run",
        f"--config.data.path={tmp_path}/absent",
        f"--config.model.pretrained={directory}",
        *flags,
    )
    result.assert_user_error("absent")
    assert expected in result.stdout
    assert "[Lunit's authors, identified by its name]" in result.stdout


def convert_to_shards(directory, shard_count=3):
    """Replaces model.safetensors in `directory` with shards and their index."""
    arrays = safetensors.numpy.load_file(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    weight_map = {key: f"model-{i % shard_count}.safetensors" for i, key in enumerate(arrays)}
    for filename in set(weight_map.values()):
        shard = {key: array for key, array in arrays.items() if weight_map[key] == filename}
        safetensors.numpy.save_file(shard, directory / filename)
    (directory / SHARD_INDEX_FILENAME).write_text(json.dumps({"weight_map": weight_map}))
    return directory


def convert_to_pytorch_archive(directory):
    """Replaces model.safetensors with a pytorch_model.bin whose tensors share one storage."""

    def encode_values(*values):
        return b"".join(pickle.dumps(value, 2)[2:-1] for value in values)

    arrays = safetensors.numpy.load_file(directory / "model.safetensors")
    (directory / "model.safetensors").unlink()
    storage = b"(" + encode_values("storage") + b"ctorch\nFloatStorage\n" + encode_values("0")
    opcodes = b"\x80\x02}("
    offset = 0
    for key, array in arrays.items():
        strides = tuple(stride // array.itemsize for stride in array.strides)
        opcodes += encode_values(key) + b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + b"tQ"
        opcodes += encode_values(offset, array.shape, strides) + b"tR"
        offset += array.size
    with zipfile.ZipFile(directory / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", opcodes + b"u.")
        archive.writestr("archive/data/0", b"".join(array.tobytes() for array in arrays.values()))
    return directory


@pytest.mark.parametrize("convert_format", [convert_to_shards, convert_to_pytorch_archive])
def test_encoder_id_is_independent_of_file_format(tmp_path, convert_format):
    directory = write_tiny_vit(tmp_path / "vit", "timm")
    expected = compute_encoder_id(load_encoder(directory))
    assert compute_encoder_id(load_encoder(convert_format(directory))) == expected


def test_modified_shard_is_imported_again_and_invalid_shard_is_rejected(tmp_path):
    directory = convert_to_shards(write_tiny_vit(tmp_path / "vit"))
    original_id = compute_encoder_id(load_encoder(directory))
    shard_path = directory / "model-1.safetensors"
    shard = safetensors.numpy.load_file(shard_path)
    safetensors.numpy.save_file({key: 2 * array for key, array in shard.items()}, shard_path)
    assert compute_encoder_id(load_encoder(directory)) != original_id
    shard_path.unlink()
    with pytest.raises(UserError, match=r"model-1\.safetensors is missing"):
        load_encoder(directory)
    (directory / SHARD_INDEX_FILENAME).write_text('{"weight_map": {"a": "../b.safetensors"}}')
    with pytest.raises(UserError, match=r"lists \.\./b\.safetensors"):
        load_encoder(directory)


@pytest.mark.parametrize("convert_format", [str, convert_to_shards, convert_to_pytorch_archive])
def test_import_and_load_allocate_one_copy_of_weights(tmp_path, convert_format):
    load_encoder(write_tiny_vit(tmp_path / "warm_up"))  # Module imports must not be counted.
    directory = write_timm_vit(tmp_path / "vit", BIOPTIMUS, depth=6)
    file_bytes = (directory / "model.safetensors").stat().st_size
    convert_format(directory)

    def measure_peak_bytes(function, *arguments):
        tracemalloc.start()
        try:
            function(*arguments)
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    assert measure_peak_bytes(load_encoder, directory) < 1.5 * file_bytes
    encoder = load_encoder(directory)
    if convert_format is str:  # The imported file is the same for every format.
        assert (
            measure_peak_bytes(load_network, encoder.directory, encoder.metadata) < 1.5 * file_bytes
        )


WEIGHT_ARRAYS = numpy_strategies.arrays(
    st.sampled_from([np.float32, np.float64]), numpy_strategies.array_shapes(max_side=3)
)


@given(st.dictionaries(st.text("ab_1", min_size=1), WEIGHT_ARRAYS, min_size=1, max_size=4))
def test_save_weights_writes_same_bytes_as_safetensors(tmp_path_factory, arrays):
    directory = tmp_path_factory.mktemp("weights")
    state = nnx.State({key: nnx.Param(array.T) for key, array in arrays.items()})
    assert save_weights(directory, state)
    expected = safetensors.numpy.save({key: array.T.copy() for key, array in arrays.items()})
    assert (directory / "weights.safetensors").read_bytes() == expected
    assert not save_weights(directory, state)


@pytest.fixture
def hub_requests(tmp_path):
    """The requests to a mock hub, where lab/net has a tiny ViT at main and a sharded one at v1."""
    revisions = {
        "main": (MAIN_COMMIT, write_tiny_vit(tmp_path / "main")),
        "v1": (TAG_COMMIT, convert_to_shards(write_tiny_vit(tmp_path / "v1", "timm"))),
    }
    with serve_mock_hub(tmp_path / "hub", revisions) as requests:
        yield requests


@pytest.mark.parametrize("cached_filenames", [(), ("config.json",)])
def test_config_files_missing_from_hub_cache_are_downloaded_once(hub_requests, cached_filenames):
    for filename in ("model.safetensors", *cached_filenames):
        huggingface_hub.hf_hub_download("lab/net", filename)
    assert load_encoder("lab/net").metadata.preprocessing.mean == IMAGENET[0]
    hub_requests.clear()
    load_encoder("lab/net")
    assert not hub_requests


def test_config_file_missing_from_repository_is_requested_once(tmp_path, hub_requests):
    (tmp_path / "main/preprocessor_config.json").unlink()
    huggingface_hub.hf_hub_download("lab/net", "model.safetensors")
    resolve_pretrained_source("lab/net")
    hub_requests.clear()
    with pytest.raises(UserError, match=r"normalization.*unknown"):
        load_encoder("lab/net")
    assert not hub_requests


def test_cached_weights_resolve_offline_without_config_file(hub_requests, monkeypatch, capsys):
    weights_path = huggingface_hub.hf_hub_download("lab/net", "model.safetensors")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert str(resolve_pretrained_source("lab/net")) == weights_path
    assert "config.json of lab/net couldn't be downloaded" in capsys.readouterr().out


def test_revision_is_downloaded_with_its_shards_and_commit_is_recorded(tmp_path, hub_requests):
    assert load_encoder("hf:lab/net").metadata.training["commit"] == MAIN_COMMIT
    encoder = load_encoder("hf:lab/net@v1")
    assert encoder.metadata.training["commit"] == TAG_COMMIT
    assert compute_encoder_id(encoder) == compute_encoder_id(load_encoder(tmp_path / "v1"))

    hub_requests.clear()
    index_path = resolve_pretrained_source(f"lab/net@{TAG_COMMIT}")
    assert index_path == resolve_pretrained_source("lab/net@v1")
    assert not hub_requests
    assert list(initialization.iter_source_provenance([index_path])) == [
        {"name": "lab/net", "licence": None, "commit": TAG_COMMIT}
    ]

    index_path.with_name("model-1.safetensors").unlink()  # As after an interrupted download.
    shutil.rmtree(encoder.directory)
    assert load_encoder("lab/net@v1").metadata == encoder.metadata
    with pytest.raises(UserError, match="lab/net@v2"):
        load_encoder("hf:lab/net@v2")
    with pytest.raises(UserError, match="OWNER/NAME@REVISION"):
        load_encoder("hf:lab/net@../v1")
