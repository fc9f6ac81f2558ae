"""Compares the paper's other baselines with torchvision's models, using the same weights."""

import jax
import numpy as np
import pytest
import torch
import torchvision

from lgffn_jax.compute.ops.cpu import CpuOps
from lgffn_jax.compute.ops.reference import ReferenceOps
from lgffn_jax.inference.engines.openvino_engine import compile_onnx
from lgffn_jax.inference.onnx.converter import convert_to_onnx
from lgffn_jax.models.architecture import IMAGENET_PREPROCESSING, Architecture
from lgffn_jax.models.base import count_parameters
from lgffn_jax.models.layers import BatchNorm, Conv, Linear
from lgffn_jax.models.registry import build_model
from oracle import cases, jax_trace
from oracle.pytorch.trace import normalize_pixels
from oracle.pytorch.weights import to_jax_layout

NUM_CLASSES = 10
TORCHVISION_KWARGS = {"inception_v3": {"aux_logits": False, "init_weights": False}}
ATTRIBUTE_BY_TORCH_KEY = {
    "weight": "kernel",
    "running_mean": "mean",
    "running_var": "variance",
    "bias": "bias",
}


def list_layers_in_call_order(model, monkeypatch):
    """Lists the layers of a JAX `model`. torchvision's have other names, but the same order."""
    layers = []
    with monkeypatch.context() as scoped_monkeypatch:
        for layer_class in (Conv, BatchNorm, Linear):

            def record_call(self, x, original_call=layer_class.__call__):
                layers.append(self)
                return original_call(self, x)

            scoped_monkeypatch.setattr(layer_class, "__call__", record_call)
        jax.eval_shape(lambda x: model(x), np.zeros((1, 96, 96, 3), np.float32))
    return layers


def build_torchvision_model(model_name):
    """Returns a model with random weights and batch statistics, and its layers in call order."""
    torch.manual_seed(0)
    model = torchvision.models.get_model(
        model_name, num_classes=NUM_CLASSES, **TORCHVISION_KWARGS.get(model_name, {})
    )
    layers = []
    for layer in model.modules():
        # This initialization keeps the input's signal from vanishing with depth.
        for tensor in layer.parameters(recurse=False):
            if tensor.ndim > 1:
                torch.nn.init.kaiming_normal_(tensor)
            else:
                tensor.add_(0.1 * torch.randn_like(tensor))
        if hasattr(layer, "weight"):
            layer.momentum = 0.5
            layer.register_forward_hook(lambda layer, *_: layers.append(layer))
    # A forward pass in training mode updates BatchNorm's running statistics.
    model.train()(normalize_pixels(cases.make_batch(160, 1)[0], torch.float32))
    return model, list(layers)


@pytest.mark.parametrize("model_name", ["alexnet", "vgg16", "inception_v3", "resnet50"])
@torch.no_grad()
def test_logits_match_torchvision(model_name, monkeypatch):
    torch_model, torch_layers = build_torchvision_model(model_name)
    model = build_model(Architecture(model_name), NUM_CLASSES)
    assert count_parameters(model) == sum(tensor.numel() for tensor in torch_model.parameters())
    layers = list_layers_in_call_order(model, monkeypatch)
    for layer, torch_layer in zip(layers, torch_layers, strict=True):
        attribute_names = dict(ATTRIBUTE_BY_TORCH_KEY)
        if isinstance(layer, BatchNorm):
            attribute_names["weight"] = "scale"
        for key, tensor in torch_layer.state_dict().items():
            if key in attribute_names:
                getattr(layer, attribute_names[key]).set_value(to_jax_layout(tensor).numpy().copy())

    for image_size in cases.IMAGE_SIZES:
        pixels = cases.make_batch(image_size, 0)[0]
        expected = torch_model.eval()(normalize_pixels(pixels, torch.float32)).numpy()
        images = IMAGENET_PREPROCESSING(jax.numpy.asarray(pixels))
        actual_logits = [
            jax_trace.apply_module(model, ops, images, training=False)
            for ops in (CpuOps(), ReferenceOps())
        ]
        onnx_bytes = convert_to_onnx(model, image_size).SerializeToString()
        actual_logits.append(compile_onnx(onnx_bytes, len(pixels))(pixels)[0])
        max_error = max(np.linalg.norm(actual - expected) for actual in actual_logits)
        relative_error = max_error / np.linalg.norm(expected)
        print(f"\n{model_name} at {image_size} px: {relative_error:.1e}", end="")
        assert relative_error < 1e-4
        # The comparison is meaningful only if the logits depend on the image.
        assert np.linalg.norm(expected[0] - expected[1]) > 0.01 * np.linalg.norm(expected)
