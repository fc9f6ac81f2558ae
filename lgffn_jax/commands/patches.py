"""Defines the commands that audit and classify patches: inspect, evaluate, predict and explain."""

import argparse

from lgffn_jax.commands import add_data_arguments, add_shared_arguments, parse_path


def _add_inputs_argument(parser: argparse.ArgumentParser) -> None:
    """Adds the positional argument that names the input images."""
    parser.add_argument(
        "inputs",
        nargs="+",
        metavar="FILE|DIR|CSV",
        help="image files, directories of images, or CSV or xlsx tables with a path column",
    )


def add_inspect_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn inspect`."""
    add_data_arguments(parser)
    parser.add_argument(
        "--out",
        type=parse_path,
        default="inspection",
        metavar="DIR",
        help="output directory (default: inspection)",
    )


def run_inspect_command(arguments: argparse.Namespace) -> None:
    """Audits a dataset, and prints the summary."""
    from lgffn_jax.reports.inspection_report import print_inspection_summary
    from lgffn_jax.workflows.inspect_data import inspect

    print_inspection_summary(inspect(**vars(arguments)), arguments.out)


def add_evaluate_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn evaluate`."""
    add_data_arguments(parser, nargs="+")
    add_shared_arguments(
        parser,
        "--model",
        "--resize-any",
        "--keep-same-ids",
        "--annotations",
        "--unannotated",
        "--map",
        "--ink",
        "--slides-in",
        "--model-mpp",
        "--batch-size",
        "--label-column",
    )
    parser.add_argument(
        "--out", required=True, type=parse_path, metavar="DIR", help="output directory"
    )


def run_evaluate_command(arguments: argparse.Namespace) -> None:
    """Evaluates a model and prints its metrics, then raises `UserError` if any slide failed."""
    from lgffn_jax.reports.evaluation_report import print_evaluation_summary
    from lgffn_jax.workflows.evaluate_model import evaluate
    from lgffn_jax.workflows.slide_runner import raise_on_failed_slides

    metrics = evaluate(**vars(arguments)).metrics
    print_evaluation_summary(metrics, arguments.out)
    raise_on_failed_slides(metrics.get("failed_slides", {}))


def add_predict_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn predict`."""
    _add_inputs_argument(parser)
    add_shared_arguments(parser, "--model", "--precision", "--batch-size", "--resize-any", "--mpp")
    parser.add_argument(
        "--out",
        required=True,
        type=parse_path,
        metavar="FILE.csv",
        help="output CSV file for the predictions",
    )
    parser.add_argument(
        "--embeddings",
        type=parse_path,
        metavar="FILE.npy",
        help="also write an embedding for each row of the CSV to this .npy file",
    )


def run_predict_command(arguments: argparse.Namespace) -> None:
    """Classifies patches, and writes the predictions as a CSV file."""
    from lgffn_jax.workflows.predict_files import predict

    predict(**vars(arguments))


def add_explain_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn explain`."""
    _add_inputs_argument(parser)
    add_shared_arguments(parser, "--model", "--resize-any", "--mpp")
    parser.add_argument(
        "--out", required=True, type=parse_path, metavar="DIR", help="output directory"
    )
    parser.add_argument(
        "--class",
        dest="target",
        metavar="NAME",
        help="target class of Grad-CAM (default: the predicted class)",
    )


def run_explain_command(arguments: argparse.Namespace) -> None:
    """Writes a figure with Grad-CAM and attention maps for each patch."""
    from lgffn_jax.workflows.explain_files import explain

    explain(**vars(arguments))
