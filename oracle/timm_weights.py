"""Generates seeded weights under timm's keys, and loads the logits that timm computed with them."""

import json
from pathlib import Path

import numpy as np
import safetensors.numpy
from flax import nnx

from lgffn_jax.artifacts.pretrained import SKIPPED, load_pretrained_source, load_pretrained_weights
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.base import assign_arrays, flatten_state
from lgffn_jax.models.registry import build_model
from oracle import cases

TIMM_NAMES = {"resnet18_stock": "resnet18", "resnet50": "resnet50", "pvt_v2_b1": "pvt_v2_b1"}
"""timm's model names, by lgffn_jax model name."""
RECORDING_PATH = Path(__file__).with_name("timm.json")
IMAGE_SIZE = 96
NUM_CLASSES = 5


def load_recording(model_name):
    """Loads the recorded state dict `shapes` and `logits` of a model in `TIMM_NAMES`."""
    return json.loads(RECORDING_PATH.read_text())[model_name]


def make_seeded_weights(shapes):
    """Generates a state dict of seeded NumPy arrays in PyTorch's layout, from `shapes` by key."""

    def make_weight(key, shape):
        """Generates the seeded array for a timm `key`, transposed to PyTorch's layout."""
        # `cases.make_weight` centers a vector on 1 if its key ends in "scale".
        seed_key = f"{key}.scale" if key.endswith(("weight", "running_var")) else key
        return cases.make_weight(seed_key, shape[::-1]).T.copy()

    return {
        key: make_weight(key, tuple(shape) or (1,)).reshape(shape) for key, shape in shapes.items()
    }


def load_timm_network(model_name, weights_path):
    """Builds an lgffn_jax network from a timm safetensors file, including its classification head.

    The importer skips heads, so this function assigns the head itself.
    """
    state_dict = safetensors.numpy.load_file(weights_path)
    head_name = "fc" if "fc.bias" in state_dict else "head"
    classes = list(map(str, range(len(state_dict[f"{head_name}.bias"]))))
    network = build_model(Architecture(model_name), len(classes))
    records = load_pretrained_weights(
        network, Architecture(model_name), classes, [load_pretrained_source(Path(weights_path))]
    )
    skipped_keys = {record.source_key for record in records if record.status == SKIPPED}
    assert {key for key in skipped_keys if "num_batches" not in key} == {
        f"{head_name}.weight",
        f"{head_name}.bias",
    }
    head_weights = {
        "linear.kernel": np.array(state_dict[f"{head_name}.weight"].T),
        "linear.bias": state_dict[f"{head_name}.bias"],
    }
    assign_arrays(network, flatten_state(nnx.state(network)) | head_weights)
    return network
