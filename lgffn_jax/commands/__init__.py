"""Defines the arguments that several commands share, since no command module imports another.

Each command has a function that adds its arguments and one that runs it; `COMMANDS` in `main.py`
lists both. The run functions import their workflows late, so that `--help` loads nothing heavy.
"""

import argparse
from pathlib import Path
from typing import Any, Literal

from lgffn_jax.inference import PRECISIONS


def parse_path(text: str) -> Path:
    """Parses a path and expands `~`, which a shell leaves unexpanded in `--out=~/x`."""
    return Path(text).expanduser()


def _parse_label_mapping(text: str) -> tuple[str, str]:
    """Parses a `--map` value, `LABEL=CLASS`, into the label and the class name."""
    label, _, class_name = text.partition("=")
    if not (label.strip() and class_name.strip()):
        raise argparse.ArgumentTypeError(f"expected LABEL=CLASS, such as _0=tumor, got {text!r}")
    return label.strip(), class_name.strip()


SHARED_ARGUMENTS: dict[str, dict[str, Any]] = {
    "slides": {
        "nargs": "+",
        "metavar": "SLIDE|DIR|CSV",
        "help": "slide files, directories of slides, or CSV or xlsx tables that list slides",
    },
    "--model": {
        "required": True,
        "help": "a run directory, the model directory inside it, or hf:OWNER/NAME for a model on "
        "the Hugging Face Hub",
    },
    "--precision": {
        "default": "auto",
        "choices": PRECISIONS,
        "help": "numeric precision of inference; auto selects the fastest one that is safe on "
        "this hardware (default: auto)",
    },
    "--batch-size": {
        "type": int,
        "metavar": "N",
        "help": "number of images per inference batch on each device; lower it to use less memory",
    },
    "--resize-any": {
        "action": "store_true",
        "help": "resize images whose size is far from the training size, instead of rejecting them",
    },
    "--mpp": {
        "type": float,
        "metavar": "X",
        "help": "resolution of the input files in µm per pixel; overrides their metadata",
    },
    "--model-mpp": {
        "type": float,
        "metavar": "X",
        "help": "resolution of the training patches in µm per pixel; required to tile slides if "
        "the model doesn't record it",
    },
    "--ink": {
        "choices": ("remove", "keep"),
        "default": argparse.SUPPRESS,
        "help": "whether to detect pen ink and exclude its tiles (default: remove, or the data.ink "
        "of a slide-level model)",
    },
    "--keep-same-ids": {
        "action": "store_true",
        "help": "don't exclude images whose patient ID also occurs in the training data; use it "
        "when the IDs match only by coincidence",
    },
    "--group-pattern": {
        "metavar": "REGEX",
        "help": "regular expression that extracts the group (patient or slide ID) from each file "
        "name",
    },
    "--subset": {
        "type": int,
        "choices": (160, 120, 80),
        "help": "GasHisSDB subset, by patch size in pixels",
    },
    "--slides-in": {
        "metavar": "DIR",
        "help": "directory of the slides that a table lists (default: the table's directory)",
    },
    "--label-column": {
        "metavar": "NAME",
        "help": "table column with the slide-level labels (default: the column used in training)",
    },
    "--annotations": {
        "metavar": "FILE|DIR",
        "help": "annotation file from QuPath, ASAP, ImageScope or HALO, or a directory with one "
        "file per slide",
    },
    "--unannotated": {
        "metavar": "CLASS",
        "help": "label for the tissue outside every annotation (default: exclude that tissue)",
    },
    "--map": {
        "dest": "rename",
        "action": "append",
        "type": _parse_label_mapping,
        "metavar": "LABEL=CLASS[+CLASS...]",
        "help": "map a label to a class or, with a model, to the summed probability of several "
        "classes; may be repeated",
    },
}
"""The `add_argument` keywords of each shared argument, by its name."""


def add_shared_arguments(parser: argparse.ArgumentParser, *names: str) -> None:
    """Adds the `SHARED_ARGUMENTS` with these `names` to `parser`."""
    for name in names:
        parser.add_argument(name, **SHARED_ARGUMENTS[name])


def add_data_arguments(
    parser: argparse.ArgumentParser, nargs: Literal["?", "+"] | None = None
) -> None:
    """Adds the positional DATA argument, and the flags that control how it is loaded."""
    parser.add_argument(
        "data",
        metavar="DATA",
        nargs=nargs,
        help="a directory with one subdirectory per class, a CSV or xlsx manifest, GasHisSDB, or "
        "tfds:NAME",
    )
    add_shared_arguments(parser, "--group-pattern", "--subset", "--mpp")
