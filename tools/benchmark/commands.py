"""Times each command and Python function on a small and a large input, in a Markdown table.

    python -m tools.benchmark.commands DATA RUN [--large 2000]

DATA contains pcam/ and slides/. RUN is a finished run on pcam's classes, whose model records its
scale in microns.
"""

import argparse
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import h5py
import numpy as np

from tools.benchmark.profiling import CommandProfile, profile_cli, profile_command

COMMAND_BY_FUNCTION = {"score_slide": "slide", "cut_tiles": "tiles"}
"""The commands whose names differ from their Python functions'."""
POSITIONAL_ARGUMENTS = ("inputs", "slides", "runs", "study", "data")
CALL_FUNCTION_SCRIPT = (
    "import json, sys, lgffn_jax; getattr(lgffn_jax, sys.argv[1])(**json.loads(sys.argv[2]))"
)
CALL_METHOD_SCRIPT = (
    "import sys, lgffn_jax; getattr(lgffn_jax.load(sys.argv[1]), sys.argv[2])(sys.argv[3:])"
)
SMALL_PATCH_COUNT = 40
CLI_OUTPUT_NAME = "a"
PYTHON_OUTPUT_NAME = "b"


class CommandCase(NamedTuple):
    """A call of a public function, which can also be run as the equivalent command."""

    function_name: str
    input_description: str
    kwargs: dict[str, Any]

    @property
    def command_name(self) -> str:
        """The `lgffn` subcommand that calls the function."""
        return COMMAND_BY_FUNCTION.get(self.function_name, self.function_name)

    def profile_as_command(self) -> CommandProfile:
        """Converts `kwargs` to command-line arguments, and measures the command."""
        argv: list[object] = [self.command_name]
        for name, value in self.kwargs.items():
            if name == "overrides":
                argv += [f"--config.{key}={override}" for key, override in value.items()]
            elif name == "data" and "config" in self.kwargs:
                argv.append(f"--config.data.path={value}")
            elif name in POSITIONAL_ARGUMENTS:
                argv += value if isinstance(value, list) else [value]
            else:
                argv += [f"--{name.replace('_', '-')}", value]
        return profile_cli(*argv)

    def profile_as_function(self) -> CommandProfile:
        """Measures the function call in a new Python process."""
        kwargs_json = json.dumps(self.kwargs, default=str)
        return profile_command("-c", CALL_FUNCTION_SCRIPT, self.function_name, kwargs_json)


def _copy_patch_sample(paths: list[Path], patch_count: int, directory: Path) -> list[Path]:
    """Copies evenly spaced `paths` into class subdirectories, and returns the new paths."""
    sample_paths = paths[:: max(1, len(paths) // patch_count)][:patch_count]
    for path in sample_paths:
        (directory / path.parent.name).mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copy(path, directory / path.parent.name)) for path in sample_paths]


def _write_synthetic_bags(bag_count: int, directory: Path) -> None:
    """Writes bags of random features, with 1,000 tiles each, into two class subdirectories."""
    for index, rng in enumerate(np.random.default_rng(0).spawn(bag_count)):
        class_directory = directory / ("normal", "tumor")[index % 2]
        class_directory.mkdir(parents=True, exist_ok=True)
        with h5py.File(class_directory / f"{index}.h5", "w") as file:
            file["features"] = rng.standard_normal((1000, 384), np.float32)


