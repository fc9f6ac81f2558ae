"""Writes and updates the model card: a model directory's README.md, in Hugging Face Hub format.

The card gets published, so the class names are the only user-provided names in it.

The user may edit the file. Each generated section lies between two marker comments, and the first
has a checksum of its text. A section is regenerated only while its text matches that checksum.
All other text is preserved, and a section that the user deletes stays deleted.
"""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from lgffn_jax.artifacts.metadata import ENCODER_DIRECTORY_NAME, ModelMetadata, format_int8_metrics
from lgffn_jax.artifacts.run_directory import MODEL_DIRECTORY_NAME
from lgffn_jax.metrics.classification import METRIC_TITLES
from lgffn_jax.reports import formatting
from lgffn_jax.system.atomic_io import write_bytes
from lgffn_jax.system.console import log_message
from lgffn_jax.system.serialization import compute_digest
from lgffn_jax.system.tables import DisplayTable, escape_markdown, format_markdown_table

README_FILENAME = "README.md"
FRONT_MATTER_SECTION = "metadata"
SECTION_TITLES = {
    "model": "The model",
    "input": "Input",
    "data": "Training data",
    "scores": "Scores",
    "decisions": "Decisions",
    "limits": "Limits",
    "start": "Starting weights and their licences",
    "use": "How to use it",
}
"""The heading of each section, by the name that its markers have in users' existing cards."""
USAGE_EXAMPLES = {
    "images": (
        "lgffn predict patches --model MODEL --out predictions.csv",
        'probabilities = lgffn_jax.load("MODEL").predict(["patch.png"])',
    ),
    "slides": (
        "lgffn slide SLIDE --model MODEL --out maps",
        'result = lgffn_jax.score_slide("MODEL", "SLIDE")',
    ),
}
"""A shell command and a Python statement, by the model's `item_name`."""
MISSING_RUN_TEXT = "Not available: the model was moved out of the run directory that records this."
EDITING_INSTRUCTIONS = """\
<!-- Add the tissue and stain, the cohort, who labelled it and the intended use, and a `license:`
in the front matter above. Text outside the lgffn comments, or edited between them, is kept. -->"""

_CHECKSUM_LENGTH = 8
_SECTION_PATTERN = re.compile(
    r"^(?P<comment_start><!--|#) lgffn (?P<name>\w+) (?P<checksum>\w{8})(?: -->)?\r?\n"
    r"(?P<text>.*?)^(?P=comment_start) lgffn end (?P=name)\b(?: -->)?",
    re.MULTILINE | re.DOTALL,
)

Metrics = Mapping[str, Any]
"""The contents of metrics.json."""


class SplitCounts(NamedTuple):
    """The number of rows, by class and in total, and of groups in one split."""

    class_counts: Mapping[str, int]
    row_count: int
    group_count: int


class RunSummary(NamedTuple):
    """The contents of a model card that come from the run directory, not the model directory."""

    split_counts: list[SplitCounts]
    """The counts of the training, validation and test splits."""
    has_groups: bool
    pretrained_sources: list[dict[str, Any]]
    test_metrics: Metrics | None
    """The contents of metrics.json, or None if these weights have not been tested."""


def _compute_checksum(text: str) -> str:
    """Hashes `text`, ignoring whitespace: editors may change line endings and trailing spaces."""
    return compute_digest(text.split())[:_CHECKSUM_LENGTH]


def wrap_generated_section(name: str, text: str, *, is_yaml: bool = False) -> str:
    """Wraps `text` in the markers of section `name`, which are HTML or YAML comments."""
    comment_start, comment_end = ("#", "") if is_yaml else ("<!--", " -->")
    return (
        f"{comment_start} lgffn {name} {_compute_checksum(text)}{comment_end}\n{text.strip()}\n\n"
        f"{comment_start} lgffn end {name}{comment_end}"
    )


