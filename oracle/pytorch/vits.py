"""Builds ViTs with the pathology encoders' configs in timm and Transformers, and saves them."""

import json
import tempfile
from pathlib import Path

import safetensors.torch
import timm
import torch
import transformers

from oracle import timm_weights, tiny_vits

IMAGENET_STATISTICS = {"mean": [0.485, 0.456, 0.406], "std": [0.229, 0.224, 0.225]}
SWIGLU_KWARGS = {"mlp_layer": timm.layers.SwiGLUPacked, "act_layer": torch.nn.SiLU}
VIRCHOW_KWARGS = {"init_values": 1e-5, "mlp_ratio": 5.3375, "global_pool": ""}
UNI2_KWARGS = {"embed_dim": 1536, "num_heads": 24, "mlp_ratio": 2.66667 * 2, "init_values": 1e-5}
# Each value is (timm architecture, `model_args` in config.json, arguments that users must add).
TIMM_CONFIGS = {
    "UNI": ("vit_large_patch16_224", {}, {"init_values": 1e-5}),
    "UNI2-h": (
        "vit_giant_patch14_224",
        {},
        {**UNI2_KWARGS, **SWIGLU_KWARGS, "no_embed_class": True, "reg_tokens": 8},
    ),
    "Virchow": ("vit_huge_patch14_224", VIRCHOW_KWARGS, SWIGLU_KWARGS),
    "Virchow2": ("vit_huge_patch14_224", {**VIRCHOW_KWARGS, "reg_tokens": 4}, SWIGLU_KWARGS),
    "H-optimus-0": ("vit_giant_patch14_reg4_dinov2", {"img_size": 224}, {"init_values": 1e-5}),
    "vit_small_patch8_224.lunit_dino": ("vit_small_patch8_224", {}, {}),
    "H0-mini": (
        "vit_base_patch14_reg4_dinov2",
        {"img_size": 224, "mlp_ratio": 5.33334, "global_pool": ""},
        SWIGLU_KWARGS,
    ),
    "mSTAR": ("vit_large_patch16_224", {}, {"init_values": 1e-5}),
    "vit_large_patch14_reg4_224.kaiko_ai_towards_large_pathology_fms": (
        "vit_large_patch14_reg4_dinov2",
        {"img_size": 518},
        {},
    ),
}
DINOV2_GIANT_KWARGS = {"hidden_size": 1536, "num_attention_heads": 24, "use_swiglu_ffn": True}
# Each value is (prefix of the Transformers class names, arguments of the config class).
HUGGING_FACE_CONFIGS = {
    "phikon": ("ViT", {}),
    "phikon-v2": ("Dinov2", {"hidden_size": 1024, "num_attention_heads": 16, "patch_size": 16}),
    "hibou-b": ("Dinov2WithRegisters", {"use_swiglu_ffn": True, "patch_size": 14}),
    "midnight": ("Dinov2", {**DINOV2_GIANT_KWARGS, "image_size": 518}),
}


@torch.no_grad()
def _perturb_parameters(model):
    """Adds noise to scales, biases and tokens, doubles the query weights, and sets evaluation mode.

    Newly initialized values are constant or near zero, which would hide swapped tensors.
    """
    for key, parameter in model.named_parameters():
        if parameter.ndim in (1, 3):
            parameter += 0.2 * torch.randn_like(parameter)
        elif "qkv" in key or "query" in key or "q_proj" in key:
            parameter *= 2
    return model.eval()


def save_timm_vit(directory, architecture, model_args, extra_kwargs):
    """Builds a two-block timm ViT and saves it. Its config.json omits `extra_kwargs`.

    Returns:
        A function from images to output tokens, and the number of tokens before the patch tokens.
    """
    common_kwargs = {"depth": 2, "num_classes": 0, "dynamic_img_size": True}
    model = _perturb_parameters(
        timm.create_model(architecture, **model_args, **extra_kwargs, **common_kwargs)
    )
    directory.mkdir(parents=True, exist_ok=True)
    safetensors.torch.save_file(model.state_dict(), directory / "model.safetensors")
    data_config = {"input_size": [3, 224, 224], **IMAGENET_STATISTICS}
    config = {"architecture": architecture, "model_args": model_args, "pretrained_cfg": data_config}
    (directory / "config.json").write_text(json.dumps(config))
    return model.forward_features, model.num_prefix_tokens


