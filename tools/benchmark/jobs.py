"""Times a recipe end to end, from image files to test metrics: `lgffn` and a PyTorch script."""

import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from lgffn_jax.system.console import log_message, print_table
from tools.benchmark.cases import LGFFN_JAX, PYTORCH_EPOCHS, RECIPE_FILENAME, SPLITS, Variant
from tools.benchmark.profiling import CommandProfile, profile_cli, profile_command

SYNTHETIC_IMAGE_COUNTS = {"train": 4000, "valid": 1000, "test": 2000}
SYNTHETIC_IMAGE_SIZE = 96
REPOSITORY_ROOT = Path(__file__).parents[2]


def write_job_dataset(
    source_directory: Path | None, fraction: float, output_directory: Path
) -> None:
    """Copies an evenly spaced `fraction` of each class in each split to `output_directory`.

    Without `source_directory`, it writes that fraction of `SYNTHETIC_IMAGE_COUNTS`.
    """
    from lgffn_jax.data.sources.synthetic import write_synthetic

    for seed, split in enumerate(SPLITS):
        split_directory = output_directory / split
        if source_directory is None:
            images_per_class = round(fraction * SYNTHETIC_IMAGE_COUNTS[split] / 2)
            write_synthetic(split_directory, images_per_class, SYNTHETIC_IMAGE_SIZE, seed)
            continue
        for class_directory in (source_directory / split).iterdir():
            (split_directory / class_directory.name).mkdir(parents=True)
            for path in sorted(class_directory.iterdir())[:: round(1 / fraction)]:
                shutil.copy(path, split_directory / class_directory.name)


def benchmark_jobs(
    recipe: str,
    recipe_directory: Path,
    data_directory: Path,
    run_directory: Path,
    torch_variant: Variant,
) -> list[dict]:
    """Runs the lgffn_jax job and then the PyTorch job, and prints and returns their results.

    Both start with an empty cache. `run_directory` remains, for the recipe's prediction benchmark.
    """
    epochs = json.loads((recipe_directory / RECIPE_FILENAME).read_bytes())["epochs"]
    with tempfile.TemporaryDirectory() as temp_directory:
        environment = {
            "LGFFN_CACHE": temp_directory,
            "TORCHINDUCTOR_CACHE_DIR": temp_directory,
            "PYTHONPATH": str(REPOSITORY_ROOT),
        }
        with mock.patch.dict(os.environ, environment):
            overrides = f"--config.data.path={data_directory}", f"--config.train.epochs={epochs}"
            jax_profile = profile_cli("--config", recipe, "--workdir", run_directory, *overrides)
            torch_profile = profile_command(
                "-m",
                "tools.benchmark.torch_finetune",
                recipe_directory,
                data_directory,
                temp_directory,
                PYTORCH_EPOCHS,
                torch_variant.precision,
                "compiled" if torch_variant.compiled else "eager",
            )
        results = [
            _summarize_job(LGFFN_JAX, jax_profile, run_directory / "test"),
            _summarize_job(torch_variant.name, torch_profile, Path(temp_directory)),
        ]
    print_table(
        ("", "Seconds", "Speedup over PyTorch", "Peak GB", "Accuracy", "ROC AUC"),
        (
            [
                result["name"],
                f"{result['seconds']:.0f}",
                f"{torch_profile.wall_seconds / result['seconds']:.2f}",
                f"{result['gigabytes']:.1f}",
                f"{result['accuracy']:.2%}",
                f"{result['roc_auc']:.4f}",
            ]
            for result in results
        ),
    )
    log_message(f"Longest output gap of {LGFFN_JAX}: {jax_profile.compute_max_output_gap():.1f} s.")
    return results


def _summarize_job(name: str, profile: CommandProfile, metrics_directory: Path) -> dict[str, Any]:
    """Returns a job's wall time, peak memory, test metrics and output lines."""
    metrics = json.loads((metrics_directory / "metrics.json").read_bytes())
    return {
        "name": name,
        "seconds": profile.wall_seconds,
        "gigabytes": profile.peak_memory_gigabytes,
        "accuracy": metrics["accuracy"],
        "roc_auc": metrics["roc_auc"],
        "lines": profile.timestamped_lines,
    }