def update_generated_sections(path: Path, sections: Mapping[str, str]) -> list[str] | None:
    """Replaces each unedited generated section in the file at `path` with its text in `sections`.

    Returns:
        The names of the outdated sections that were preserved because the user edited them, or None
        if the file has no generated section.
    """
    old_text = path.read_bytes().decode(errors="surrogateescape")
    stale_names = []

    def update_section(match: re.Match[str]) -> str:
        """Returns the section's new text, or the old text if it is up to date or was edited."""
        name = match["name"]
        if name not in sections or _compute_checksum(sections[name]) == match["checksum"]:
            return match[0]
        if _compute_checksum(match["text"]) != match["checksum"]:
            stale_names.append(name)
            return match[0]
        return wrap_generated_section(name, sections[name], is_yaml=match["comment_start"] == "#")

    new_text, section_count = _SECTION_PATTERN.subn(update_section, old_text)
    if new_text != old_text:
        write_bytes(path, new_text.encode(errors="surrogateescape"))
    return stale_names if section_count else None


def write_model_card(
    model_directory: Path,
    metadata: ModelMetadata,
    run_summary: RunSummary | None,
    int8_metrics: dict[str, Any] | None,
    *,
    quiet: bool = False,
) -> None:
    """Creates or updates the README.md of `model_directory`.

    Args:
        model_directory: The model's directory.
        metadata: The model's metadata.
        run_summary: The summary of the model's run. If None, the sections on the run are preserved.
        int8_metrics: The accuracy in int8, if the model has been quantized.
        quiet: Whether to omit the message on edited sections that could not be updated.
    """
    path = model_directory / README_FILENAME
    if metadata.feature_spec:
        input_section = _format_slide_input_section(metadata.feature_spec, model_directory)
    else:
        input_section = _format_patch_input_section(metadata)
    sections = {
        "model": _format_model_section(metadata),
        "input": input_section,
        "decisions": _format_decision_section(metadata, int8_metrics),
        "limits": _format_limitations_section(metadata),
        "use": _format_usage_section(metadata),
    }
    if run_summary is not None:
        sections |= _format_run_sections(metadata, run_summary, model_directory)
    if not path.exists():
        write_bytes(path, _format_new_card(metadata, sections).encode(errors="backslashreplace"))
        return
    stale_names = update_generated_sections(path, sections)
    if quiet or stale_names == []:
        return
    if stale_names is None:
        stale_titles = "the whole file"
    else:
        stale_titles = ", ".join(SECTION_TITLES.get(name, name) for name in stale_names)
    log_message(
        f"{path} has your own text, which was not overwritten. Bring this up to date: "
        f"{stale_titles}."
    )


def _format_new_card(metadata: ModelMetadata, sections: Mapping[str, str]) -> str:
    """Formats a whole README.md, with `MISSING_RUN_TEXT` for any section not in `sections`."""
    front_matter = sections.get(FRONT_MATTER_SECTION)
    if not front_matter:
        front_matter = _format_front_matter(metadata, pretrained_sources=[], metrics=None)
    blocks = [
        f"---\n{wrap_generated_section(FRONT_MATTER_SECTION, front_matter, is_yaml=True)}\n---",
        f"# A classifier of histopathology {metadata.item_name}",
        EDITING_INSTRUCTIONS,
    ]
    for name, title in SECTION_TITLES.items():
        text = sections.get(name, MISSING_RUN_TEXT)
        blocks.append(f"## {title}\n\n{wrap_generated_section(name, text)}")
    return "\n\n".join(blocks) + "\n"


def _format_run_sections(
    metadata: ModelMetadata, run_summary: RunSummary, model_directory: Path
) -> dict[str, str]:
    """Formats the sections that depend on the model's run, keyed by section name."""
    pretrained_sources = run_summary.pretrained_sources
    metrics = run_summary.test_metrics
    sections = {
        "data": _format_data_section(metadata, run_summary),
        "start": _format_pretrained_section(metadata, pretrained_sources),
    }
    if metrics is None and model_directory.resolve().name != MODEL_DIRECTORY_NAME:
        # This is a copy of a model whose run has since continued, so its card keeps its metrics.
        return sections
    return sections | {
        "scores": _format_metrics_section(metrics),
        FRONT_MATTER_SECTION: _format_front_matter(metadata, pretrained_sources, metrics),
    }


