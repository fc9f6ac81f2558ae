"""Checks parity, then benchmarks training steps, prediction and end-to-end jobs against PyTorch.

The benchmarks of the paper's network need neither TensorFlow, CLU nor ml-collections. The jobs
download the recipes' pretrained weights.
"""

import argparse
import contextlib
import dataclasses
import os
import re
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from lgffn_jax.system.atomic_io import write_json
from lgffn_jax.system.console import log_message, print_table
from tools.benchmark.cases import (
    PAPER_RECIPE,
    PYTORCH,
    PYTORCH_EPOCHS,
    BenchmarkInputs,
    Variant,
    define_benchmarks,
)
from tools.benchmark.jobs import benchmark_jobs, write_job_dataset
from tools.benchmark.workers import Worker, call_in_subprocess, iter_timings

COLUMNS = (
    "Images/s",
    "vs best PyTorch",
    "vs PyTorch float32",
    "Peak GB",
    "Compile s",
    "Of peak FLOP/s",
)
CPU_SECONDS_PER_ROUND = 2.5
GPU_SECONDS_PER_ROUND = 0.5
"""The time that is reserved, before the deadline, for each round of each variant."""
CORES_PER_STARTING_WORKER = 3
TRAINING_TO_FORWARD_FLOPS = 3


class RunningVariant(NamedTuple):
    """A variant whose worker has finished its warm-up round."""

    variant: Variant
    worker: Worker
    warmup_seconds: float


def parse_args() -> argparse.Namespace:
    """Parses the command line."""
    parser = argparse.ArgumentParser("python -m tools.benchmark", description=__doc__)
    parser.add_argument(
        "--minutes", type=float, default=8.5, help="time limit; benchmarks beyond it are skipped"
    )
    parser.add_argument(
        "--only", default="", help="regular expression for benchmark titles, such as '160 px'"
    )
    parser.add_argument(
        "--compiled",
        choices=("headline", "all", "none"),
        default="headline",
        help="benchmarks that also time torch.compile, which takes minutes each time "
        "(default: headline)",
    )
    parser.add_argument(
        "--rounds", type=int, default=7, help="timed rounds per variant; the median is reported"
    )
    parser.add_argument("--no-parity", action="store_true", help="skip the parity check")
    parser.add_argument(
        "--model", type=Path, help="trained lgffn model for the prediction at its image size"
    )
    parser.add_argument(
        "--images", type=Path, help="directory of images to predict on (default: synthetic PNGs)"
    )
    parser.add_argument(
        "--data",
        type=Path,
        help="directory with train/, valid/ and test/ of two classes (default: synthetic data)",
    )
    parser.add_argument(
        "--share", type=float, default=0.1, help="fraction of the data that the jobs use"
    )
    parser.add_argument(
        "--runs", type=Path, help="directory in which the jobs' lgffn_jax runs are saved or found"
    )
    parser.add_argument("--json", type=Path, help="also write the results to this JSON file")
    return parser.parse_args()


