"""Defines the benchmarks against PyTorch, and what the runners of both libraries share."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lgffn_jax.data.discovery import iter_image_paths

LGFFN_JAX = "lgffn_jax"
PYTORCH = "PyTorch"
HEADLINE_IMAGE_SIZE = 160
HEADLINE_BATCH_SIZE = 32
PAPER_RECIPE = "paper"
RECIPE_NAMES = (
    "finetune:resnet18_stock",
    "compact",
    "finetune:vit",
    "finetune",
    "finetune:lgffn_vit",
)
PYTORCH_EPOCHS = 6
"""The epochs of conventional full fine-tuning (no frozen weights) that reach the same metrics."""
SPLITS = ("train", "valid", "test")
RECIPE_FILENAME = "recipe.json"
WEIGHTS_FILENAME = "weights.safetensors"
GPU_STEPS_PER_ROUND = 20
GPU_FILES_PER_ROUND = 2048

Workload = Callable[[], int]
"""A function that runs one timed round to completion and returns the number of images in it."""
Benchmark = tuple[str, list["Variant"]]
"""A benchmark's title, which `--only` matches, and the variants that it compares."""


class BenchmarkInputs(NamedTuple):
    """The directories that a variant reads."""

    model_directory: Path | None
    image_directory: Path | None
    recipe_directory: Path | None = None
    """The output of `jax_runner.write_recipe_files`: a recipe's config and initial weights."""


@dataclasses.dataclass(frozen=True)
class Variant:
    """One library and configuration that a benchmark times."""

    library: str
    task: str
    """One of "train", "predict", "embed" and "job" (end-to-end training and testing)."""
    precision: str
    image_size: int = 0
    """The size in pixels, or 0 for the recipe's."""
    batch_size: int = 0
    """The number of images, or 0 for the recipe's or the predictor's."""
    compiled: bool = False
    """Whether PyTorch uses `torch.compile`."""
    recipe: str = PAPER_RECIPE
    full_workload: bool = False
    """Whether lgffn_jax trains all weights and runs all TTA views, as PyTorch always does."""

    @property
    def name(self) -> str:
        """The label of the variant's row in the results table."""
        labels = [f"{self.library} {self.precision}"]
        if self.compiled:
            labels.append("compiled")
        if self.task in ("predict", "embed") and self.batch_size > 0:
            labels.append(f"batch {self.batch_size}")
        if self.library == LGFFN_JAX and self.recipe != PAPER_RECIPE and self.task == "train":
            labels.append("all weights" if self.full_workload else "first stage frozen")
        elif self.full_workload:
            labels.append("all TTA views")
        return ", ".join(labels)


def select_pretrained_names(parameter_names: Iterable[str]) -> list[str]:
    """Returns the parameters that a recipe loads from published weights: all but PVT and fusion."""
    return [name for name in parameter_names if not name.startswith(("pvt.", "fuse_blocks."))]


def iter_round_paths(
    image_directory: Path, on_gpu: bool, cpu_file_count: int
) -> Iterator[tuple[str, ...]]:
    """Returns an endless iterator of each round's image paths. All are used before any repeats."""
    paths = list(iter_image_paths(image_directory))
    random.Random(0).shuffle(paths)
    file_count = GPU_FILES_PER_ROUND if on_gpu else cpu_file_count
    return itertools.batched(itertools.cycle(paths), min(len(paths), file_count))