def _format_front_matter(
    metadata: ModelMetadata, pretrained_sources: list[dict[str, Any]], metrics: Metrics | None
) -> str:
    """Formats the YAML that the Hub reads: the task, classes, base models and test metrics."""
    task = "image-classification"
    front_matter: dict[str, Any] = {
        "library_name": "lgffn_jax",
        "pipeline_tag": task,
        "tags": ["histopathology", "jax"],
        "classes": list(metadata.classes),
    }
    if base_models := [source["name"] for source in pretrained_sources if source["name"]]:
        front_matter["base_model"] = base_models
    if metrics:
        metric_entries = [
            {"type": name, "name": title, "value": round(metrics[name], 4)}
            for name, title in METRIC_TITLES.items()
            if metrics.get(name) is not None
        ]
        dataset = {"type": "private", "name": "The test split of the training data"}
        result = {"task": {"type": task}, "dataset": dataset, "metrics": metric_entries}
        front_matter["model-index"] = [{"name": metadata.architecture.name, "results": [result]}]
    return yaml.safe_dump(front_matter, sort_keys=False, allow_unicode=True)


def _format_model_section(metadata: ModelMetadata) -> str:
    """Formats the section on the classes and the architecture."""
    class_names = ", ".join(f'"{escape_markdown(name)}"' for name in metadata.classes)
    lines = [f"Classes, in output order: {class_names}."]
    if len(metadata.classes) == 2:
        lines.append("The second class is the positive class.")
    if metadata.is_ordered:
        lines.append("The classes are ordinal, from the lowest grade to the highest.")
    architecture_name = escape_markdown(metadata.architecture.display_name)
    lines.append(f"Architecture: {architecture_name}, {metadata.parameter_count:,} parameters.")
    return _format_bullet_list(lines)


def _format_patch_input_section(metadata: ModelMetadata) -> str:
    """Formats the section on a patch-level model's input size, scale and preprocessing."""
    long_edge, short_edge = metadata.patch_size
    if metadata.patch_microns:
        scale = f" at {metadata.patch_microns / long_edge:.3g} µm per pixel"
    else:
        scale = ", at an unrecorded scale"
    mean = ", ".join(f"{value:g}" for value in metadata.preprocessing.mean)
    std = ", ".join(f"{value:g}" for value in metadata.preprocessing.std)
    lines = [
        f"RGB patches of {long_edge} x {short_edge} px{scale}.",
        f"Patches are resized to {metadata.image_size} px (bicubic), scaled to the range 0 to 1, "
        f"and normalised with mean {mean} and standard deviation {std}.",
    ]
    if metadata.reference_stain_fit is not None:
        stain_method = metadata.reference_stain_fit.method.title()
        lines.append(
            f"Patches from other sites are stain-normalised with the {stain_method} method."
        )
    if metadata.tta_view_count > 1:
        lines.append(
            f"Test-time augmentation averages the logits of {metadata.tta_view_count} flipped and "
            "rotated views."
        )
    lines.append("lgffn_jax applies these steps automatically.")
    return _format_bullet_list(lines)


def _format_slide_input_section(feature_spec: Mapping[str, Any], model_directory: Path) -> str:
    """Formats the section on a multiple-instance learning model's tiles and encoder."""
    tile_microns = feature_spec["tile_microns"]
    tile_pixels = feature_spec["tile_pixels"]
    lines = [
        "This is a multiple-instance learning model: a slide is a bag of tissue tiles, each a "
        f"vector of {feature_spec['width']:,} features."
    ]
    if tile_microns and tile_pixels:
        lines.append(f"Tiles are {tile_pixels} px and {tile_microns:.4g} µm wide.")
    if (model_directory / ENCODER_DIRECTORY_NAME).exists():
        lines.append(
            f"The encoder that extracts the features is in `{ENCODER_DIRECTORY_NAME}/`, with its "
            "preprocessing."
        )
    else:
        lines.append(
            "The model has no encoder: pass .h5 files whose features were extracted in the same "
            "way as its training features."
        )
    return _format_bullet_list(lines)


def _format_data_section(metadata: ModelMetadata, run_summary: RunSummary) -> str:
    """Formats the section with the size of each split, by class and in groups."""
    splits = run_summary.split_counts
    rows = [
        [class_name, *(f"{split.class_counts.get(class_name, 0):,}" for split in splits)]
        for class_name in metadata.classes
    ]
    rows.append([f"All {metadata.item_name}", *(f"{split.row_count:,}" for split in splits)])
    if run_summary.has_groups:
        rows.append(["Groups", *(f"{split.group_count:,}" for split in splits)])
        note = "A group is a patient or a slide. No group appears in more than one split."
    else:
        note = "The data had no patient IDs, so the splits were not checked for patient overlap."
    table = DisplayTable(("Class", "Training", "Validation", "Test"), rows)
    return f"{format_markdown_table(table)}\n{note}"


