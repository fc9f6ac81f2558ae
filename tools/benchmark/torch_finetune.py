"""Implements a fine-tuning recipe in PyTorch, with no frozen weights: step, prediction and job.

    python -m tools.benchmark.torch_finetune RECIPE DATA OUT EPOCHS PRECISION MODE

It doesn't import JAX. RECIPE is a directory from `jax_runner.write_recipe_files`, and MODE is
"eager" or "compiled".
"""

import csv
import itertools
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from lgffn_jax.imaging.stain_normalization import DAB_VECTOR, EOSIN_VECTOR, HEMATOXYLIN_VECTOR
from lgffn_jax.models.architecture import IMAGENET_PREPROCESSING, Architecture
from lgffn_jax.system import allocator
from lgffn_jax.system.prefetch import map_in_threads
from tools.benchmark.cases import RECIPE_FILENAME, SPLITS, WEIGHTS_FILENAME
from tools.benchmark.torch_models import TorchNetwork, fold_batch_norms

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
INFERENCE_BATCH_SIZE = 256 if DEVICE == "cuda" else 8
STAIN_MATRIX = torch.tensor(
    np.array([HEMATOXYLIN_VECTOR, EOSIN_VECTOR, DAB_VECTOR], np.float32), device=DEVICE
)
INVERSE_STAIN_MATRIX = STAIN_MATRIX.inverse()
STAIN_SHIFT_RATIO = 0.2
PIXEL_MEAN = 255 * torch.tensor(IMAGENET_PREPROCESSING.mean, device=DEVICE)
PIXEL_STD = 255 * torch.tensor(IMAGENET_PREPROCESSING.std, device=DEVICE)


def _sample_symmetric_uniform(bound: float, *shape: int) -> Tensor:
    """Samples uniformly from `-bound` to `bound`."""
    return bound * (2 * torch.rand(shape, device=DEVICE) - 1)


def augment_images(
    x: Tensor, stain_strength: float, color_strength: float, blur_strength: float
) -> Tensor:
    """Applies the augmentation of `training/augment.py` to uint8 (batch, size, size, 3) images."""
    for transform in (lambda x: x.flip(1), lambda x: x.flip(2), lambda x: x.transpose(1, 2)):
        x = torch.where(_sample_symmetric_uniform(1, len(x), 1, 1, 1) > 0, transform(x), x)

    scales, shifts = _sample_symmetric_uniform(stain_strength, 2, len(x), 3)
    optical_density = -torch.log((x.flatten(1, 2).float() + 1) / 256)
    jittered_density = torch.baddbmm(
        (STAIN_SHIFT_RATIO * shifts @ STAIN_MATRIX)[:, None],
        optical_density,
        INVERSE_STAIN_MATRIX @ ((1 + scales)[..., None] * STAIN_MATRIX),
    )
    x = (256 * torch.exp(-jittered_density) - 1).clamp(0, 255).view(x.shape)

    saturation, contrast, brightness = _sample_symmetric_uniform(color_strength, 3, len(x), 1, 1, 1)
    gray = x.mean(3, keepdim=True)
    x = x + 2 * saturation * (x - gray)
    x = ((x + contrast * (x - gray.mean((1, 2), keepdim=True))) * (1 + brightness)).clamp(0, 255)

    padded = F.pad(x.permute(0, 3, 1, 2).contiguous(), (2, 2, 2, 2), "replicate")
    blurred = F.conv2d(padded, x.new_full((3, 1, 5, 5), 1 / 25), groups=3).permute(0, 2, 3, 1)
    blur_weights = _sample_symmetric_uniform(blur_strength, len(x), 1, 1, 1)
    return (x + blur_weights * (blurred - x)).clamp(0, 255)


def _normalize_pixels(pixels: Tensor) -> Tensor:
    """Standardizes NHWC pixels, and returns them as NCHW in channels-last memory."""
    return ((pixels - PIXEL_MEAN) / PIXEL_STD).contiguous().permute(0, 3, 1, 2)


def expand_tta_views(pixels: Tensor, view_count: int) -> Tensor:
    """Concatenates `view_count` (1, 2, 4 or 8) dihedral views of `pixels` along the batch axis."""
    transforms = lambda x: x.flip(1, 2), lambda x: x.transpose(1, 2), lambda x: x.flip(1)
    doubling_count = view_count.bit_length() - 1
    for transform in transforms[:doubling_count]:
        pixels = torch.cat([pixels, transform(pixels)])
    return pixels


