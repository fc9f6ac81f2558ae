"""Compares the ViT with timm's and Hugging Face's. Two pretrained models are downloaded."""

import dataclasses

import numpy as np
import pytest
import safetensors.numpy
import torch
import transformers

from lgffn_jax.artifacts.architecture_inference import VitOverrides, resolve_vit_config
from lgffn_jax.artifacts.hub import resolve_pretrained_source
from lgffn_jax.artifacts.importers.pytorch_pickle import load_pytorch_state_dict
from lgffn_jax.artifacts.pretrained import load_pretrained_source, load_pretrained_weights
from lgffn_jax.inference.engines.jax_engine import JaxEngine
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.encoders.vit import resize_bicubic
from lgffn_jax.models.registry import build_model
from lgffn_jax.workflows.encoders import load_encoder
from oracle import cases
from oracle.pytorch import vits

TOLERANCE = 1e-4


def assert_embeddings_close(actual, expected, description):
    print(f"\n{description}: {np.abs(actual - expected).max():.1e}", end="")
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCE)


@pytest.mark.parametrize("encoder_name", [*vits.TIMM_CONFIGS, *vits.HUGGING_FACE_CONFIGS])
def test_pathology_encoder_with_random_weights_matches_pytorch(tmp_path, encoder_name):
    torch.manual_seed(0)
    directory = tmp_path / encoder_name
    if encoder_name in vits.TIMM_CONFIGS:
        extract_tokens, num_prefix_tokens = vits.save_timm_vit(
            directory, *vits.TIMM_CONFIGS[encoder_name]
        )
    else:
        extract_tokens, num_prefix_tokens = vits.save_hugging_face_vit(
            directory, *vits.HUGGING_FACE_CONFIGS[encoder_name]
        )
    source = load_pretrained_source(resolve_pretrained_source(str(directory)))
    config = resolve_vit_config([source], VitOverrides())
    assert (source.vit_config.image_size, source.vit_config.has_fixed_image_size) == (224, True)
    uses_patch_mean = encoder_name in ("Virchow", "Virchow2", "midnight")
    assert (config.pooling == "class_and_mean") == uses_patch_mean

    architecture = Architecture("vit", vit=dataclasses.replace(config, pooling="class_and_mean"))
    network = build_model(architecture, 2)
    load_pretrained_weights(network, architecture, classes=("a", "b"), sources=[source])
    for image_size in (224, 112):
        pixels = cases.make_batch(image_size, 0)[0][:1]
        expected = vits.extract_features(
            extract_tokens, num_prefix_tokens, pixels, config.mean, config.std
        )
        actual = JaxEngine(network, "float32", 1).submit_batch(pixels)().embeddings
        assert_embeddings_close(actual, expected, f"{encoder_name} at {image_size} px")


@pytest.mark.parametrize("repo_id", ["facebook/dinov2-small", "google/vit-base-patch16-224"])
@pytest.mark.parametrize("image_size", [None, 112])
def test_pretrained_vit_matches_hugging_face(repo_id, weights_path, image_size):
    model = transformers.AutoModel.from_pretrained(weights_path.parent).eval()
    processor = transformers.AutoImageProcessor.from_pretrained(weights_path.parent)
    input_size = image_size or 224
    pixels = cases.make_batch(input_size, 0)[0][:2]
    torch_features = vits.extract_features(
        vits.build_token_extractor(model), 1, pixels, processor.image_mean, processor.image_std
    )
    class_tokens = torch_features[:, : model.config.hidden_size]
    actual = load_encoder(repo_id, image_size, "float32").embed(pixels)
    assert_embeddings_close(actual, class_tokens, f"{repo_id} at {input_size} px")


@pytest.mark.parametrize("antialias", [False, True])
@pytest.mark.parametrize(("input_size", "output_size"), [(37, 8), (14, 20), (160, 168), (2, 5)])
def test_resize_bicubic_matches_pytorch(input_size, output_size, antialias):
    x = np.random.default_rng(0).normal(size=(1, 3, input_size, input_size)).astype(np.float32)
    expected = torch.nn.functional.interpolate(
        torch.tensor(x), output_size, mode="bicubic", antialias=antialias
    )
    actual = resize_bicubic(x.transpose(0, 2, 3, 1), output_size, antialias).transpose(0, 3, 1, 2)
    np.testing.assert_allclose(actual, expected, atol=TOLERANCE)


def test_load_pytorch_state_dict_reads_torch_save_file(tmp_path):
    vits.save_timm_vit(tmp_path, *vits.TIMM_CONFIGS["vit_small_patch8_224.lunit_dino"])
    arrays = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    state_dict = torch.nn.Linear(2, 2).state_dict()  # Has `_metadata`, as published ones do.
    state_dict.update({key: torch.tensor(array) for key, array in arrays.items()})
    state_dict["view"] = torch.arange(12, dtype=torch.bfloat16).reshape(3, 4)[1:, 1:].T
    torch.save(state_dict, tmp_path / "pytorch_model.bin")
    actual = load_pytorch_state_dict(tmp_path / "pytorch_model.bin")
    assert actual.keys() == state_dict.keys()
    for key, tensor in state_dict.items():
        np.testing.assert_array_equal(actual[key].read().astype(np.float32), tensor.float())