def define_benchmarks(
    on_gpu: bool, has_bfloat16: bool, compile_scope: str
) -> dict[str, list[Variant]]:
    """Returns the variants of each benchmark by title, the most important benchmark first.

    Args:
        on_gpu: Whether the benchmarks run on a GPU.
        has_bfloat16: Whether the device has bfloat16 instructions. Without them, PyTorch's
            bfloat16 is 100 times slower and "auto" means float32, so each library gets one variant.
        compile_scope: The benchmarks that also time `torch.compile`: "headline", "all" or "none".
    """
    torch_precisions = ["float32", "bfloat16"] if has_bfloat16 else ["float32"]
    jax_precisions = ["auto", "float32"] if has_bfloat16 else ["auto"]

    def list_torch_variants(
        task: str,
        image_size: int = 0,
        batch_size: int = 0,
        *,
        is_headline: bool = False,
        recipe: str = PAPER_RECIPE,
    ) -> list[Variant]:
        """Lists a PyTorch variant for each precision, in eager mode and optionally compiled."""
        also_compiled = compile_scope == "all" or (compile_scope == "headline" and is_headline)
        compile_modes = (False, True) if also_compiled else (False,)
        # The slower precision is timed only for the paper's recipe, which uses float32.
        is_paper_network = recipe == PAPER_RECIPE and task != "embed"
        precisions = torch_precisions if is_paper_network else torch_precisions[-1:]
        return [
            Variant(PYTORCH, task, precision, image_size, batch_size, compiled, recipe)
            for compiled, precision in itertools.product(compile_modes, precisions)
        ]

    def list_torch_predictors(
        image_size: int = 0, *, is_headline: bool, recipe: str = PAPER_RECIPE
    ) -> list[Variant]:
        """Lists the PyTorch prediction variants at the device's batch size, and at 32."""
        batch_size = 256 if on_gpu else 8
        return [
            *list_torch_variants(
                "predict", image_size, batch_size, is_headline=is_headline, recipe=recipe
            ),
            *list_torch_variants("predict", image_size, batch_size=32, recipe=recipe),
        ]

    def define_training(image_size: int, batch_size: int) -> Benchmark:
        is_headline = (image_size, batch_size) == (HEADLINE_IMAGE_SIZE, HEADLINE_BATCH_SIZE)
        variants = [
            Variant(LGFFN_JAX, "train", precision, image_size, batch_size)
            for precision in jax_precisions
        ]
        variants += list_torch_variants("train", image_size, batch_size, is_headline=is_headline)
        return f"Training, {image_size} px, batch {batch_size}", variants

    def define_prediction(image_size: int) -> Benchmark:
        precisions = jax_precisions if on_gpu else [*jax_precisions, "int8"]
        variants = [
            Variant(LGFFN_JAX, "predict", precision, image_size) for precision in precisions
        ]
        variants += list_torch_predictors(image_size, is_headline=image_size == HEADLINE_IMAGE_SIZE)
        return f"Prediction, {image_size} px", variants

    def define_feature_extraction(image_size: int) -> Benchmark:
        return f"Features, {image_size} px", [
            Variant(LGFFN_JAX, "embed", "auto", image_size),
            *list_torch_variants("embed", image_size, batch_size=32, is_headline=True),
            *list_torch_variants("embed", image_size, batch_size=8),
        ]

    def list_jax_recipe_variants(task: str, recipe: str) -> list[Variant]:
        """Lists the lgffn_jax variants of `recipe`, without and with `full_workload`."""
        return [
            Variant(LGFFN_JAX, task, "auto", recipe=recipe, full_workload=full_workload)
            for full_workload in (False, True)
        ]

    def define_recipe_benchmarks(recipe: str) -> list[Benchmark]:
        """Defines the training step, end-to-end job and prediction benchmarks of `recipe`."""
        step_variants = list_jax_recipe_variants("train", recipe)
        step_variants += list_torch_variants("train", is_headline=True, recipe=recipe)
        prediction_variants = list_jax_recipe_variants("predict", recipe)
        prediction_variants += list_torch_predictors(is_headline=True, recipe=recipe)
        return [
            (f"Step of {recipe}", step_variants),
            (f"Job of {recipe}", list_torch_variants("job", recipe=recipe)[:1]),
            (f"Prediction by {recipe}", prediction_variants),
        ]

    return dict(
        [
            define_training(HEADLINE_IMAGE_SIZE, HEADLINE_BATCH_SIZE),
            define_prediction(HEADLINE_IMAGE_SIZE),
            *itertools.chain.from_iterable(map(define_recipe_benchmarks, RECIPE_NAMES)),
            define_training(96, batch_size=64),
            define_training(224, batch_size=64 if on_gpu else 8),
            define_training(HEADLINE_IMAGE_SIZE, batch_size=256 if on_gpu else 16),
            define_prediction(96),
            define_prediction(224),
            define_feature_extraction(112),
            define_feature_extraction(224),
        ]
    )
