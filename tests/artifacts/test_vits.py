"""Tests importing published ViTs, and their outputs alone and as a branch of `lgffn_vit`."""

import dataclasses
import json
import os
import pickle
import zipfile

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from flax import nnx

from lgffn_jax.artifacts.architecture_inference import (
    VitOverrides,
    get_native_image_size,
    resolve_vit_config,
)
from lgffn_jax.artifacts.hub import resolve_pretrained_source
from lgffn_jax.artifacts.pretrained import (
    load_pretrained_source,
    load_pretrained_weights,
    read_license,
)
from lgffn_jax.inference.engines.jax_engine import JaxEngine, compute_reference_logits
from lgffn_jax.inference.engines.openvino_engine import compile_onnx
from lgffn_jax.inference.onnx.converter import convert_to_onnx
from lgffn_jax.models.architecture import VIT_POOLING_MODES, Architecture, VitConfig
from lgffn_jax.models.base import compute_embeddings, flatten_state
from lgffn_jax.models.registry import build_model
from lgffn_jax.system.errors import UserError
from lgffn_jax.training.optimizer import LearningRateMultipliers
from oracle import cases, tiny_vits

TINY_VIT_CONFIG = VitConfig(
    width=16,
    depth=2,
    num_heads=2,
    mlp_width=32,
    patch_size=8,
    grid_size=4,
    num_registers=1,
    swiglu=True,
)


def load_source(directory):
    return load_pretrained_source(resolve_pretrained_source(str(directory)))


def load_pretrained_network(directory, model_name="vit", **overrides):
    source = load_source(directory)
    architecture = Architecture(
        model_name, vit=resolve_vit_config([source], VitOverrides(**overrides))
    )
    if model_name != "vit":
        architecture = dataclasses.replace(architecture, widths=(8, 16))
    network = build_model(architecture, 2)
    load_pretrained_weights(network, architecture, classes=("a", "b"), sources=[source])
    return network


def embed_pixels(network, pixels):
    return JaxEngine(network, "float32", len(pixels)).submit_batch(pixels)().embeddings


@pytest.mark.parametrize("pooling", VIT_POOLING_MODES)
@pytest.mark.parametrize("format_name", tiny_vits.FORMAT_NAMES)
def test_jax_and_onnx_embeddings_match_recording(tmp_path, format_name, pooling):
    directory = tiny_vits.write_tiny_vit(tmp_path / "vit", format_name)
    network = load_pretrained_network(directory, pooling=pooling)
    embedding_width = 16 if pooling == "class" else 32
    expected = np.array(tiny_vits.load_recording(format_name)["features"])[:, :embedding_width]
    np.testing.assert_allclose(embed_pixels(network, tiny_vits.INPUT_PIXELS), expected, atol=1e-4)
    onnx_model = compile_onnx(convert_to_onnx(network, 56).SerializeToString(), 2)
    np.testing.assert_allclose(onnx_model(tiny_vits.INPUT_PIXELS)[1], expected, atol=1e-4)


def test_lgffn_vit_initially_equals_its_branches_with_separate_normalization(tmp_path):
    directory = tiny_vits.write_tiny_vit(tmp_path / "vit", "timm")
    mean = (0.5, 0.6, 0.7)
    network = load_pretrained_network(directory, "lgffn_vit", mean=mean)
    vit = load_pretrained_network(directory, mean=mean)
    pixels = cases.make_batch(32, 0)[0][:2]
    expected = np.concatenate([embed_pixels(network.resnet, pixels), embed_pixels(vit, pixels)], 1)
    np.testing.assert_allclose(embed_pixels(network, pixels), expected, atol=1e-4)


@pytest.mark.parametrize("pooling", VIT_POOLING_MODES)
def test_spatial_features_average_to_embedding_and_locate_outlier_patch(pooling):
    vit_config = dataclasses.replace(TINY_VIT_CONFIG, pooling=pooling)
    network = build_model(Architecture("vit", vit=vit_config), 2)
    # Without position embeddings, all blank patches have identical tokens.
    network.positions.set_value(np.zeros((4, 4, 16), np.float32))
    images = np.zeros((1, 32, 32, 3), np.float32)
    images[0, 8:16, 24:] = 3  # The patch in row 1 and column 3 of the 4 x 4 grid.

    @nnx.jit
    def compute_features(network):
        return network.forward_features_with_attention(images)[0], network.forward_features(images)

    spatial_features, pooled_features = compute_features(network)
    np.testing.assert_allclose(
        compute_embeddings(spatial_features), compute_embeddings(pooled_features), atol=1e-5
    )
    attribution = np.array(spatial_features["global"][0, ..., :16])
    assert np.linalg.norm(attribution - attribution.mean((0, 1)), axis=-1).argmax() == 1 * 4 + 3


def test_vit_accepts_and_exports_image_size_not_divisible_by_patch_size():
    network = build_model(Architecture("vit", vit=TINY_VIT_CONFIG), 2)
    pixels = cases.make_batch(35, 0)[0][:2]
    actual = compile_onnx(convert_to_onnx(network, 35, 2).SerializeToString(), 2)(pixels)[0]
    np.testing.assert_allclose(actual, compute_reference_logits(network, pixels, 2), atol=1e-5)


