"""Resolves the arguments that workflows share: the model, labeled data and output directory."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from lgffn_jax.artifacts.run_directory import SPLIT_FILENAME, find_run_directory
from lgffn_jax.data.discovery import DataSource, PathLike, to_absolute_path
from lgffn_jax.inference.factory import load_predictor
from lgffn_jax.inference.predictor import Predictor
from lgffn_jax.system.errors import UserError

if TYPE_CHECKING:
    from lgffn_jax.data.manifest import Manifest

ModelLike = PathLike | Predictor
"""A model from `lgffn_jax.load`, or anything that `load` accepts."""


def resolve_predictor(
    model: ModelLike,
    precision: str | None,
    batch_size: int | None = None,
    *,
    allow_mil: bool = False,
) -> Predictor:
    """Returns a predictor for `model`, loading it if necessary.

    A loaded model is returned as is, unless `precision` or `batch_size` is set and differs from its
    own. It is then loaded again, and keeps its stain adaptation unless the directory stores one.

    Raises:
        UserError: If `model` can't be loaded, or is a multiple-instance learning (MIL) model and
            `allow_mil` is false.
    """
    if isinstance(model, Predictor):
        predictor = model
    else:
        predictor = load_predictor(model, precision or "auto", batch_size)
    precision = precision or predictor.precision
    batch_size = batch_size or predictor.batch_size
    if (precision, batch_size) != (predictor.precision, predictor.batch_size):
        stain_adaptation = predictor.site
        predictor = load_predictor(predictor.directory, precision, batch_size)
        predictor.site = predictor.site or stain_adaptation
    if predictor.metadata.feature_spec and not allow_mil:
        raise UserError(
            f"{predictor.directory} is a multiple-instance learning (MIL) model, but this command "
            "needs a patch-level model. `lgffn slide` gives each slide's prediction and map, and "
            "`lgffn evaluate` scores a cohort."
        )
    return predictor


def find_run_split_file(predictor: Predictor) -> Path | None:
    """Returns the split.csv of the model's run, or None if it isn't in its run directory."""
    run_directory = find_run_directory(
        predictor.directory, predictor.metadata.training.get("data_fingerprint")
    )
    return run_directory / SPLIT_FILENAME if run_directory else None


def load_labeled_manifest(
    predictor: Predictor,
    data: DataSource | None,
    subset: int | None = None,
    group_pattern: str | None = None,
    mpp: float | None = None,
    split: str = "val",
    label_column: str | None = None,
    slides_in: PathLike | None = None,
) -> "Manifest":
    """Loads the manifest of `data` or, if that is None, the split.csv of the model's run.

    For a MIL model, only the slides of `split` are read. For a patch-level model, `split` is
    ignored. The other arguments are as in `evaluate`.
    """
    # Imported lazily, because it imports pandas.
    from lgffn_jax.data.sources.factory import load_manifest

    if data is None:
        data = find_run_split_file(predictor)
    if data is None:
        raise UserError(
            f"{predictor.directory} isn't inside its run directory, so DATA is required."
        )
    if predictor.metadata.feature_spec:
        from lgffn_jax.workflows.load_bags import load_slide_manifest

        return load_slide_manifest(
            predictor, data, split, label_column, slides_in, group_pattern, mpp
        )
    if label_column or slides_in:
        raise UserError(
            "--label-column and --slides-in need a multiple-instance learning (MIL) model, but "
            f"{predictor.directory} is a patch-level model."
        )
    return load_manifest(
        data, subset or predictor.metadata.training["data"]["subset"], group_pattern, mpp
    )


def select_input_paths(sources: Iterable[object]) -> list[Path]:
    """Returns the absolute path of each source that is a path, skipping DataFrames and the like."""
    return [to_absolute_path(source) for source in sources if isinstance(source, str | os.PathLike)]


@contextlib.contextmanager
def open_output_directory(out: PathLike | None) -> Iterator[Path]:
    """Yields `out`, or a temporary directory if it is None, so that one code path serves both."""
    if out is not None:
        yield Path(out).expanduser()
        return
    with tempfile.TemporaryDirectory() as temp_directory:
        yield Path(temp_directory)