class TorchFinetuner:
    """A recipe's PyTorch network, with its optimizer and the running average of its weights."""

    def __init__(
        self,
        recipe_directory: Path,
        precision: str,
        compiled: bool,
        weights_path: Path | None = None,
    ) -> None:
        """Loads the recipe, with `weights_path` instead of its initial weights if that is set."""
        torch.backends.cudnn.benchmark = True
        torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")
        torch.manual_seed(0)
        self.config = json.loads((recipe_directory / RECIPE_FILENAME).read_bytes())
        arrays = safetensors.numpy.load_file(weights_path or recipe_directory / WEIGHTS_FILENAME)
        architecture = Architecture.from_json(self.config["architecture"])
        self.network = TorchNetwork(architecture, arrays, DEVICE)
        self.dtype = getattr(torch, precision)
        self.image_size = self.config["image_size"]

        def compile_if_enabled(function: Any) -> Any:
            options = {"triton.cudagraphs": DEVICE == "cuda"}
            return torch.compile(function, options=options, dynamic=False) if compiled else function

        self._compute_head_logits = compile_if_enabled(self.network.compute_head_logits)
        self._augment_images = compile_if_enabled(augment_images)
        self.averaged_weights = {
            name: weight.clone() for name, weight in self.network.weights.items()
        }

    def initialize_optimizer(self, total_steps: int) -> None:
        """Creates AdamW, with a group per learning rate multiplier, and a one-cycle schedule."""
        train_config = self.config["train"]
        parameters_by_multiplier: dict[float, list[Tensor]] = {}
        for name, multiplier in self.config["learning_rate_multipliers"].items():
            parameter = self.network.weights[name].requires_grad_()
            parameters_by_multiplier.setdefault(multiplier, []).append(parameter)
        learning_rates = [
            multiplier * train_config["learning_rate"] for multiplier in parameters_by_multiplier
        ]
        groups = [{"params": parameters} for parameters in parameters_by_multiplier.values()]
        self._optimizer = torch.optim.AdamW(
            groups, weight_decay=train_config["weight_decay"], fused=True
        )
        self._scheduler = torch.optim.lr_scheduler.OneCycleLR(
            self._optimizer, learning_rates, total_steps + 1, pct_start=0.1, cycle_momentum=False
        )

    def train_step(
        self, pixels: Tensor, labels: Tensor, class_weights: Tensor | None = None
    ) -> None:
        """Augments a batch, takes one optimizer step, and updates `averaged_weights`."""
        weights = self.network.weights
        strengths = self.config["augment"]
        images = self._augment_images(
            pixels, strengths["stain"], strengths["colour"], strengths["blur"]
        )
        self._optimizer.zero_grad()
        with torch.autocast(DEVICE, torch.bfloat16, enabled=self.dtype == torch.bfloat16):
            head_logits = self._compute_head_logits(
                weights, _normalize_pixels(images), training=True
            )
            losses = torch.stack(
                [F.cross_entropy(logits, labels, class_weights) for logits in head_logits]
            )
        losses.mean().backward()
        self._optimizer.step()
        with torch.no_grad():
            step_index = self._scheduler.last_epoch
            update_fraction = 1 / (1 + step_index / 8)
            torch._foreach_lerp_(
                list(self.averaged_weights.values()), list(weights.values()), update_fraction
            )
        self._scheduler.step()

    def get_inference_weights(self) -> dict[str, Tensor]:
        """Returns `averaged_weights` with BatchNorm folded, cast to the inference dtype."""
        return {
            name: weight.to(self.dtype)
            for name, weight in fold_batch_norms(self.averaged_weights).items()
        }

    @torch.no_grad()
    def compute_logits(self, weights: dict[str, Tensor], pixels: Tensor, view_count: int) -> Tensor:
        """Returns the logits of `pixels`, averaged over the heads and `view_count` TTA views."""
        images = _normalize_pixels(expand_tta_views(pixels.to(DEVICE), view_count)).to(self.dtype)
        head_logits = self._compute_head_logits(weights, images, training=False)
        view_logits = torch.stack(head_logits).float().mean(0)
        return view_logits.unflatten(0, (view_count, -1)).mean(0).cpu()

    def iter_image_batches(self, paths: Sequence[Any], batch_size: int) -> Iterator[Tensor]:
        """Decodes and resizes images in background threads, and returns their uint8 batches."""

        def read_batch(batch_paths: Sequence[Any]) -> Tensor:
            size = self.image_size, self.image_size
            images = [
                Image.open(path).convert("RGB").resize(size, Image.Resampling.BICUBIC)
                for path in batch_paths
            ]
            return torch.from_numpy(np.array(images))

        return map_in_threads(read_batch, itertools.batched(paths, batch_size), prefetch_count=16)

    def predict_to_csv(
        self, weights: dict[str, Tensor], paths: Sequence[Any], csv_path: Path, batch_size: int
    ) -> np.ndarray:
        """Writes predictions for the image files to `csv_path`, and returns the probabilities.

        `batch_size` counts each TTA view as one image.
        """
        view_count = self.config["model"]["views"]
        batches = self.iter_image_batches(paths, max(1, batch_size // view_count))
        logits = torch.cat([self.compute_logits(weights, pixels, view_count) for pixels in batches])
        probabilities = logits.softmax(1)
        with csv_path.open("w", newline="") as file:
            predictions = probabilities.argmax(1).tolist()
            csv.writer(file).writerows(
                zip(paths, predictions, *probabilities.T.tolist(), strict=True)
            )
        return probabilities.numpy()


def run_job(
    recipe_directory: Path,
    data_directory: Path,
    output_directory: Path,
    epochs: int,
    precision: str,
    compiled: bool,
) -> None:
    """Trains from image files and writes test metrics, validating and saving after each epoch."""
    from sklearn.metrics import roc_auc_score

    finetuner = TorchFinetuner(recipe_directory, precision, compiled)
    train_paths, validation_paths, test_paths = (
        sorted((data_directory / split).glob("*/*")) for split in SPLITS
    )
    classes = sorted({path.parent.name for path in train_paths})

    def encode_labels(paths: list[Path]) -> Tensor:
        return torch.tensor([classes.index(path.parent.name) for path in paths])

    def load_pixels(paths: list[Path]) -> Tensor:
        return torch.cat(list(finetuner.iter_image_batches(paths, batch_size=32))).to(DEVICE)

    train_labels = encode_labels(train_paths).to(DEVICE)
    validation_labels = encode_labels(validation_paths)
    test_labels = encode_labels(test_paths)
    train_pixels = load_pixels(train_paths)
    validation_pixels = load_pixels(validation_paths)
    batch_size = finetuner.config["train"]["batch_size"]
    steps_per_epoch = len(train_labels) // batch_size
    class_counts = train_labels.bincount().float()
    finetuner.initialize_optimizer(epochs * steps_per_epoch)
    for _ in range(epochs):
        permutation = torch.randperm(len(train_labels), device=DEVICE)
        for indices in permutation.split(batch_size)[:steps_per_epoch]:
            class_weights = class_counts.mean() / class_counts
            finetuner.train_step(train_pixels[indices], train_labels[indices], class_weights)
        weights = finetuner.get_inference_weights()
        logits = torch.cat(
            [
                finetuner.compute_logits(weights, pixels, view_count=1)
                for pixels in validation_pixels.split(INFERENCE_BATCH_SIZE)
            ]
        )
        print(f"Validation loss {F.cross_entropy(logits, validation_labels):.4f}", flush=True)
        torch.save(finetuner.averaged_weights, output_directory / "model.pt")
    probabilities = finetuner.predict_to_csv(
        weights, test_paths, output_directory / "predictions.csv", INFERENCE_BATCH_SIZE
    )
    metrics = {
        "accuracy": float(np.mean(probabilities.argmax(1) == test_labels.numpy())),
        "roc_auc": float(roc_auc_score(test_labels, probabilities[:, 1])),
    }
    (output_directory / "metrics.json").write_text(json.dumps(metrics))


def main() -> None:
    """Runs the job that the command line describes."""
    # PyTorch also gets the allocator settings of the `lgffn` command.
    allocator.disable_heap_trimming()
    allocator.enable_huge_pages()
    *directories, epochs, precision, mode = sys.argv[1:]
    recipe_directory, data_directory, output_directory = map(Path, directories)
    run_job(
        recipe_directory,
        data_directory,
        output_directory,
        epochs=int(epochs),
        precision=precision,
        compiled=mode == "compiled",
    )


if __name__ == "__main__":
    main()