def test_learning_rate_multipliers_apply_layer_decay_and_default_to_one():
    network = build_model(Architecture("lgffn_vit", (8,), vit=TINY_VIT_CONFIG), 2)
    multipliers = LearningRateMultipliers(vit=0.4, layer_decay=0.5, fusion=0.3)
    optimizer = multipliers.wrap_optimizer(optax.identity(), TINY_VIT_CONFIG.depth)
    ones = jax.tree.map(np.ones_like, nnx.state(network, nnx.Param))
    updates = flatten_state(optimizer.update(ones, optimizer.init(ones))[0])
    expected_by_prefix = {
        "fuse_blocks": 0.3,
        "vit.last_norm": 0.4,
        "vit.blocks.1": 0.2,
        "vit.blocks.0": 0.1,
        **dict.fromkeys(("vit.embed", "vit.positions", "vit.prefix"), 0.05),
    }
    for key, update in updates.items():
        expected = next(
            (value for prefix, value in expected_by_prefix.items() if key.startswith(prefix)), 1
        )
        np.testing.assert_allclose(update, expected, rtol=1e-6, err_msg=key)


def add_tensor(directory, key):
    path = directory / "model.safetensors"
    safetensors.numpy.save_file(safetensors.numpy.load_file(path) | {key: np.ones(8)}, path)


def remove_tensor(directory, key):
    path = directory / "model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    del tensors[key]
    safetensors.numpy.save_file(tensors, path)


def update_config(directory, changes):
    path = directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def remove_file(directory, filename):
    (directory / filename).unlink()


@pytest.mark.parametrize(
    ("format_name", "modify_source", "argument", "error_pattern"),
    [
        ("timm", add_tensor, "blocks.0.attn.q_norm.weight", r"q_norm\.weight.*unsupported"),
        ("timm", remove_tensor, "blocks.1.ls2.gamma", r"blocks\.1\.contract\.gain.*missing"),
        ("timm", remove_tensor, "pos_embed", "no position"),
        ("timm", update_config, {"model_args": {"act_layer": "relu"}}, "act_layer.*unsupported"),
        ("timm", remove_file, "config.json", "number of heads"),
        ("hugging_face", update_config, {"hidden_act": "quick_gelu"}, "hidden_act=quick_gelu"),
        ("hugging_face", remove_file, "preprocessor_config.json", r"model\.vit_mean"),
    ],
    ids=[
        "unknown_tensor",
        "missing_tensor",
        "missing_position_embeddings",
        "unsupported_timm_argument",
        "missing_config",
        "unsupported_activation",
        "missing_preprocessor_config",
    ],
)
def test_unsupported_or_incomplete_vit_is_rejected(
    tmp_path, format_name, modify_source, argument, error_pattern
):
    directory = tiny_vits.write_tiny_vit(tmp_path / "vit", format_name)
    modify_source(directory, argument)
    with pytest.raises(UserError, match=error_pattern):
        load_pretrained_network(directory)


def test_known_encoder_uses_publisher_defaults_unless_overridden(tmp_path):
    unknown_source = load_source(tiny_vits.write_tiny_vit(tmp_path / "x"))
    known_source = load_source(tiny_vits.write_tiny_vit(tmp_path / "Midnight"))
    assert get_native_image_size(unknown_source) is None
    assert get_native_image_size(known_source) == 224
    vit_config = resolve_vit_config([known_source], VitOverrides(depth=0.5, std=(0.1, 0.2, 0.3)))
    assert (vit_config.pooling, vit_config.mean) == ("class_and_mean", (0.5, 0.5, 0.5))
    assert (vit_config.depth, vit_config.std) == (1, (0.1, 0.2, 0.3))


def test_loading_weights_never_executes_bundled_code(tmp_path):
    marker_path = tmp_path / "executed"

    class CreatesMarkerOnUnpickle:
        def __reduce__(self):
            return os.mkdir, (str(marker_path),)

    directory = tiny_vits.write_tiny_vit(tmp_path / "vit")
    (directory / "modeling.py").write_text(f"import os; os.mkdir({str(marker_path)!r})")
    update_config(directory, {"auto_map": {"AutoModel": "modeling.Model"}})
    load_pretrained_network(directory)

    remove_file(directory, "model.safetensors")
    with zipfile.ZipFile(directory / "pytorch_model.bin", "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps({"cls_token": CreatesMarkerOnUnpickle()}))
    with pytest.raises(UserError, match=r"pickle imports \w+\.mkdir"):
        load_pretrained_network(directory)
    assert not marker_path.exists()


@pytest.mark.parametrize(
    ("readme_text", "expected"),
    [
        ("---\r\nlicense: apache-2.0\r\n---\r\n", "apache-2.0"),
        ("---\nlicense: other\nlicense_name: own-terms\n---\n", "own-terms"),
        ("---\ntags: []\n---\nlicense: mit", None),
    ],
    ids=["crlf", "license_name", "outside_front_matter"],
)
def test_read_license_uses_front_matter_only_for_hub_filenames(tmp_path, readme_text, expected):
    (tmp_path / "README.md").write_text(readme_text)
    assert read_license(tmp_path / "model.safetensors") == expected
    assert read_license(tmp_path / "another.safetensors") is None