def _format_metrics_section(metrics: Metrics | None) -> str:
    """Formats the section with the overall and per-class test metrics, and their caveats."""
    if metrics is None:
        return "These weights have not been tested yet."
    calibration_state = "after" if metrics["calibration"]["fitted_on"] else "before any"
    introduction = (
        f"Results on the run's test split, {calibration_state} calibration: "
        f"{formatting.describe_test_set(metrics)}."
    )
    # Notes from loading the data may name files, columns and patients, so publish only the counts.
    publishable_metrics = {**metrics, "notes": [], "calibration": {"fitted_on": None}}
    notes = (
        formatting.describe_interval_method(metrics),
        *formatting.collect_case_notes(metrics),
        *formatting.collect_evaluation_notes(publishable_metrics),
    )
    return "\n\n".join(
        [
            escape_markdown(introduction),
            format_markdown_table(formatting.build_metrics_table(metrics)).strip(),
            format_markdown_table(formatting.build_class_table(metrics)).strip(),
            _format_bullet_list(map(escape_markdown, notes)),
        ]
    )


def _format_decision_section(metadata: ModelMetadata, int8_metrics: dict[str, Any] | None) -> str:
    """Formats the section on the calibration, the decision threshold and int8 accuracy."""
    calibration = metadata.calibration
    lines = []
    if calibration.fitted_on:
        lines.append(
            f"Probabilities are calibrated with a temperature of {calibration.temperature:.3g}."
        )
    else:
        lines.append("Probabilities are not calibrated.")
    if calibration.threshold is None:
        lines.append("The prediction is the class with the highest probability.")
    else:
        positive_classes = " + ".join(
            escape_markdown(metadata.classes[index]) for index in calibration.positive_indices
        )
        lines.append(
            f"The threshold is {calibration.threshold:.3g}, on the probability of "
            f"{positive_classes}."
        )
    if calibration.stain_fit is not None:
        lines.append("The calibration is specific to the staining of one site.")
    if int8_metrics:
        lines.append(format_int8_metrics(int8_metrics))
    return _format_bullet_list(lines)


def _format_limitations_section(metadata: ModelMetadata) -> str:
    """Formats the section on the intended use and on distribution shift."""
    lines = [
        "The model is for research use, and is not a medical device.",
        f"It assigns one of its {len(metadata.classes)} classes to every input, including "
        "out-of-distribution inputs such as another organ, another stain or an artefact.",
        "The metrics were measured on data from the same source as the training data. Another "
        "laboratory's stain or scanner can lower them, and can shift the decisions even if the AUC "
        "is unchanged. Run `lgffn evaluate` on your own labelled data first.",
    ]
    if not metadata.patch_microns:
        lines.append("It has no recorded scale, so inputs at the wrong scale can't be detected.")
    return _format_bullet_list(lines)


def _format_pretrained_section(
    metadata: ModelMetadata, pretrained_sources: list[dict[str, Any]]
) -> str:
    """Formats the section on the sources of pretrained weights and their licenses."""
    if not (metadata.feature_spec or metadata.training["model"].get("pretrained")):
        return "The model was trained from random weights."
    rows = [
        (source["name"] or "Weights from a local file", source["licence"] or "unknown")
        for source in pretrained_sources
    ]
    if not rows:
        rows = [("unknown", "unknown")]
    table = DisplayTable(("Source", "Licence stated in its model card"), rows)
    note = "These licences, and the terms of the training data, may also apply to this model."
    return f"{format_markdown_table(table)}\n{note}"


def _format_usage_section(metadata: ModelMetadata) -> str:
    """Formats the section with a shell example and a Python example."""
    shell_command, python_statement = USAGE_EXAMPLES[metadata.item_name]
    return (
        "`MODEL` is this directory, or `hf:OWNER/NAME` on the Hugging Face Hub. Loading the model "
        f"executes no code from it.\n\n```sh\n{shell_command}\n```\n\n"
        f"```python\nimport lgffn_jax\n\n{python_statement}\n```"
    )


def _format_bullet_list(lines: Iterable[str]) -> str:
    """Formats `lines` as a Markdown bullet list."""
    return "\n".join(f"- {line}" for line in lines)
