"""Traces timm's implementations of ResNet and PVTv2 with seeded weights."""

import timm
import torch

from oracle import cases, timm_weights
from oracle.pytorch.trace import normalize_pixels


@torch.no_grad()
def trace_timm_model(model_name):
    """Returns the state dict `shapes` and float32 `logits` of timm's version of `model_name`."""
    timm_name = timm_weights.TIMM_NAMES[model_name]
    model = timm.create_model(timm_name, num_classes=timm_weights.NUM_CLASSES).eval()
    shapes = {key: list(tensor.shape) for key, tensor in model.state_dict().items()}
    weights = timm_weights.make_seeded_weights(shapes)
    model.load_state_dict({key: torch.from_numpy(array) for key, array in weights.items()})
    logits = model(normalize_pixels(cases.make_batch(timm_weights.IMAGE_SIZE, 0)[0], torch.float32))
    return {"shapes": shapes, "logits": logits.tolist()}