def save_hugging_face_vit(directory, class_prefix, config_kwargs):
    """Builds a two-block Transformers ViT of the class `{class_prefix}Model`, and saves it.

    Returns:
        A function from images to output tokens, and the number of tokens before the patch tokens.
    """
    config = getattr(transformers, f"{class_prefix}Config")(num_hidden_layers=2, **config_kwargs)
    model = _perturb_parameters(getattr(transformers, f"{class_prefix}Model")(config))
    model.save_pretrained(directory)
    preprocessor_config = {
        "size": 224,
        "image_mean": IMAGENET_STATISTICS["mean"],
        "image_std": IMAGENET_STATISTICS["std"],
    }
    (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor_config))
    return build_token_extractor(model), 1 + getattr(config, "num_register_tokens", 0)


def build_token_extractor(model):
    """Builds a function from images of any size to a Transformers ViT's output tokens."""
    kwargs = {"interpolate_pos_encoding": True} if model.config.model_type == "vit" else {}
    return lambda images: model(images, **kwargs).last_hidden_state


@torch.no_grad()
def extract_features(extract_tokens, num_prefix_tokens, pixels, mean, std):
    """Returns each image's class token, concatenated with the mean of its patch tokens."""
    images = (torch.tensor(pixels) / 255 - torch.tensor(mean)) / torch.tensor(std)
    tokens = extract_tokens(images.permute(0, 3, 1, 2))
    return torch.cat([tokens[:, 0], tokens[:, num_prefix_tokens:].mean(1)], 1).numpy()


def trace_tiny_vits():
    """Traces tiny seeded ViTs in timm and Transformers, for the tests that run without PyTorch.

    Returns:
        For each format name, the tensor `shapes`, the config `files` and the `features`.
    """
    timm_kwargs = {
        "embed_dim": 16,
        "num_heads": 2,
        "img_size": 32,
        "reg_tokens": 2,
        "init_values": 1.0,
    }
    hugging_face_kwargs = {"hidden_size": 16, "num_attention_heads": 2, "image_size": 70}
    with tempfile.TemporaryDirectory() as temp_directory:
        directories = {name: Path(temp_directory, name) for name in tiny_vits.FORMAT_NAMES}
        save_timm_vit(directories["timm"], "vit_small_patch8_224", timm_kwargs, SWIGLU_KWARGS)
        save_hugging_face_vit(directories["hugging_face"], "Dinov2", hugging_face_kwargs)
        traces = {}
        for format_name, directory in directories.items():
            state_dict = safetensors.torch.load_file(directory / "model.safetensors")
            shapes = {key: list(tensor.shape) for key, tensor in state_dict.items()}
            weights = {
                key: torch.tensor(array)
                for key, array in timm_weights.make_seeded_weights(shapes).items()
            }
            if format_name == "timm":
                kwargs = {"depth": 2, "num_classes": 0, "dynamic_img_size": True, **SWIGLU_KWARGS}
                model = timm.create_model("vit_small_patch8_224", **timm_kwargs, **kwargs)
                model.load_state_dict(weights)
                extract_tokens = model.eval().forward_features
                num_prefix_tokens = 1 + timm_kwargs["reg_tokens"]
            else:
                safetensors.torch.save_file(weights, directory / "model.safetensors")
                model = transformers.AutoModel.from_pretrained(directory)
                extract_tokens = build_token_extractor(model)
                num_prefix_tokens = 1
            traces[format_name] = {
                "shapes": shapes,
                "files": {
                    path.name: json.loads(path.read_text()) for path in directory.glob("*.json")
                },
                "features": extract_features(
                    extract_tokens, num_prefix_tokens, tiny_vits.INPUT_PIXELS, **IMAGENET_STATISTICS
                ).tolist(),
            }
    return traces
