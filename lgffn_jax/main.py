"""Implements the `lgffn` command line: the table of commands, dispatch and exit codes."""

import argparse
import contextlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

from lgffn_jax.commands import models, patches, slides, training
from lgffn_jax.system import allocator, environment
from lgffn_jax.system.errors import (
    SignalInterrupt,
    UserError,
    format_name_suggestion,
    translate_os_errors,
)

PROGRAM_DESCRIPTION = "Train, evaluate and apply LGFFN-GHI, a histopathology patch classifier."
DEFAULT_COMMAND_NAME = "train"
COMMANDS_WITH_CONFIG = ("train", "study")
"""The commands that accept `--config.KEY=VALUE` overrides."""
USER_ERROR_EXIT_CODE = 2
SIGNAL_EXIT_CODE_BASE = 128
"""The offset that shells add to a signal's number to form the exit code."""


class Command(NamedTuple):
    """A subcommand of `lgffn`."""

    name: str
    summary: str
    """The command's line in `lgffn --help`."""
    description: str
    """The introduction of `lgffn NAME --help`."""
    add_arguments: Callable[[argparse.ArgumentParser], None]
    run: Callable[[argparse.Namespace], None]


COMMANDS = (
    Command(
        name="train",
        summary="train a model and test it (default command)",
        description=(
            "Train a model and evaluate the selected epoch on the test split. Repeat the command "
            "to resume an interrupted run."
        ),
        add_arguments=training.add_train_arguments,
        run=training.run_train_command,
    ),
    Command(
        name="inspect",
        summary="audit a dataset before training",
        description=(
            "Audit a dataset before training: class counts, image sizes, unreadable files, blank "
            "patches, duplicates and leakage between splits."
        ),
        add_arguments=patches.add_inspect_arguments,
        run=patches.run_inspect_command,
    ),
    Command(
        name="evaluate",
        summary="evaluate a model on labeled data",
        description=(
            "Evaluate a model on the test split of DATA, or on all of DATA if it has no splits. "
            "Images that were used for training or model selection are excluded. With "
            "--annotations, DATA names slides."
        ),
        add_arguments=patches.add_evaluate_arguments,
        run=patches.run_evaluate_command,
    ),
    Command(
        name="calibrate",
        summary="fit a model's temperature and decision threshold",
        description=(
            "Fit temperature scaling and, optionally, a decision threshold, and store them with "
            "the model. DATA is a labeled sample, such as one from a new site (default: the run's "
            "validation split)."
        ),
        add_arguments=models.add_calibrate_arguments,
        run=models.run_calibrate_command,
    ),
    Command(
        name="predict",
        summary="classify patches and write the predictions as CSV",
        description=(
            "Classify patches and write the predictions to a CSV file. Files that can't be used "
            "are reported, and the others are still classified."
        ),
        add_arguments=patches.add_predict_arguments,
        run=patches.run_predict_command,
    ),
    Command(
        name="explain",
        summary="plot Grad-CAM and attention maps of patches",
        description=(
            "Plot each patch with the Grad-CAM map of each branch, and the fuse blocks' attention "
            "maps in both directions."
        ),
        add_arguments=patches.add_explain_arguments,
        run=patches.run_explain_command,
    ),
    Command(
        name="slide",
        summary="score whole slides and write heat maps and GeoJSON",
        description=(
            "Score the tissue tiles of whole slides or large images, and write a heat map, a CSV "
            "file and GeoJSON for QuPath. A multiple-instance learning (MIL) model also makes a "
            "slide-level prediction, and accepts .h5 feature files. Repeating the command skips "
            "finished slides."
        ),
        add_arguments=slides.add_slide_arguments,
        run=slides.run_slide_command,
    ),
    Command(
        name="tiles",
        summary="extract training patches from annotated slides",
        description=(
            "Extract PNG patches from slides, label them from annotations, and write a manifest "
            "for training. Repeating the command skips finished slides."
        ),
        add_arguments=slides.add_tiles_arguments,
        run=slides.run_tiles_command,
    ),
    Command(
        name="embed",
        summary="extract the tile features of slides to .h5 files",
        description=(
            "Extract a feature vector from each tissue tile of slides or large images, and write "
            "one .h5 file per slide. Repeating the command skips finished slides, and several "
            "processes may run it concurrently."
        ),
        add_arguments=slides.add_embed_arguments,
        run=slides.run_embed_command,
    ),
    Command(
        name="quantise",
        summary="quantize a model for int8 inference",
        description=(
            "Quantize a model for `lgffn predict --precision int8`, and print the change in "
            "validation accuracy. DATA needs train and val splits (default: the run's data)."
        ),
        add_arguments=models.add_quantize_arguments,
        run=models.run_quantize_command,
    ),
    Command(
        name="export",
        summary="export a model to ONNX",
        description=(
            "Export a model to ONNX, with uint8 (N, H, W, 3) images as input and class "
            "probabilities as output, and verify the exported outputs against the model's."
        ),
        add_arguments=models.add_export_arguments,
        run=models.run_export_command,
    ),
    Command(
        name="study",
        summary="train several models, seeds or folds, and compare them",
        description=(
            "Train several models, seeds or cross-validation folds, and compare them. Repeating "
            "the command skips finished runs."
        ),
        add_arguments=training.add_study_arguments,
        run=training.run_study_command,
    ),
    Command(
        name="compare",
        summary="compare finished runs on one test set",
        description=(
            "Compare finished runs on the same test set, with metric tables, curves and paired "
            "statistical tests."
        ),
        add_arguments=training.add_compare_arguments,
        run=training.run_compare_command,
    ),
    Command(
        name="review",
        summary="rank likely label errors and plot image embeddings",
        description=(
            "Rank the labels that a cross-validation's held-out predictions contradict most, and "
            "plot the image embeddings with t-SNE, colored by class and by group."
        ),
        add_arguments=training.add_review_arguments,
        run=training.run_review_command,
    ),
    Command(
        name="cache",
        summary="show or clear the cache",
        description=(
            "Show the location and size of the cache, or clear it. The cache contains copies of "
            "your images, and only your user account can read it."
        ),
        add_arguments=models.add_cache_arguments,
        run=models.run_cache_command,
    ),
)


