"""Determines a model's classes and their order, and encodes labels as class indices."""

import dataclasses
import re
import shlex
from collections.abc import Iterable, Sequence

import numpy as np
from jaxtyping import Int

from lgffn_jax.data.discovery import normalize_name
from lgffn_jax.data.manifest import MAX_LISTED_CLASSES, Manifest, format_label_counts
from lgffn_jax.system.errors import UserError, format_name_suggestion, format_truncated_list

MAX_CLASSES = 1000
NEGATIVE_CLASS_NAMES = {
    "normal",
    "benign",
    "negative",
    "neg",
    "healthy",
    "control",
    "false",
    "no",
    "0",
}
NEGATION_PREFIXES = ("non", "not", "no")


def is_negative_class(name: str, other_name: str = "") -> bool:
    """Returns whether `name` denotes the negative (healthy) class.

    It does if it is in `NEGATIVE_CLASS_NAMES`, or if it negates an `other_name` that is not, as
    non-tumor negates tumor.
    """
    name = _simplify_class_name(name)
    other_name = _simplify_class_name(other_name)
    if name in (f"{prefix}{other_name}" for prefix in NEGATION_PREFIXES):
        return other_name not in NEGATIVE_CLASS_NAMES
    return name in NEGATIVE_CLASS_NAMES


def _simplify_class_name(name: str) -> str:
    """Normalizes `name` and removes separators and a numeric prefix: 0_Normal becomes normal."""
    without_separators = re.sub(r"[\s_-]", "", normalize_name(name))
    return re.sub(r"^\d+(?=[a-z])", "", without_separators)


def parse_class_names(
    text: str,
    separator: str,
    classes: Sequence[str],
    option_name: str | None,
    extra_name: str | None = None,
) -> list[str]:
    """Splits `text` into class names, spelled as in `classes`.

    The longest match wins, since a name may contain the separator, as HER2+ does.

    Args:
        text: Class names joined by `separator`.
        separator: The string between two names.
        classes: The valid names.
        option_name: The flag or config key that an error names. None skips unknown names.
        extra_name: A keyword that is accepted in addition to `classes`.

    Raises:
        UserError: If a name is unknown and `option_name` is set.
    """
    valid_names = [extra_name, *classes] if extra_name else classes
    name_by_key = {normalize_name(name): name for name in valid_names}
    names = []
    tokens = text.split(separator)
    while tokens:
        for token_count in range(len(tokens), 0, -1):
            key = normalize_name(separator.join(tokens[:token_count]))
            if key in name_by_key:
                names.append(name_by_key[key])
                del tokens[:token_count]
                break
        else:
            unknown_name = tokens.pop(0).strip() or "an empty name"
            if option_name:
                suggestion = format_name_suggestion(unknown_name, classes)
                raise UserError(
                    f"{option_name} contains {unknown_name}, which is not a class. {suggestion}"
                )
    return names


def parse_label_mapping(
    merge_classes: str | None,
    leave_out_classes: str | None,
    labels: Sequence[str],
    strict: bool = True,
) -> dict[str, str | None]:
    """Maps each merged label to its new class name, and each excluded label to None.

    Args:
        merge_classes: The value of data.merge_classes, such as `cancer=A+B,benign=C+D`.
        leave_out_classes: The value of data.leave_out_classes, such as `E,F`.
        labels: The distinct labels of the data.
        strict: Whether a name that is not in `labels` is an error, as it is for training data.

    Raises:
        UserError: If a value is malformed, or the mapping of a label is ambiguous.
    """
    merge_option = "data.merge_classes" if strict else None
    exclude_option = "data.leave_out_classes" if strict else None
    pairs: list[tuple[str, str | None]] = []
    merge_rules = re.split(r"[,;](?=[^,;=]*=)", merge_classes) if merge_classes else []
    for rule in merge_rules:
        new_name, _, old_names = (token.strip() for token in rule.partition("="))
        if not (new_name and old_names):
            raise UserError(
                f"data.merge_classes must have the form cancer=A+B,benign=C+D, but contains {rule}."
            )
        new_key = normalize_name(new_name)
        new_name = next((label for label in labels if normalize_name(label) == new_key), new_name)
        merged_labels = parse_class_names(old_names, "+", labels, merge_option)
        pairs += [(label, new_name) for label in merged_labels]
    if leave_out_classes:
        excluded_labels = parse_class_names(leave_out_classes, ",", labels, exclude_option)
        pairs += [(label, None) for label in excluded_labels]
    mapping = dict(pairs)
    if conflicting_labels := [label for label, target in pairs if mapping[label] != target]:
        raise UserError(
            f"{conflicting_labels[0]} appears twice in data.merge_classes and "
            "data.leave_out_classes. Name each class once."
        )
    if remapped_targets := [
        target for _, target in pairs if target and mapping.get(target, target) != target
    ]:
        raise UserError(
            f"data.merge_classes can't create a class named {remapped_targets[0]}, "
            "since that label is excluded or merged into another class."
        )
    return mapping


