"""Writes tiny seeded ViTs in the timm and Hugging Face formats, and loads their recordings."""

import json
from pathlib import Path

import safetensors.numpy

from oracle import cases, timm_weights

FORMAT_NAMES = ("timm", "hugging_face")
RECORDING_PATH = Path(__file__).with_name("vits.json")
INPUT_PIXELS = cases.make_batch(56, 0)[0][:2]


def load_recording(format_name):
    """Loads a tiny ViT's tensor `shapes`, config `files` and `features` for `INPUT_PIXELS`."""
    return json.loads(RECORDING_PATH.read_text())[format_name]


def write_tiny_vit(directory, format_name="hugging_face"):
    """Creates and returns `directory`, with the weights and config files of a tiny ViT."""
    directory.mkdir(parents=True)
    weights = timm_weights.make_seeded_weights(load_recording(format_name)["shapes"])
    safetensors.numpy.save_file(weights, directory / "model.safetensors")
    for filename, content in load_recording(format_name)["files"].items():
        (directory / filename).write_text(json.dumps(content))
    return directory
