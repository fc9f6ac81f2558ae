"""Times the input pipeline on synthetic patches: `python -m tools.benchmark.pipeline [COUNT]`.

The default count is that of GasHisSDB's largest subset, and needs about 7 GB of temporary files.
"""

import argparse
import os
import resource
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image

from lgffn_jax.config import apply_overrides, default_config
from lgffn_jax.data.manifest import TRAIN, VAL
from lgffn_jax.data.sources.synthetic import synthetic_patch
from lgffn_jax.system import allocator, environment

TEMPLATE_COUNT = 256


def write_patches(directory: Path, patch_count: int, image_size: int) -> None:
    """Writes copies of 256 patches, each made unique by its index in the first pixel."""
    rng = np.random.default_rng(0)
    templates = [
        synthetic_patch(rng, image_size, abnormal=index % 2 == 1) for index in range(TEMPLATE_COUNT)
    ]
    for index in range(patch_count):
        patch = templates[index % TEMPLATE_COUNT]
        label = "Abnormal" if index % 2 else "Normal"
        patch[0, 0] = list(index.to_bytes(3))
        (directory / label).mkdir(parents=True, exist_ok=True)
        Image.fromarray(patch).save(directory / label / f"{index}.png", compress_level=0)


def format_elapsed_time(start_times: os.times_result) -> str:
    """Formats the wall time and the user CPU time; the rest depends on the disk and its cache."""
    end_times = os.times()
    wall_seconds = end_times.elapsed - start_times.elapsed
    return f"{wall_seconds:.2f} s ({end_times.user - start_times.user:.2f} s of user CPU)"


def main() -> None:
    """Times loading the dataset with an empty and a warm cache, then one epoch of batches."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("count", type=int, nargs="?", default=146_651, help="number of patches")
    parser.add_argument("--image-size", type=int, default=80, help="patch size in pixels")
    args = parser.parse_args()
    allocator.disable_heap_trimming()
    environment.silence_library_logs()

    from lgffn_jax.data.tf_loader import TfDataLoader
    from lgffn_jax.workflows.training.dataset import load_patch_dataset
    from lgffn_jax.workflows.training.run_config import DataConfig

    with tempfile.TemporaryDirectory() as temp_directory:
        os.environ["LGFFN_CACHE"] = temp_directory
        write_patches(Path(temp_directory, "data"), args.count, args.image_size)
        config = apply_overrides(default_config(), {"data.path": f"{temp_directory}/data"})
        for title in ("List, decode and split", "The same from the cache"):
            start_times = os.times()
            dataset = load_patch_dataset(DataConfig(**config.data), size_multiple=32)
            print(f"{title}: {format_elapsed_time(start_times)}")
        loader = TfDataLoader(
            dataset.inputs.read_batch,
            dataset.labels,
            dataset.get_split_indices(TRAIN),
            dataset.get_split_indices(VAL),
            batch_size=32,
            seed=0,
        )
        start_times = os.times()
        patch_count = sum(
            len(batch.labels) for batch in loader.iter_training_batches(epoch=1, first_step=0)
        )
        throughput = patch_count / (os.times().elapsed - start_times.elapsed)
        print(f"tf.data epoch: {format_elapsed_time(start_times)}, {throughput:,.0f} patches/s")
        print(f"Peak memory: {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f} GB")


if __name__ == "__main__":
    main()
