"""Times a MIL epoch on bags on disk against PyTorch: `python -m tools.benchmark.bag DIRECTORY`.

The bags are synthetic: random float16 features in one .h5 file per bag, 7.7 GB in total. Each
library's time is the faster of two epochs. Both read every file in each epoch, from the operating
system's page cache if the files fit in it.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import pandas as pd

from lgffn_jax.system.allocator import disable_heap_trimming, enable_huge_pages
from lgffn_jax.system.console import print_table
from lgffn_jax.system.prefetch import map_in_threads
from tools.benchmark.profiling import profile_cli

TILE_RETENTION_FRACTION = 0.75
FEATURE_DIM = 384
BAGS_PER_HELD_OUT_SPLIT = 4
TRIAL_BAG_COUNT = 20
"""The number of bags on which PyTorch's fastest mode is selected."""


def write_cohort(directory: Path, train_bag_count: int, tile_count: int) -> pd.DataFrame:
    """Writes the bags that `directory` lacks, and returns each bag's path, label and split."""
    splits = ["val", "test"] * BAGS_PER_HELD_OUT_SPLIT + ["train"] * train_bag_count
    shape = len(splits) + tile_count, FEATURE_DIM
    features = np.random.default_rng(0).standard_normal(shape).astype(np.float16)
    rows = []
    for index, split in enumerate(splits):
        path = directory / f"{tile_count}-{index}.h5"
        label = index // 2 % 2
        rows.append((path, label, split))
        if not path.exists():
            with h5py.File(path, "w") as file:
                file["features"] = features[index : index + tile_count]
    return pd.DataFrame(rows, columns=["path", "label", "split"])


def time_jax_epoch(cohort: pd.DataFrame, directory: Path) -> tuple[float, float]:
    """Returns the seconds of the faster epoch's training steps, and the command's peak GB."""
    manifest_path = directory / "cohort.csv"
    run_directory = Path(tempfile.mkdtemp(dir=directory))
    cohort.to_csv(manifest_path, index=False)
    overrides = f"--config.data.path={manifest_path}", "--config.train.epochs=2"
    profile = profile_cli("--config", "slides", "--workdir", run_directory, *overrides)
    bags_per_second = pd.read_csv(run_directory / "history.csv")["images_per_second"].max()
    return (cohort["split"] == "train").sum() / bags_per_second, profile.peak_memory_gigabytes


def build_torch_epoch_timer(use_bfloat16: bool, compiled: bool) -> Callable[[Sequence[Any]], float]:
    """Builds a function that trains on cohort rows in PyTorch and returns the seconds taken.

    The step does the same work as lgffn_jax's, and likewise skips the tiles and features that
    dropout removes. It uses fused AdamW and prefetches the bags.
    """
    import torch

    from oracle.pytorch.mil import TorchMilNetwork

    model = TorchMilNetwork("attention", FEATURE_DIM, 2)
    half_dim = FEATURE_DIM // 2
    parameters = list(model.parameters())
    optimizer = torch.optim.AdamW(parameters, lr=5e-4, weight_decay=0.05, fused=True)
    averaged_parameters = [parameter.detach().clone() for parameter in parameters]

    def compute_loss(features: Any, use_first_half: Any, tile_indices: Any, label: Any) -> Any:
        """Computes a bag's loss on `tile_indices`, with one of each pair of features dropped."""
        features, kernel, mean, std = (
            torch.where(use_first_half, tensor[..., :half_dim], tensor[..., half_dim:])
            for tensor in (
                features.index_select(0, tile_indices),
                model.embed.weight,
                model.mean,
                model.deviation,
            )
        )
        with torch.autocast("cpu", enabled=use_bfloat16):
            embeddings = torch.nn.functional.linear(
                features.float().sub_(mean), 2 * kernel / std, model.embed.bias
            )
            return torch.nn.functional.cross_entropy(model.classify_bag(embeddings.relu_()), label)

    loss_function = torch.compile(compute_loss, dynamic=True) if compiled else compute_loss

    def read_bag(row: Any) -> tuple[Any, Any]:
        with h5py.File(row.path) as file:
            return torch.from_numpy(file["features"][()]), torch.tensor(row.label)

    def time_epoch(rows: Sequence[Any]) -> float:
        start_time = time.perf_counter()
        for features, label in map_in_threads(read_bag, rows, prefetch_count=2):
            optimizer.zero_grad()
            # The count is constant, because oneDNN would create kernels for each new shape.
            retained_count = round(TILE_RETENTION_FRACTION * len(features))
            tile_indices = torch.randperm(len(features))[:retained_count]
            use_first_half = torch.rand(half_dim) < 0.5
            loss_function(features, use_first_half, tile_indices, label).backward()
            gradients = [parameter.grad for parameter in parameters]
            torch.nn.utils.get_total_norm(gradients, foreach=True).item()
            optimizer.step()
            with torch.no_grad():
                torch._foreach_lerp_(averaged_parameters, parameters, 0.01)
        return time.perf_counter() - start_time

    return time_epoch


def main() -> None:
    """Prints both libraries' epoch times for three cohort sizes."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path, help="directory for the temporary bags")
    parser.add_argument("--bags", type=int, default=1000, help="number of training bags")
    parser.add_argument("--tiles", type=int, default=10_000, help="number of tiles per bag")
    parser.add_argument("--no-compile", action="store_true", help="skip torch.compile")
    args = parser.parse_args()
    cohort_sizes = [
        (args.bags, args.tiles),
        (args.bags // 10, args.tiles),
        (args.bags, args.tiles // 10),
    ]
    torch_modes = {"float32": (False, False), "bfloat16": (True, False)}
    if not args.no_compile:
        torch_modes["bfloat16, compiled"] = (True, True)
    # PyTorch gains as much as lgffn_jax from these allocator settings.
    disable_heap_trimming()
    enable_huge_pages()
    with tempfile.TemporaryDirectory(dir=args.directory.absolute()) as temp_directory:
        cohorts = [write_cohort(Path(temp_directory), *size) for size in cohort_sizes]
        # This precedes the import of PyTorch, because a child's peak memory starts at its parent's.
        jax_results = [time_jax_epoch(cohort, Path(temp_directory)) for cohort in cohorts]
        timers = {
            mode: build_torch_epoch_timer(use_bfloat16, compiled)
            for mode, (use_bfloat16, compiled) in torch_modes.items()
        }
        table = []
        for (bag_count, tile_count), cohort, (jax_seconds, peak_gigabytes) in zip(
            cohort_sizes, cohorts, jax_results, strict=True
        ):
            rows = list(cohort[cohort["split"] == "train"].itertuples())
            trial_seconds = {
                mode: min(time_epoch(rows[:TRIAL_BAG_COUNT]) for _ in range(2))
                for mode, time_epoch in timers.items()
            }
            fastest_mode = min(trial_seconds, key=trial_seconds.__getitem__)
            torch_seconds = min(timers[fastest_mode](rows) for _ in range(2))
            table.append(
                (
                    f"{bag_count:,} x {tile_count:,}",
                    f"{jax_seconds:.2f} s",
                    f"{peak_gigabytes:.2f} GB",
                    f"{torch_seconds:.2f} s",
                    fastest_mode,
                    f"{torch_seconds / jax_seconds:.2f}",
                )
            )
    columns = "Bags x tiles", "lgffn_jax", "Peak memory", "PyTorch", "PyTorch mode", "Speedup"
    print_table(columns, table)


if __name__ == "__main__":
    main()
