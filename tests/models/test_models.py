"""Tests the patch-level models: their sizes, interface, initialization and ONNX export."""

import jax
import numpy as np
import pytest
from flax import nnx

from lgffn_jax.compute.ops.reference import ReferenceOps
from lgffn_jax.inference.engines.jax_engine import JaxEngine, compute_reference_logits
from lgffn_jax.inference.engines.openvino_engine import compile_onnx
from lgffn_jax.inference.onnx.converter import convert_to_onnx
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.base import count_parameters, flatten_state
from lgffn_jax.models.layers import dropout
from lgffn_jax.models.registry import MODEL_REGISTRY, build_model
from oracle.jax_trace import apply_module

# The counts are for two classes. The last six are those of timm's or torchvision's models.
PARAMETER_COUNTS = {
    "lgffn": 27_204_868,
    "resnet18": 12_727_618,
    "pvt_tiny": 10_981_698,
    "lgffn_stock": 28_385_284,
    "lgffn_slim": 14_655_716,
    "lgffn_vit": 47_600_580,
    "vit": 22_056_578,
    "probe": 22_056_578,
    "resnet18_stock": 11_177_538,
    "pvt_v2_b1": 13_497_026,
    "resnet50": 23_512_130,
    "alexnet": 57_012_034,
    "vgg16": 134_268_738,
    "inception_v3": 21_789_666,
}
NARROW_WIDTHS = (8, 16)


def make_random_pixels(batch_size, image_size):
    shape = batch_size, image_size, image_size, 3
    return np.random.default_rng(0).integers(0, 256, shape, np.uint8)


@pytest.mark.parametrize("model_name", MODEL_REGISTRY)
def test_model_has_expected_parameter_count_feature_maps_and_onnx_logits(model_name):
    model = build_model(Architecture(model_name), 2)
    assert count_parameters(model) == PARAMETER_COUNTS[model_name]

    images = np.zeros((3, 160, 160, 3), np.float32)
    feature_maps = jax.eval_shape(lambda x: model.forward_features(x), images)
    assert feature_maps
    for feature_map in feature_maps.values():
        assert feature_map.ndim == 4
        assert len(feature_map) == len(images)

    image_size = MODEL_REGISTRY[model_name].min_image_size
    pixels = make_random_pixels(2, image_size)
    expected = compute_reference_logits(model, pixels)
    actual = compile_onnx(convert_to_onnx(model, image_size).SerializeToString(), 2)(pixels)[0]
    assert expected.shape == (2, 2)
    assert np.linalg.norm(actual - expected) < 1e-4 * np.linalg.norm(expected)


@pytest.mark.parametrize("model_name", ["lgffn", "resnet18", "pvt_tiny"])
def test_logits_have_one_column_per_class(model_name):
    model = build_model(Architecture(model_name, NARROW_WIDTHS), 7)
    assert jax.eval_shape(lambda x: model(x), np.zeros((3, 64, 64, 3), np.float32)).shape == (3, 7)


@pytest.mark.parametrize(
    ("fusion", "expected_changes"),
    [
        ("both", [True, True]),
        ("global_to_local", [True, False]),
        ("local_to_global", [False, True]),
        ("none", [False, False]),
    ],
)
def test_fusion_direction_changes_only_its_target_branch(fusion, expected_changes):
    block = build_model(Architecture(widths=NARROW_WIDTHS, fusion=fusion), 2).fuse_blocks[0]
    input_maps = np.random.default_rng(0).normal(size=(2, 1, 16, 16, 8)).astype(np.float32)
    fused_maps = apply_module(block, ReferenceOps(), *input_maps, training=False)
    changes = [not np.array_equal(*pair) for pair in zip(fused_maps, input_maps, strict=True)]
    assert changes == expected_changes


@pytest.mark.parametrize(("overlapping_patches", "expected_token_count"), [(False, 1), (True, 4)])
def test_pixel_affects_neighboring_tokens_only_with_overlapping_patches(
    overlapping_patches, expected_token_count
):
    architecture = Architecture("pvt_tiny", NARROW_WIDTHS, overlapping_patches=overlapping_patches)
    patch_embedding = build_model(architecture, 2).stages[0].embed
    images = np.zeros((2, 32, 32, 3), np.float32)
    images[1, 6, 6] = 1
    tokens = apply_module(patch_embedding, ReferenceOps(), images, training=False)
    assert tokens.shape == (2, 8, 8, 8)
    assert (tokens[0] != tokens[1]).any(-1).sum() == expected_token_count


def test_initial_weights_have_pytorch_std_and_depend_on_seed():
    weights, same_seed_weights, other_seed_weights = (
        flatten_state(nnx.state(build_model(Architecture(widths=(64, 128)), 2, seed)))
        for seed in (0, 0, 1)
    )
    expected_stds = {
        "resnet.stages.1.downsample.conv.kernel": (2 / 128) ** 0.5,
        "resnet.stages.1.blocks.layers.0.conv1.kernel": (2 / (9 * 128)) ** 0.5,
        "pvt.stages.1.encoders.layers.0.feed_forward.expand.kernel": 0.02,
        "pvt.stages.1.embed.kernel": (3 * 4 * 64) ** -0.5,
    }
    for key, expected_std in expected_stds.items():
        assert weights[key].std() == pytest.approx(expected_std, rel=0.03)
        assert np.array_equal(weights[key], same_seed_weights[key])
        assert not np.array_equal(weights[key], other_seed_weights[key])


def test_dropout_applies_only_with_key_and_preserves_mean():
    ones = jax.numpy.ones(10_000)
    assert dropout(ones, None) is ones
    output = dropout(ones, jax.random.key(0))
    assert set(output.tolist()) == {0, 2}
    assert output.mean() == pytest.approx(1, abs=0.03)


def test_jax_engine_matches_reference_logits():
    model = build_model(Architecture(widths=NARROW_WIDTHS), 2)
    pixels = make_random_pixels(4, 32)
    logits = JaxEngine(model, "float32", images_per_device=4).submit_batch(pixels)().logits
    np.testing.assert_allclose(logits, compute_reference_logits(model, pixels), atol=1e-5)
