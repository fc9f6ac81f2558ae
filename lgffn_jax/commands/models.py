"""Defines the commands for saved models and the cache: calibrate, quantise, export and cache."""

import argparse

from lgffn_jax.commands import add_data_arguments, add_shared_arguments, parse_path


def parse_fraction(text: str) -> float:
    """Parses a fraction, such as `0.95`, or a percentage, such as `95%`.

    Raises:
        argparse.ArgumentTypeError: If `text` is neither.
    """
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        raise argparse.ArgumentTypeError(
            f"expected a fraction such as 0.95 or a percentage such as 95%, got {text!r}"
        ) from None
    return number / 100 if text.endswith("%") else number


def add_calibrate_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn calibrate`."""
    add_data_arguments(parser, nargs="?")
    add_shared_arguments(parser, "--model", "--resize-any", "--keep-same-ids", "--batch-size")
    add_shared_arguments(parser, "--map", "--label-column", "--slides-in")
    target_group = parser.add_mutually_exclusive_group()
    for metric_name in ("sensitivity", "specificity"):
        target_group.add_argument(
            f"--{metric_name}",
            type=parse_fraction,
            metavar="FRACTION",
            help=f"set the decision threshold to reach this {metric_name}, such as 0.95 or 95%%",
        )
    target_group.add_argument("--reset", action="store_true", help="remove the stored calibration")


def run_calibrate_command(arguments: argparse.Namespace) -> None:
    """Fits and stores a model's calibration, or removes it."""
    from lgffn_jax.workflows.calibrate_model import calibrate

    calibrate(**vars(arguments))


def add_quantize_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn quantise`."""
    add_data_arguments(parser, nargs="?")
    add_shared_arguments(parser, "--model", "--resize-any", "--batch-size")


def run_quantize_command(arguments: argparse.Namespace) -> None:
    """Quantizes a model to int8."""
    from lgffn_jax.workflows.quantize_model import quantise

    quantise(**vars(arguments))


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn export`."""
    add_shared_arguments(parser, "--model")
    parser.add_argument(
        "--out", required=True, type=parse_path, metavar="FILE.onnx", help="output ONNX file"
    )


def run_export_command(arguments: argparse.Namespace) -> None:
    """Exports a model to ONNX."""
    from lgffn_jax.workflows.export_model import export

    export(**vars(arguments))


def add_cache_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn cache`."""
    parser.add_argument(
        "--clear", action="store_true", help="delete everything in the cache except the downloads"
    )
    parser.add_argument(
        "--downloads", action="store_true", help="with --clear, also delete the downloads"
    )


def run_cache_command(arguments: argparse.Namespace) -> None:
    """Prints the contents of the cache, after clearing it if `--clear` is set."""
    from lgffn_jax.workflows.manage_cache import cache

    cache(**vars(arguments))