def time_variants(
    variants: list[Variant],
    device_info: dict[str, Any],
    inputs: BenchmarkInputs,
    round_count: int,
    deadline: float,
) -> list[dict[str, Any]]:
    """Times `variants` and returns a result for each that warms up in time, skipping the others.

    The variants' rounds are interleaved, so that a drift in the machine's speed affects all alike.
    """
    on_gpu = device_info["on_gpu"]
    seconds_per_round = GPU_SECONDS_PER_ROUND if on_gpu else CPU_SECONDS_PER_ROUND
    warmup_deadline = deadline - seconds_per_round * round_count * len(variants)
    with contextlib.ExitStack() as stack:

        def start_variant(variant: Variant) -> RunningVariant | None:
            """Starts a worker and waits for its warm-up. Returns None after `warmup_deadline`."""
            if time.monotonic() < warmup_deadline:
                worker = Worker(iter_timings, variant, on_gpu, inputs)
                stack.callback(worker.close)
                with contextlib.suppress(TimeoutError):
                    warmup = worker.request_next(warmup_deadline)
                    return RunningVariant(variant, worker, warmup["warmup_seconds"])
                worker.close()
            log_message(f"  Skipped {variant.name}: not enough of --minutes is left.")
            return None

        thread_count = max(1, (os.cpu_count() or 1) // CORES_PER_STARTING_WORKER)
        with ThreadPoolExecutor(thread_count) as pool:
            running_variants = list(filter(None, pool.map(start_variant, variants)))
        rounds = [
            [running.worker.request_next(deadline) for running in running_variants]
            for _ in range(round_count)
        ]
    return [
        summarize_timings(
            variant, warmup_seconds, [timings[index] for timings in rounds], device_info
        )
        for index, (variant, _, warmup_seconds) in enumerate(running_variants)
    ]


def summarize_timings(
    variant: Variant, warmup_seconds: float, timings: list[dict], device_info: dict[str, Any]
) -> dict[str, Any]:
    """Returns the variant's throughput, peak memory, compile time and fraction of peak FLOP/s."""
    throughputs = [timing["images_per_second"] for timing in timings]
    if variant.task == "predict" and variant.recipe != PAPER_RECIPE:
        # With adaptive TTA, some rounds' patches cost more than others', so all rounds must count.
        throughput = statistics.harmonic_mean(throughputs)
    else:
        throughput = statistics.median(throughputs)

    precision = device_info["auto"] if variant.precision == "auto" else variant.precision
    peak_flops = device_info["peak_flops"].get(precision)
    peak_fraction = None
    # FLOPs are counted only for the paper's network.
    if peak_flops and variant.task != "embed" and variant.recipe == PAPER_RECIPE:
        flops_per_image = device_info["flops_a_pixel"] * variant.image_size**2
        if variant.task == "train":
            flops_per_image *= TRAINING_TO_FORWARD_FLOPS
        peak_fraction = throughput * flops_per_image / peak_flops
    return {
        "name": variant.name,
        "library": variant.library,
        "precision": variant.precision,
        "compiled": variant.compiled,
        "images_per_second": throughput,
        "peak_bytes": timings[-1]["peak_bytes"],
        "compile_seconds": max(warmup_seconds - timings[-1]["seconds"], 0),
        "share_of_peak": peak_fraction,
    }


def print_results(results: list[dict[str, Any]]) -> None:
    """Prints one row per variant, with its throughput relative to PyTorch's."""
    torch_results = [result for result in results if result["library"] == PYTORCH]
    float32_results = [result for result in torch_results if result["precision"] == "float32"]
    baselines = [
        max((result["images_per_second"] for result in candidates), default=None)
        for candidates in (torch_results, float32_results)
    ]
    rows = [
        [
            result["name"],
            f"{result['images_per_second']:,.1f}",
            *(
                f"{result['images_per_second'] / baseline:.2f}" if baseline else ""
                for baseline in baselines
            ),
            f"{result['peak_bytes'] / 1e9:.1f}",
            f"{result['compile_seconds']:.0f}",
            f"{result['share_of_peak']:.0%}" if result["share_of_peak"] else "",
        ]
        for result in results
    ]
    print_table(("", *COLUMNS), rows)


def select_job_variant(
    default_variant: Variant, step_results: list[dict[str, Any]], image_count: int
) -> Variant:
    """Returns `default_variant`, with `torch.compile` if that shortens training on `image_count`
    images according to `step_results`."""

    def estimate_job_seconds(result: dict[str, Any]) -> float:
        training_seconds = PYTORCH_EPOCHS * image_count / result["images_per_second"]
        return result["compile_seconds"] + training_seconds

    torch_results = [result for result in step_results if result["library"] == PYTORCH]
    fastest = min(torch_results, key=estimate_job_seconds, default={"compiled": False})
    return dataclasses.replace(default_variant, compiled=fastest["compiled"])


def run_benchmark(
    variants: list[Variant],
    report: dict[str, Any],
    args: argparse.Namespace,
    temp_directory: Path,
    deadline: float,
) -> list[dict[str, Any]]:
    """Prepares one benchmark's inputs, runs it, and prints and returns its results.

    `report` has the device information and the results of the benchmarks that ran before.
    """
    task = variants[0].task
    recipe = variants[0].recipe
    directory_name = recipe.replace(":", "-")
    recipe_directory = temp_directory / directory_name / task
    output_directory = (args.runs or temp_directory).absolute()
    run_directory = output_directory / "runs" / directory_name
    data_directory = output_directory / "data" / directory_name
    uses_trained_model = task == "predict" and recipe != PAPER_RECIPE
    if uses_trained_model and not run_directory.exists():
        log_message(
            f"  Skipped: this needs the model that 'Job of {recipe}' trains. Run that benchmark "
            "too, or pass its directory as --runs."
        )
        return []

    inputs = BenchmarkInputs(args.model, args.images)
    if recipe != PAPER_RECIPE:
        pretrained = task == "job"
        call_in_subprocess(deadline, "write_recipe_files", recipe, recipe_directory, pretrained)
        inputs = BenchmarkInputs(None, None, recipe_directory)
    if task == "job":
        if run_directory.exists():
            sys.exit(f"{run_directory} exists, but a job must be a new run. Choose another --runs.")
        write_job_dataset(args.data, args.share, data_directory)
        image_count = len(list(data_directory.glob("train/*/*")))
        step_results = report.get(f"Step of {recipe}", [])
        torch_variant = select_job_variant(variants[0], step_results, image_count)
        return benchmark_jobs(
            recipe, recipe_directory, data_directory, run_directory, torch_variant
        )
    if uses_trained_model:
        image_directory = args.images or data_directory / "test"
        inputs = BenchmarkInputs(run_directory, image_directory, recipe_directory)

    results = time_variants(variants, report["machine"], inputs, args.rounds, deadline)
    if results:
        print_results(results)
    if results and uses_trained_model:
        agreement = call_in_subprocess(deadline, "measure_float32_agreement", run_directory)
        results[0]["agreement"] = agreement
        metrics = ", ".join(f"{name} {value:.4f}" for name, value in agreement.items())
        log_message(f"Precision auto against float32: {metrics}")
    return results


def main() -> None:
    """Runs the selected benchmarks in order, until `--minutes` have passed."""
    args = parse_args()
    report: dict[str, Any] = {}
    deadline = time.monotonic() + 60 * args.minutes
    temp_directory = tempfile.TemporaryDirectory()
    try:
        device_info = report["machine"] = call_in_subprocess(deadline, "measure_device")
        peak_gflops = ", ".join(
            f"{flops / 1e9:,.0f} in {precision}"
            for precision, flops in device_info["peak_flops"].items()
        )
        log_message(
            f"{device_info['device']}, {os.cpu_count()} cores. Peak matmul GFLOP/s: {peak_gflops}."
        )
        if not args.no_parity:
            errors = report["parity"] = call_in_subprocess(deadline, "check_parity")
            log_message(
                "Parity check passed. Maximum errors: "
                + ", ".join(f"{name} {error:.1e}" for name, error in errors.items())
            )
        has_bfloat16 = device_info["auto"] == "bfloat16"
        benchmarks = define_benchmarks(device_info["on_gpu"], has_bfloat16, args.compiled)
        for title, variants in benchmarks.items():
            if re.search(args.only, title):
                log_message(title)
                report[title] = run_benchmark(
                    variants, report, args, Path(temp_directory.name), deadline
                )
    except TimeoutError:
        log_message(
            f"Timed out after --minutes={args.minutes:g}. Raise it, or select benchmarks with "
            "--only."
        )
    except EOFError:
        sys.exit("A check or a variant failed: see the traceback above.")
    finally:
        temp_directory.cleanup()
        if args.json:
            write_json(args.json, report)


if __name__ == "__main__":
    main()
