"""Defines the commands that process whole slides: slide, tiles and embed."""

import argparse

from lgffn_jax.commands import add_shared_arguments, parse_path
from lgffn_jax.system.errors import UserError


def _add_overlap_argument(parser: argparse.ArgumentParser) -> None:
    """Adds `--overlap`."""
    parser.add_argument(
        "--overlap",
        type=float,
        default=0,
        metavar="FRACTION",
        help="overlap of adjacent tiles as a fraction of the tile size, from 0 to 0.9 (default: 0)",
    )


def add_slide_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn slide`."""
    add_shared_arguments(parser, "slides", "--slides-in", "--mpp", "--ink", "--model")
    add_shared_arguments(parser, "--model-mpp", "--precision", "--batch-size")
    parser.add_argument(
        "--out", required=True, type=parse_path, metavar="DIR", help="output directory"
    )
    _add_overlap_argument(parser)
    parser.add_argument(
        "--region",
        type=parse_path,
        metavar="FILE|DIR",
        help="mask image or annotation file of the region to score instead of the detected "
        "tissue, or a directory with one file per slide",
    )
    parser.add_argument(
        "--embeddings",
        action="store_true",
        help="also write the embedding of each tile as a .npy file",
    )


def run_slide_command(arguments: argparse.Namespace) -> None:
    """Scores slides and prints the report's path, then raises `UserError` if any slide failed."""
    from lgffn_jax.reports.cohort_report import COHORT_REPORT_FILENAME
    from lgffn_jax.slides.job_state import SLIDES_CSV_FILENAME
    from lgffn_jax.system.console import log_message
    from lgffn_jax.workflows.score_slides import score_slide
    from lgffn_jax.workflows.slide_runner import raise_on_failed_slides

    result = score_slide(**vars(arguments))
    report_path = arguments.out / COHORT_REPORT_FILENAME
    table_path = arguments.out / SLIDES_CSV_FILENAME
    log_message(f"Open {report_path}. Its table is {table_path}.")
    raise_on_failed_slides(result.failed)


def add_tiles_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn tiles`."""
    add_shared_arguments(parser, "slides", "--slides-in", "--mpp", "--ink", "--annotations")
    add_shared_arguments(parser, "--unannotated", "--map")
    parser.add_argument(
        "--out", required=True, type=parse_path, metavar="DIR", help="output directory"
    )
    parser.add_argument(
        "--size",
        required=True,
        type=int,
        metavar="PX",
        help="width and height of the output patches in pixels",
    )
    parser.add_argument(
        "--tile-mpp",
        required=True,
        type=float,
        metavar="X",
        help="resolution of the output patches in µm per pixel",
    )
    parser.add_argument(
        "--least-share",
        type=float,
        default=argparse.SUPPRESS,
        metavar="FRACTION",
        help="minimum fraction of a tile that a class's annotations must cover for the tile to "
        "get that label (default: 0.75)",
    )
    _add_overlap_argument(parser)
    parser.add_argument(
        "--max-tiles",
        type=int,
        metavar="N",
        help="maximum number of tiles per slide and class, sampled at random (default: no limit)",
    )
    parser.add_argument(
        "--seed",
        type=int,
        default=0,
        metavar="N",
        help="random seed for the sampling of --max-tiles (default: 0)",
    )


def run_tiles_command(arguments: argparse.Namespace) -> None:
    """Extracts patches from slides, and prints the counts of each class.

    Raises:
        UserError: If any slide failed, or no tile was extracted.
    """
    from lgffn_jax.system.console import log_message, print_table
    from lgffn_jax.workflows.cut_tiles import cut_tiles
    from lgffn_jax.workflows.slide_runner import raise_on_failed_slides

    result = cut_tiles(**vars(arguments))
    if len(result.manifest):
        class_rows = (
            (label, f"{len(tiles):,}", tiles["slide"].nunique(), tiles["group"].nunique())
            for label, tiles in result.manifest.groupby("label")
        )
        print_table(("Class", "Tiles", "Slides", "Groups"), class_rows)
    for note in result.notes:
        log_message(note)
    log_message(
        f"Manifest: {result.manifest_path}\nCheck the extracted tiles in each slide's tiles.png."
    )
    raise_on_failed_slides(result.failed)
    if not len(result.manifest):
        raise UserError("No tile was extracted. slides.csv and each slide's tiles.png show why.")


def add_embed_arguments(parser: argparse.ArgumentParser) -> None:
    """Adds the arguments of `lgffn embed`."""
    add_shared_arguments(parser, "slides", "--slides-in", "--mpp", "--ink")
    encoder_group = parser.add_mutually_exclusive_group(required=True)
    encoder_group.add_argument(
        "--model",
        help="trained model to use as the encoder: a run directory, or the model directory "
        "inside it",
    )
    encoder_group.add_argument(
        "--encoder",
        metavar="SOURCE",
        help="pretrained encoder: a name on the Hugging Face Hub, a directory or a weights file",
    )
    parser.add_argument(
        "--out", required=True, type=parse_path, metavar="DIR", help="output directory"
    )
    parser.add_argument(
        "--tile-mpp",
        type=float,
        metavar="X",
        help="resolution of the tiles in µm per pixel (default: the training resolution of "
        "--model, or 0.5 for --encoder)",
    )
    parser.add_argument(
        "--layout",
        choices=("trident", "stamp"),
        default="trident",
        help="tool whose file names, datasets and coordinate units are used (default: trident)",
    )
    add_shared_arguments(parser, "--precision", "--batch-size")


def run_embed_command(arguments: argparse.Namespace) -> None:
    """Extracts tile features and prints the counts, then raises `UserError` if any slide failed."""
    from lgffn_jax.slides.job_state import SLIDES_CSV_FILENAME, STATUS_NO_TISSUE
    from lgffn_jax.system.console import log_message
    from lgffn_jax.workflows.embed_slides import embed
    from lgffn_jax.workflows.slide_runner import raise_on_failed_slides

    result = embed(**vars(arguments))
    table = result.slides
    message = f"Slides with features: {table['features'].count():,} of {len(table):,}."
    no_tissue_count = (table["status"] == STATUS_NO_TISSUE).sum()
    if no_tissue_count:
        message += f" Without tissue, and so without a file: {no_tissue_count:,}."
    log_message(f"{message} They are listed in {arguments.out / SLIDES_CSV_FILENAME}.")
    raise_on_failed_slides(result.failed)
