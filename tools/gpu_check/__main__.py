"""Prints a Markdown table of the steps compiled for GPUs, and exits with 1 if any step fails.

python -m tools.gpu_check [PATTERN]
"""

import argparse
import collections
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any

import jax

from lgffn_jax.compute.devices import DeviceMesh
from tools.gpu_check.checks import iter_check_failures
from tools.gpu_check.hlo import HloProgram
from tools.gpu_check.lowering import CHECK_CASES, CheckCase, lower_step

COLUMNS = "Step", "Memory, GB", "Launches", "Layout copies", "Convolutions", "Collectives", "Result"
PASS_RESULT = "passes"


def _format_collectives(program: HloProgram) -> str:
    """Formats the count and the total bytes of each kind of collective."""
    byte_counts_by_kind = collections.defaultdict(list)
    for kind, arrays in program.collectives:
        byte_counts_by_kind[kind].append(sum(array.nbytes for array in arrays))
    return "; ".join(
        f"{len(byte_counts)} {kind}, {sum(byte_counts):,} bytes"
        for kind, byte_counts in byte_counts_by_kind.items()
    )


def check_case(case: CheckCase, dump_directory: Path) -> list[str]:
    """Compiles and checks one step, and returns its table row, whose last cell is the result."""
    lowered = lower_step(case, DeviceMesh(case.gpu.create_devices(case.device_count)))
    # Autotuning is off, because it would time kernels on a GPU.
    options: dict[str, Any] = {"xla_gpu_autotune_level": 0, "xla_dump_to": str(dump_directory)}
    try:
        compiled = lowered.step.compile(options)
    except jax.errors.JaxRuntimeError as error:
        print(error, file=sys.stderr)
        return [str(case), *[""] * (len(COLUMNS) - 2), "FAILS: doesn't compile"]
    hlo_text = compiled.as_text()
    memory_stats = compiled.memory_analysis()
    assert hlo_text and memory_stats
    program = HloProgram(hlo_text)
    # Later passes concatenate the collectives' arrays, after which feature maps can't be
    # distinguished from gradients.
    (partitioned_path,) = dump_directory.glob("*.after_spmd_partitioner.txt")
    partitioned_program = HloProgram(partitioned_path.read_text())
    memory_bytes = (
        memory_stats.argument_size_in_bytes
        + memory_stats.temp_size_in_bytes
        + memory_stats.output_size_in_bytes
        - memory_stats.alias_size_in_bytes
    )
    failures = list(
        iter_check_failures(
            partitioned_program.collectives,
            memory_bytes,
            case.gpu.usable_memory_bytes,
            lowered.gradient_sizes,
            lowered.derived_sizes,
        )
    )
    return [
        str(case),
        f"{memory_bytes / 1e9:.2f} of {case.gpu.usable_memory_bytes / 1e9:.0f}",
        f"{len(program.kernel_launches):,}",
        str(len(program.layout_copies)),
        ", ".join(
            f"{count} {precision}" for precision, count in program.convolution_counts.items()
        ),
        _format_collectives(program) or "none",
        f"FAILS: {'; '.join(failures)}" if failures else PASS_RESULT,
    ]


def _print_row(*cells: str) -> None:
    print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    """Checks the cases that match the pattern, and returns the exit status."""
    parser = argparse.ArgumentParser("python -m tools.gpu_check", description=__doc__)
    parser.add_argument(
        "pattern",
        nargs="?",
        default="",
        help="regular expression for the steps, such as 'paper.*training.*H100'",
    )
    parser.add_argument("--keep", type=Path, help="directory for XLA's dump of each step")
    args = parser.parse_args()
    cases = [case for case in CHECK_CASES if re.search(args.pattern, str(case))]
    if not cases:
        case_names = "\n".join(map(str, CHECK_CASES))
        parser.error(f"The pattern {args.pattern!r} matches none of these steps:\n{case_names}")
    jax.config.update("jax_platforms", "cpu")  # Don't initialize a GPU, even if there is one.
    _print_row(*COLUMNS)
    _print_row(*["---"] * len(COLUMNS))
    results = []
    for case in cases:
        with tempfile.TemporaryDirectory() as dump_directory:
            row = check_case(case, Path(dump_directory))
            _print_row(*row)
            if args.keep:
                shutil.copytree(dump_directory, args.keep / str(case), dirs_exist_ok=True)
        results.append(row[-1])
    return 0 if set(results) == {PASS_RESULT} else 1


if __name__ == "__main__":
    sys.exit(main())