def relabel_manifest(
    manifest: Manifest, merge_classes: str | None, leave_out_classes: str | None
) -> Manifest:
    """Applies data.merge_classes and data.leave_out_classes, and adds a note for each."""
    rows = manifest.rows
    distinct_labels = [*sorted(set(rows["label"])), *manifest.empty_classes]
    mapping = parse_label_mapping(merge_classes, leave_out_classes, distinct_labels)
    if not mapping:
        return manifest
    is_excluded = rows["label"].isin([label for label, target in mapping.items() if target is None])
    notes = []
    if merge_classes:
        notes.append(f"Merged: {merge_classes}.")
    if is_excluded.any():
        notes.append(f"Excluded: {format_label_counts(rows['label'][is_excluded])}.")
    labels = [mapping.get(label, label) for label in rows["label"]]
    return dataclasses.replace(
        manifest.with_rows(rows.assign(label=np.array(labels, object))[~is_excluded]),
        empty_classes=tuple(name for name in manifest.empty_classes if name not in mapping),
        notes=(*manifest.notes, *notes),
    )


def resolve_classes(
    manifest: Manifest, positive_class: str | None, class_order: str | None = None
) -> tuple[str, ...]:
    """Returns the class names: (negative, positive) for two, else in `class_order` or sorted.

    Args:
        manifest: The training data.
        positive_class: The value of data.positive_class. None infers it.
        class_order: The value of data.class_order: every class name, separated by commas.

    Raises:
        UserError: If a class is empty, the class count is out of range, an argument is invalid,
            or the positive class can't be inferred.
    """
    names = sorted(set(manifest.rows["label"]))
    if not 2 <= len(names) <= MAX_CLASSES or manifest.empty_classes:
        counts = format_label_counts(manifest.rows["label"], manifest.empty_classes)
        raise UserError(
            f"Training needs 2 to {MAX_CLASSES:,} classes, each with images, but {manifest.source} "
            f"has: {counts}. Add images, remove empty directories, or pass the parent of the "
            "class directories."
        )
    if class_order:
        ordered_names = parse_class_names(class_order, ",", names, "data.class_order")
        if sorted(ordered_names) != names:
            raise UserError(
                f"data.class_order is {class_order}, but must name each class once: "
                f"{format_truncated_list(names, MAX_LISTED_CLASSES)}."
            )
        names = ordered_names
    if len(names) > 2:
        if positive_class is not None:
            raise UserError(
                f"data.positive_class={positive_class} requires two classes, "
                f"but there are {len(names)}."
            )
        return tuple(names)
    if positive_class is not None:
        positive_key = normalize_name(positive_class)
        if class_order and positive_key != normalize_name(names[1]):
            raise UserError(
                f"data.class_order makes {names[1]} the positive class, "
                f"but data.positive_class is {positive_class}."
            )
        if positive_key not in map(normalize_name, names):
            suggestion = format_name_suggestion(positive_class, names)
            raise UserError(
                f"data.positive_class is {positive_class}, which is not a class. {suggestion}"
            )
        return tuple(sorted(names, key=lambda name: normalize_name(name) == positive_key))
    if class_order:
        return tuple(names)
    first, second = names
    if is_negative_class(first, second) == is_negative_class(second, first):
        raise UserError(
            f"Can't infer from the names whether {first} or {second} is the positive class. "
            "Set --config.data.positive_class=NAME."
        )
    return (first, second) if is_negative_class(first, second) else (second, first)


def encode_labels(labels: Iterable[str], classes: Sequence[str]) -> Int[np.ndarray, " images"]:
    """Returns the index of each label in `classes`. An unknown label raises `UserError`."""
    labels = list(labels)
    index_by_key = {normalize_name(name): index for index, name in enumerate(classes)}
    index_by_label = {label: index_by_key.get(normalize_name(label)) for label in set(labels)}
    if unknown_labels := sorted(label for label, index in index_by_label.items() if index is None):
        raise build_unknown_class_error(unknown_labels, classes)
    return np.array([index_by_label[label] for label in labels], np.int32)


def build_unknown_class_error(labels: Sequence[str], classes: Sequence[str]) -> UserError:
    """Builds the error for `labels` that are not in `classes`, with an example of `--map`."""
    placeholder = "CLASS+CLASS" if len(classes) > 2 else "CLASS"
    example = shlex.quote(f"{labels[0]}={placeholder}")
    return UserError(
        f"The model has no class {format_truncated_list(labels)}. "
        f"Its classes are {format_truncated_list(classes, MAX_LISTED_CLASSES)}. "
        f"Map each label to them, as with --map {example}."
    )
