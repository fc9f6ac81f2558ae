"""Defines the interface of every model, and helpers that address its weights by name."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax import Array
from jaxtyping import Float

from lgffn_jax.compute.ops.reference import ReferenceOps, promote_to_float32
from lgffn_jax.models.architecture import IMAGENET_PREPROCESSING, Preprocessing
from lgffn_jax.models.layers import Layer

Images = Float[Array, "batch height width 3"]
FeatureMaps = dict[str, Array]
Logits = Float[Array, "batch classes"]
Embeddings = Float[Array, "batch features"]
BRANCH_PREFIXES = ("resnet.", "pvt.", "vit.")


class Classifier(nnx.Module):
    """The base class of every model: named feature maps, followed by a classification head."""

    preprocessing: Preprocessing = IMAGENET_PREPROCESSING
    """The conversion from a stored batch to the input of `forward_features`."""

    def forward_features(self, images: Images) -> FeatureMaps:
        """Returns each branch's final (batch, height, width, channels) feature map, by name."""
        raise NotImplementedError

    def forward_features_with_attention(self, images: Images) -> tuple[FeatureMaps, FeatureMaps]:
        """Returns the feature maps, and the attention maps of a model that has fusion.

        There is one (batch, rows, columns, stages) attention map per fusion direction.
        """
        return self.forward_features(images), {}

    def forward_head(self, features: FeatureMaps, dropout_key: Array | None = None) -> Logits:
        """Computes the logits from the feature maps.

        A head must end in a layer named `linear`, which runs in float32 and is the only layer that
        depends on the number of classes.
        """
        raise NotImplementedError

    def forward_training_heads(
        self, features: FeatureMaps, dropout_key: Array | None = None
    ) -> tuple[Logits, ...]:
        """Returns the logits of each head with a separate loss. Their mean is `forward_head`."""
        return (self.forward_head(features, dropout_key),)

    def __call__(self, images: Images, dropout_key: Array | None = None) -> Logits:
        """Computes the logits of preprocessed `images`. Dropout applies only with `dropout_key`."""
        return self.forward_head(self.forward_features(images), dropout_key)


def global_average_pool(feature_map: Array) -> Embeddings:
    """Averages `feature_map` over its spatial axes, in at least float32."""
    return promote_to_float32(feature_map).mean((1, 2))


def compute_embeddings(features: FeatureMaps) -> Embeddings:
    """Concatenates the pooled feature maps, `local` before `global` however JAX orders the dict."""
    return jnp.concatenate(
        [global_average_pool(features[name]) for name in sorted(features, reverse=True)], 1
    )


def clone_with_ops[Module: nnx.Module](
    module: Module, ops: ReferenceOps, *, training: bool
) -> Module:
    """Returns a copy of `module` with `ops` and `training` set on every `Layer`."""
    clone = nnx.clone(module)
    # bfloat16 would round a logit of 8 by up to 0.03, and the last layer has negligible cost.
    float32_ops = dataclasses.replace(ops, bfloat16=False)
    for path, layer in nnx.iter_modules(clone):
        if isinstance(layer, Layer):
            layer.ops = float32_ops if path[-1:] == ("linear",) else ops
            layer.training = training
    return clone


def flatten_state(state: nnx.State) -> dict[str, Any]:
    """Returns the arrays by dotted name, such as `resnet.stages.0.downsample.conv.kernel`."""
    flat_state = nnx.to_flat_state(state)
    return {".".join(map(str, path)): variable.get_value() for path, variable in flat_state}


def format_key_path(path: jax.tree_util.KeyPath) -> str:
    """Formats the path of a pytree leaf as the dotted name that `flatten_state` uses."""
    return jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value")


def strip_branch_prefix(name: str) -> str:
    """Removes the encoder and branch prefixes, so a weight has one name in or outside an LGFFN."""
    name = name.removeprefix("encoder.")
    return name.partition(".")[2] if name.startswith(BRANCH_PREFIXES) else name


def validate_array_shapes(expected: Mapping[str, Any], actual: Mapping[str, Any]) -> None:
    """Raises `ValueError` unless the arrays in `actual` have the `expected` names and shapes."""
    expected_shapes = {(name, array.shape) for name, array in expected.items()}
    mismatches = expected_shapes ^ {(name, array.shape) for name, array in actual.items()}
    if mismatches:
        raise ValueError(
            f"{len(mismatches)} array names or shapes don't match the network's, "
            f"such as {min(mismatches)}"
        )


def assign_arrays(module: nnx.Module, arrays: Mapping[str, Any]) -> None:
    """Sets the weights of `module` from arrays by dotted name: the inverse of `flatten_state`.

    Raises:
        ValueError: The names or shapes of `arrays` don't exactly match those of `module`.
    """
    state = nnx.state(module)
    validate_array_shapes(flatten_state(state), arrays)
    for path, variable in nnx.to_flat_state(state):
        variable.set_value(arrays[".".join(map(str, path))])
    nnx.update(module, state)


def count_parameters(module: nnx.Module) -> int:
    """Returns the number of scalar parameters, excluding batch statistics."""
    return sum(leaf.size for leaf in jax.tree.leaves(nnx.state(module, nnx.Param)))
