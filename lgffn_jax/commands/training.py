"""Defines the commands that train models and analyze runs: train, study, compare and review."""

import argparse
from typing import Any

from lgffn_jax.commands import add_shared_arguments, parse_path


def _add_config_arguments(parser: argparse.ArgumentParser, default_workdir: str) -> None:
    """Adds `--config`, `--workdir` and the multi-host flags. `default_workdir` is for the help."""
    parser.add_argument(
        "--config",
        required=True,
        metavar="NAME|FILE.py[:ARG]",
        help="a built-in config (finetune, compact, probe, slides, paper or demo), or the path of "
        "a config file",
    )
    parser.add_argument(
        "--workdir",
        type=parse_path,
        metavar="DIR",
        help=f"output directory (default: {default_workdir})",
    )
    host_group = parser.add_argument_group("multi-host training (run this command on each host)")
    host_group.add_argument("--coordinator", metavar="HOST:PORT", help="address of process 0")
    host_group.add_argument("--processes", type=int, metavar="N", help="total number of processes")
    host_group.add_argument(
        "--process-id", type=int, metavar="I", help="index of this process, from 0 to N - 1"
    )
    parser.epilog = (
        "Override any config key with --config.KEY=VALUE, such as --config.data.path=patches "
        "--config.train.epochs=3. docs/configs.md lists the keys."
    )


def _set_up_training(arguments: argparse.Namespace) -> dict[str, Any]:
    """Validates the config, sets up this process and connects it to the other hosts.

    Returns:
        The keyword arguments `config`, `workdir` and `overrides` of `train` or `study`.
    """
    from lgffn_jax.config import load_config
    from lgffn_jax.system.allocator import enable_huge_pages

    overrides = {
        key.removeprefix("config."): value
        for key, value in vars(arguments).items()
        if key.startswith("config.")
    }
    # Report a misspelled key now, without waiting for JAX to load or for the other hosts.
    load_config(arguments.config, overrides)
    enable_huge_pages()

    from lgffn_jax.compute.devices import initialize_devices

    initialize_devices(arguments.coordinator, arguments.processes, arguments.process_id)
    return {"config": arguments.config, "workdir": arguments.workdir, "overrides": overrides}


def _parse_list(text: str) -> list[str]:
    """Splits `text` at commas and whitespace."""
    return text.replace(",", " ").split()


def add_train_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn train`."""
    _add_config_arguments(parser, default_workdir="runs/NAME")


def run_train_command(arguments: argparse.Namespace) -> None:
    """Trains and tests a model, and prints its test metrics on the lead process."""
    training_options = _set_up_training(arguments)

    from lgffn_jax.artifacts.run_directory import TEST_DIRECTORY_NAME
    from lgffn_jax.reports.evaluation_report import print_evaluation_summary
    from lgffn_jax.workflows.train_model import train

    if result := train(**training_options):
        print_evaluation_summary(result.metrics, result.input_directory / TEST_DIRECTORY_NAME)


def add_study_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn study`."""
    _add_config_arguments(parser, default_workdir="runs/NAME-study")
    parser.add_argument(
        "--models",
        type=_parse_list,
        metavar="A,B",
        help="comma-separated model names, or the ablations no_fusion, global_to_local, "
        "local_to_global and overlapping; for slide-level labels, the MIL models attention, mean "
        "and max. The first is the reference (default: the model that the config selects, or else "
        "the paper's seven)",
    )
    parser.add_argument(
        "--seeds",
        type=_parse_list,
        metavar="0,1",
        help="comma-separated random seeds (default: the config's seed)",
    )
    parser.add_argument(
        "--folds",
        dest="config.data.folds",
        default=argparse.SUPPRESS,
        metavar="K",
        help="run K-fold cross-validation",
    )


def run_study_command(arguments: argparse.Namespace) -> None:
    """Trains and compares every combination of model, seed and fold."""
    training_options = _set_up_training(arguments)

    from lgffn_jax.workflows.run_study import study

    study(**training_options, models=arguments.models or (), seeds=arguments.seeds or ())


def add_compare_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn compare`."""
    parser.add_argument(
        "runs",
        nargs="+",
        metavar="RUN",
        type=parse_path,
        help="run directories, or output directories of `lgffn evaluate`",
    )
    parser.add_argument(
        "--out", required=True, type=parse_path, metavar="DIR", help="output directory"
    )
    parser.add_argument(
        "--reference",
        metavar="NAME|RUN",
        help="model name or run directory that the paired tests compare against (default: the "
        "first)",
    )


def run_compare_command(arguments: argparse.Namespace) -> None:
    """Writes the comparison report of finished runs."""
    from lgffn_jax.workflows.compare_runs import compare

    compare(**vars(arguments))


def add_review_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn review`."""
    parser.add_argument(
        "study",
        metavar="STUDY",
        help="directory of a cross-validation: the --workdir of `lgffn study --folds K`",
    )
    parser.add_argument(
        "--out",
        type=parse_path,
        default="review",
        metavar="DIR",
        help="output directory (default: review)",
    )
    parser.add_argument(
        "--site-pattern",
        metavar="REGEX",
        help="regular expression that extracts the site from each group name or path; the t-SNE "
        "plot is colored by it",
    )
    parser.add_argument(
        "--points",
        type=int,
        default=2000,
        metavar="N",
        help="number of images in the t-SNE plot, or 0 for no plot (default: 2000)",
    )
    add_shared_arguments(parser, "--batch-size")


def run_review_command(arguments: argparse.Namespace) -> None:
    """Writes the label review of a cross-validation, and prints its summary."""
    from lgffn_jax.reports.review_report import print_review_summary
    from lgffn_jax.workflows.review_labels import review

    print_review_summary(review(**vars(arguments)), arguments.out)
