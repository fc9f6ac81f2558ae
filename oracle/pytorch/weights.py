"""Maps the PyTorch reference's tensors to the keys and layouts of lgffn_jax, and seeds them."""

import re

import torch

from oracle import cases

KEY_RENAME_RULES = [
    (r"stage\.0\.down\.bn", "stage.0.down.norm"),
    (r"stage\.(\d)\.down", r"resnet.stages.\1.downsample"),
    (r"stage\.(\d)\.res", r"resnet.stages.\1.blocks.layers"),
    (r"stage\.(\d)\.patches", r"pvt.stages.\1.embed"),
    (r"stage\.(\d)\.enc", r"pvt.stages.\1.encoders.layers"),
    (r"stage\.(\d)\.eq5", r"fuse_blocks.\1.global_to_local"),
    (r"stage\.(\d)\.eq6", r"fuse_blocks.\1.local_to_global"),
    (r"^(fuse.*\.w[kv])\.weight", r"\1"),
    ("^fc_x", "resnet.linear"),
    ("^fc_z", "pvt.linear"),
    ("^ln_z", "pvt.norm"),
    (r"\b(bn|ln)", "norm"),
    (r"\.sra\.", ".attention."),
    (r"\.sr\.", ".reduce."),
    (r"\.proj\.", "."),
    (r"\.wq", ".query"),
    (r"\.wk", ".key"),
    (r"\.wv", ".value"),
    (r"\.wo", ".out"),
    (r"\.fc1", ".feed_forward.expand"),
    (r"\.fc2", ".feed_forward.contract"),
    (r"(norm\d?)\.weight", r"\1.scale"),
    ("weight$", "kernel"),
    ("running_mean", "mean"),
    ("running_var", "variance"),
]
"""(pattern, replacement) pairs for `re.sub`, which apply in order."""


def rename_key(key, rules=KEY_RENAME_RULES):
    """Converts a PyTorch state dict key to the lgffn_jax key, by applying each of `rules`."""
    for pattern, replacement in rules:
        key = re.sub(pattern, replacement, key)
    return key


def to_jax_layout(tensor):
    """Returns a view of an OIHW convolution kernel as HWIO, or of a dense kernel transposed."""
    return tensor.permute(2, 3, 1, 0) if tensor.ndim == 4 else tensor.t()


def get_jax_layout_views(named_tensors, rules=KEY_RENAME_RULES):
    """Returns views of the floating-point (key, tensor) pairs, in lgffn_jax's keys and layouts."""
    return {
        rename_key(key, rules): to_jax_layout(tensor.detach())
        for key, tensor in named_tensors
        if tensor.is_floating_point()
    }


def assign_seeded_weights(model, rules=KEY_RENAME_RULES):
    """Overwrites the weights of `model` with those of `cases.make_weight`, and returns `model`."""
    for key, view in get_jax_layout_views(model.state_dict().items(), rules).items():
        view.copy_(torch.from_numpy(cases.make_weight(key, tuple(view.shape))))
    return model
