"""Traces the PyTorch reference on the shared inputs, as `oracle.jax_trace` traces lgffn_jax."""

import torch
import torch.nn.functional as F

from oracle import cases
from oracle.pytorch.network import LGFFN, flatten_feature_map, unflatten_tokens
from oracle.pytorch.weights import assign_seeded_weights, get_jax_layout_views


def to_channels_first(array):
    """Converts an NHWC NumPy array to an NCHW tensor."""
    return torch.from_numpy(array).permute(0, 3, 1, 2)


def to_channels_last(tensor):
    """Converts an NCHW tensor to an NHWC NumPy array."""
    return tensor.detach().permute(0, 2, 3, 1).numpy()


def normalize_pixels(pixels, dtype):
    """Applies the equivalent of torchvision's ToTensor and Normalize, with ImageNet statistics."""
    mean = torch.tensor([0.485, 0.456, 0.406], dtype=dtype)[:, None, None]
    std = torch.tensor([0.229, 0.224, 0.225], dtype=dtype)[:, None, None]
    return (to_channels_first(pixels).to(dtype) / 255 - mean) / std


@torch.no_grad()
def trace_logits(image_size):
    """Traces the logits of the LGFFN and of each branch alone, in evaluation mode and float32."""
    model = assign_seeded_weights(LGFFN()).eval()
    images = normalize_pixels(cases.make_batch(image_size, 0)[0], torch.float32)
    resnet_logits, pvt_logits = model.compute_branch_logits(images, use_fusion=False)
    logits_by_model = {"lgffn": model(images), "resnet18": resnet_logits, "pvt_tiny": pvt_logits}
    return {
        f"logits/{name}": logits.double().numpy().ravel()
        for name, logits in logits_by_model.items()
    }


@torch.no_grad()
def trace_blocks(image_size):
    """Traces the output of each block in isolation, in training mode and float64."""
    trace = {}
    for stage_index, stage in enumerate(assign_seeded_weights(LGFFN()).double().stage):
        stage_input, x, z = map(to_channels_first, cases.make_block_inputs(image_size, stage_index))
        grid_shape = x.shape[2:]
        x_tokens = flatten_feature_map(x)
        z_tokens = flatten_feature_map(z)
        outputs = {
            "downsample": stage.down(stage_input),
            "embed": unflatten_tokens(stage.patches(stage_input), grid_shape),
        }
        for index, block in enumerate(stage.res):
            outputs[f"residual{index}"] = block(x)
        for index, layer in enumerate(stage.enc):
            outputs[f"encoder{index}"] = unflatten_tokens(layer(z_tokens, grid_shape), grid_shape)
        for name, output in outputs.items():
            trace[f"block/{stage_index}.{name}"] = to_channels_last(output)
        fused_tokens = torch.stack(
            [stage.eq5(x_tokens, z_tokens, grid_shape), stage.eq6(z_tokens, x_tokens, grid_shape)]
        )
        trace[f"block/{stage_index}.fuse"] = fused_tokens.unflatten(2, grid_shape).numpy()
    return trace


def trace_training(image_size):
    """Traces `STEP_COUNT` AdamW steps in float64.

    The trace has the first step's gradients, the losses, the final batch norm statistics and the
    total weight updates.
    """

    def build_trace_entries(category, named_tensors):
        """Copies `named_tensors` to arrays in lgffn_jax's layouts, keyed by `category/key`."""
        return {
            f"{category}/{key}": view.numpy().copy()
            for key, view in get_jax_layout_views(named_tensors).items()
        }

    model = assign_seeded_weights(LGFFN()).double()
    trace = {}
    losses = []
    initial_weights = build_trace_entries("update", model.named_parameters())
    optimizer = torch.optim.AdamW(
        model.parameters(), cases.LEARNING_RATE, weight_decay=cases.WEIGHT_DECAY
    )
    for step in range(cases.STEP_COUNT):
        pixels, labels = cases.make_batch(image_size, step)
        optimizer.zero_grad()
        logits = model(normalize_pixels(pixels, torch.float64))
        loss = F.cross_entropy(logits, torch.from_numpy(labels).long())
        loss.backward()
        losses.append(loss.detach())
        if step == 0:
            gradients = [(key, parameter.grad) for key, parameter in model.named_parameters()]
            trace |= build_trace_entries("gradient", gradients)
            gradient_norm = torch.nn.utils.get_total_norm([gradient for _, gradient in gradients])
            trace["loss/gradient_norm"] = gradient_norm[None].numpy()
        optimizer.step()
    trace["loss/steps"] = torch.stack(losses).numpy()
    trace |= build_trace_entries("statistics", model.named_buffers())
    final_weights = build_trace_entries("update", model.named_parameters())
    return trace | {
        key: cases.compute_weight_update(key, initial_weights[key], final_weights[key])
        for key in initial_weights
    }


def trace_grad_cam(image_size):
    """Traces Grad-CAM for each branch and class in float64.

    It follows the standard PyTorch method: forward hooks on the last layers, and a backward pass
    for each class.
    """
    model = assign_seeded_weights(LGFFN()).double().eval()
    activations = {}
    trace = {}

    def register_activation_hook(layer, branch):
        """Makes each forward pass store the output of `layer` in `activations[branch]`."""
        layer.register_forward_hook(
            lambda _module, _inputs, output: activations.update({branch: output})
        )

    register_activation_hook(model.stage[-1].res[-1], "local")
    register_activation_hook(model.ln_z, "global")
    logits = model(normalize_pixels(cases.make_batch(image_size, 0)[0], torch.float64))
    grid_shape = activations["local"].shape[2:]
    for target_class in range(2):
        score = (logits[:, target_class] - logits.mean(1)).sum()
        for branch, activation in activations.items():
            (gradient,) = torch.autograd.grad(score, activation, retain_graph=True)
            if branch == "global":
                activation = unflatten_tokens(activation, grid_shape)
                gradient = unflatten_tokens(gradient, grid_shape)
            cam = F.relu((gradient.mean((2, 3), keepdim=True) * activation).sum(1))
            # Multiplying by the number of grid cells expresses the map in logits.
            trace[f"grad_cam/{branch}.{target_class}"] = cam.detach().numpy() * grid_shape.numel()
    return trace


def compute_full_trace(image_size):
    """Merges the traces of the logits, Grad-CAM, the blocks and training."""
    return (
        trace_logits(image_size)
        | trace_grad_cam(image_size)
        | trace_blocks(image_size)
        | trace_training(image_size)
    )
