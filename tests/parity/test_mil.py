"""Compares the MIL models on padded bags in JAX with PyTorch on unpadded bags."""

import jax
import numpy as np
import optax
import pytest
import torch
from flax import nnx

from lgffn_jax.compute.ops.cpu import CpuOps
from lgffn_jax.compute.ops.reference import ReferenceOps
from lgffn_jax.data.bags import BagBatch
from lgffn_jax.models.base import clone_with_ops, flatten_state
from lgffn_jax.models.mil import MIL_MODELS
from oracle.pytorch.mil import TorchMilNetwork
from tests.support.mil_models import build_random_mil_network

TILE_COUNTS = np.array([1, 77, 256])
LABELS = np.array([2, 0, 1])
FEATURE_DIM = 384
NUM_CLASSES = 3


def convert_to_state_dict(state):
    return {
        key.replace("kernel", "weight"): torch.tensor(np.array(array).T)
        for key, array in flatten_state(state).items()
    }


@pytest.mark.parametrize("ops", [ReferenceOps(), CpuOps()], ids=["reference", "cpu"])
@pytest.mark.parametrize("model_name", MIL_MODELS)
def test_logits_and_gradients_match_pytorch(model_name, ops):
    features = np.random.default_rng(0).standard_normal((3, 256, FEATURE_DIM), np.float32)
    network = build_random_mil_network(model_name, FEATURE_DIM, NUM_CLASSES)
    network = clone_with_ops(network, ops, training=False)
    graph, parameters, batch_stats = nnx.split(network, nnx.Param, ...)

    def compute_loss(parameters):
        bags = BagBatch(features, np.arange(256) < TILE_COUNTS[:, None])
        logits = nnx.merge(graph, parameters, batch_stats)(bags)
        return optax.softmax_cross_entropy_with_integer_labels(logits, LABELS).mean(), logits

    gradients, logits = jax.jit(jax.grad(compute_loss, has_aux=True))(parameters)

    torch_network = TorchMilNetwork(model_name, FEATURE_DIM, NUM_CLASSES)
    torch_network.load_state_dict(convert_to_state_dict(nnx.state(network)))
    bags = zip(torch.tensor(features), TILE_COUNTS, strict=True)
    expected_logits = torch.stack([torch_network(bag[:tile_count]) for bag, tile_count in bags])
    torch.nn.functional.cross_entropy(expected_logits, torch.tensor(LABELS)).backward()
    np.testing.assert_allclose(logits, expected_logits.detach(), rtol=0, atol=1e-5)
    expected_gradients = {key: tensor.grad for key, tensor in torch_network.named_parameters()}
    assert all(gradient.abs().max() > 1e-3 for gradient in expected_gradients.values())
    torch.testing.assert_close(
        convert_to_state_dict(gradients), expected_gradients, rtol=0, atol=1e-5
    )