def iter_cases(
    data_directory: Path, model: Path, patch_paths: list[Path], out: Path, is_large: bool
) -> Iterator[CommandCase]:
    """Yields the cases in order. Each writes to a new path in `out`, so none skips its work."""

    def create_model_case(function_name: str, description: str, **kwargs: Any) -> CommandCase:
        """Creates a case whose function takes `model` in addition to `kwargs`."""
        return CommandCase(function_name, description, {"model": model, **kwargs})

    for function_name, large_inputs, output_name in (
        ("predict", patch_paths, "p.csv"),
        ("explain", patch_paths[::10], "x"),
    ):
        inputs = large_inputs if is_large else patch_paths[:1]
        description = _format_patch_count(len(inputs))
        yield create_model_case(function_name, description, inputs=inputs, out=out / output_name)

    slide_kwargs: dict[str, Any] = {"slides": data_directory / "slides"}
    embed_kwargs = dict(slide_kwargs)
    slide_description = embed_description = "2220 x 2967 px"
    if is_large:
        slide_kwargs["overlap"] = 0.75
        slide_description += ", overlap 0.75"
        embed_kwargs["tile_mpp"] = 0.5
        embed_description += ", at 0.5 µm per pixel"
    yield create_model_case("score_slide", slide_description, **slide_kwargs, out=out / "s")
    tile_kwargs = {**slide_kwargs, "size": 160, "tile_mpp": 0.5, "out": out / "t"}
    yield CommandCase("cut_tiles", slide_description, tile_kwargs)
    yield create_model_case("embed", embed_description, **embed_kwargs, out=out / "f")

    patch_directory = patch_paths[0].parents[1]
    description = _format_patch_count(len(patch_paths))
    yield CommandCase("inspect", description, {"data": patch_directory, "out": out / "i"})
    yield create_model_case("evaluate", description, data=patch_directory, out=out / "e")
    probe_kwargs = {"config": "probe", "data": patch_directory}
    yield CommandCase(
        "train", f"`probe`, {description}", {**probe_kwargs, "workdir": out / "probe"}
    )
    yield CommandCase(
        "study",
        f"`probe`, 3 folds, {description}",
        {**probe_kwargs, "overrides": {"data.folds": 3}, "workdir": out / "st"},
    )
    evaluations = [out.with_name(name) / "e" for name in (CLI_OUTPUT_NAME, PYTHON_OUTPUT_NAME)]
    yield CommandCase(
        "compare", f"2 results of {description}", {"runs": evaluations, "out": out / "c"}
    )
    yield CommandCase("review", description, {"study": out / "st", "out": out / "r"})

    bag_count = 60 if is_large else 20
    _write_synthetic_bags(bag_count, out / "bags")
    yield CommandCase(
        "train",
        f"`slides`, {bag_count} synthetic bags",
        {"config": "slides", "data": out / "bags", "workdir": out / "slides"},
    )
    yield create_model_case("calibrate", description, data=patch_directory)
    if not is_large:
        yield create_model_case("export", "", out=out / "m.onnx")
        yield create_model_case("quantise", "the run's split")
        yield CommandCase("cache", "", {})


def _format_patch_count(patch_count: int) -> str:
    return "1 patch" if patch_count == 1 else f"{patch_count:,} patches"


def _print_row(
    title: str,
    input_description: str,
    command_profile: CommandProfile | None = None,
    function_profile: CommandProfile | None = None,
) -> None:
    """Prints a table row from a command's measurements, a function's, or both."""
    profiles = command_profile, function_profile
    peak_gigabytes = max(profile.peak_memory_gigabytes for profile in profiles if profile)
    cells = (
        title,
        input_description,
        *(f"{profile.wall_seconds:.1f} s" if profile else "" for profile in profiles),
        f"{peak_gigabytes:.1f} GB",
        # Only commands guarantee regular output.
        f"{command_profile.compute_max_output_gap():.1f} s" if command_profile else "",
    )
    print(f"| {' | '.join(cells)} |", flush=True)


def benchmark_commands(args: argparse.Namespace, patch_count: int, temp_directory: Path) -> None:
    """Prints the table rows for one input size, using a copy of the run."""
    is_large = patch_count > SMALL_PATCH_COUNT
    ignore_checkpoints = shutil.ignore_patterns("check*")
    run_directory = shutil.copytree(args.run, temp_directory / "run", ignore=ignore_checkpoints)
    test_paths = sorted(args.data.glob("pcam/test/*/*.jpg"))
    patch_paths = _copy_patch_sample(test_paths[1:], patch_count, temp_directory / "patches")
    first_use_profile = profile_cli(
        "predict", patch_paths[0], "--model", run_directory, "--out", temp_directory / "first.csv"
    )
    if not is_large:
        _print_row("A model's first use", "1 patch", first_use_profile)
    method_inputs = patch_paths if is_large else patch_paths[:1]
    for method_name in ("predict", "embed"):
        profile = profile_command(
            "-c", CALL_METHOD_SCRIPT, run_directory, method_name, *method_inputs
        )
        description = _format_patch_count(len(method_inputs))
        _print_row(f"`load().{method_name}`", description, function_profile=profile)
    command_cases, function_cases = (
        iter_cases(args.data, run_directory, patch_paths, temp_directory / name, is_large)
        for name in (CLI_OUTPUT_NAME, PYTHON_OUTPUT_NAME)
    )
    for command_case, function_case in zip(command_cases, function_cases, strict=True):
        if re.search(args.only, command_case.function_name):
            _print_row(
                f"`{command_case.command_name}`",
                command_case.input_description,
                command_case.profile_as_command(),
                function_case.profile_as_function(),
            )


def main() -> None:
    """Prints the table for the small and the large inputs."""
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("data", "run"):
        parser.add_argument(name, type=lambda text: Path(text).absolute())
    parser.add_argument("--large", type=int, default=2000, help="patch count of the large inputs")
    parser.add_argument("--only", default="", help="regular expression for function names")
    args = parser.parse_args()
    print("| | Input | Command | Function | Peak memory | Longest output gap |")
    print("|---|---|--:|--:|--:|--:|")
    _print_row("`--help`", "", profile_cli("--help"))
    for patch_count in (SMALL_PATCH_COUNT, args.large):
        with tempfile.TemporaryDirectory() as temp_directory:
            benchmark_commands(args, patch_count, Path(temp_directory))


if __name__ == "__main__":
    main()