class CommandParser(argparse.ArgumentParser):
    """An argument parser that raises `UserError` instead of printing its usage and exiting."""

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def _format_program_help() -> str:
    """Returns the text of `lgffn --help`."""
    summaries = "\n".join(f"  {command.name:<10} {command.summary}" for command in COMMANDS)
    return (
        "usage: lgffn [train] --config NAME|FILE.py [--workdir DIR] [--config.KEY=VALUE ...]\n"
        f"       lgffn COMMAND ...\n\n{PROGRAM_DESCRIPTION}\n\ncommands:\n{summaries}\n\n"
        "Try `lgffn --config demo`. `lgffn COMMAND --help` describes a command."
    )


def _dispatch_command(argv: list[str]) -> int:
    """Parses `argv`, runs the command that it names, and returns the exit code 0."""
    if not argv or argv[0] in ("-h", "--help"):
        print(_format_program_help())
        return 0
    name = DEFAULT_COMMAND_NAME if argv[0].startswith("-") else argv.pop(0)
    commands_by_name = {command.name: command for command in COMMANDS}
    if name not in commands_by_name:
        raise UserError(
            f"There is no command {name}. {format_name_suggestion(name, commands_by_name)}"
        )
    command = commands_by_name[name]
    parser = CommandParser(f"lgffn {name}", description=command.description, allow_abbrev=False)
    command.add_arguments(parser)
    override_flags = dict.fromkeys(
        argument.partition("=")[0] for argument in argv if argument.startswith("--config.")
    )
    if override_flags and name not in COMMANDS_WITH_CONFIG:
        parser.error(f"`{name}` has no config, so it doesn't accept {', '.join(override_flags)}")
    # Accept any key here: `load_config` knows which keys exist, and reports the others.
    for flag in override_flags:
        parser.add_argument(flag, dest=flag.removeprefix("--"), help=argparse.SUPPRESS)
    command.run(parser.parse_intermixed_args(argv))
    return 0


def main(argv: Sequence[str], context_factory: Callable[[], Any] = contextlib.nullcontext) -> int:
    """Runs a command, and prints a user error or an interruption without a traceback.

    Args:
        argv: The command-line arguments, without the program name.
        context_factory: Returns a context manager that stays open while the command runs.

    Returns:
        The exit code: 0 on success, 2 after a `UserError`, or 128 plus the number of the signal
        that interrupted the command.
    """
    try:
        with translate_os_errors(), context_factory():
            return _dispatch_command(list(argv))
    except UserError as error:
        message = f"Error: {error}"
        exit_code = USER_ERROR_EXIT_CODE
    except SignalInterrupt as interrupt:
        message = str(interrupt)
        exit_code = SIGNAL_EXIT_CODE_BASE + interrupt.signal_number
    print(message, file=sys.stderr)
    return exit_code


def _raise_signal_interrupt(signal_number: int, _frame: object) -> NoReturn:
    """Handles SIGINT and SIGTERM by raising `SignalInterrupt`."""
    raise SignalInterrupt(signal_number, "Stopped. The same command resumes a run or a download.")


def run() -> NoReturn:
    """Sets up the process, runs `main` on `sys.argv`, and exits. This is `lgffn`'s entry point."""
    allocator.disable_heap_trimming()
    environment.silence_library_logs()
    environment.enable_compilation_cache()
    if isinstance(sys.stdout, io.TextIOWrapper):
        # Escape the characters of a name that the terminal's encoding lacks, instead of failing.
        sys.stdout.reconfigure(errors="backslashreplace")
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, _raise_signal_interrupt)
    from lgffn_jax.system.console import show_heartbeat

    exit_code = main(sys.argv[1:], show_heartbeat)
    if exit_code:
        # The state is saved and the message printed. Skip the interpreter's shutdown, which could
        # block on a running compilation, on other hosts or on failed writes.
        sys.stdout.flush()
        os._exit(exit_code)
    sys.exit(exit_code)


if __name__ == "__main__":
    run()
