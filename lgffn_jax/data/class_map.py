"""Implements `--map`, which maps each label of a dataset to one or more of a model's classes."""

import collections
import dataclasses
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Self

import numpy as np
from jaxtyping import Float, Int

from lgffn_jax.data.classes import build_unknown_class_error, is_negative_class, parse_class_names
from lgffn_jax.data.discovery import normalize_name
from lgffn_jax.data.manifest import MAX_LISTED_CLASSES, format_label_counts
from lgffn_jax.system.errors import UserError, format_truncated_list

LabelMapping = Mapping[str, str | Sequence[str]] | Iterable[tuple[str, str]]
ClassIndexSet = frozenset[int]
"""A set of indices into the model's classes."""

REST_KEYWORD = "rest"
"""The `--map` value for all model classes that no `--map` flag names."""
IGNORE_KEYWORDS = ("ignore", "ignore*")
"""The `--map` values that exclude a label."""
IGNORE_INDEX = -1
"""The class index of an excluded label."""


def normalize_label_mapping(label_mapping: LabelMapping | None) -> dict[str, str]:
    """Converts a label mapping to the form of `--map`: from each label to classes joined by "+".

    Raises:
        UserError: If a label is mapped twice.
    """
    if isinstance(label_mapping, Mapping):
        items: Iterable[tuple[str, str | Sequence[str]]] = label_mapping.items()
    else:
        items = label_mapping or ()
    pairs = [
        (label, target if isinstance(target, str) else "+".join(target)) for label, target in items
    ]
    counts = collections.Counter(normalize_name(label) for label, _ in set(pairs))
    for label, _ in pairs:
        if counts[normalize_name(label)] > 1:
            raise UserError(f"--map names {label} twice. Join its classes, as in {label}=A+B.")
    return dict(pairs)


@dataclasses.dataclass(frozen=True)
class ClassMap:
    """A partition of a model's classes into output classes, each the sum of its members."""

    model_classes: tuple[str, ...]
    classes: tuple[str, ...]
    """The names of the output classes."""
    member_indices: tuple[ClassIndexSet, ...]
    """The model classes in each output class."""
    label_mapping: Mapping[str, str] = dataclasses.field(default_factory=dict)
    """The `--map` flags from which the map was built."""
    model_index_by_label: Mapping[str, int] = dataclasses.field(default_factory=dict)
    """One model class of each mapped or aliased label, or `IGNORE_INDEX`. Keys are normalized."""
    notes: tuple[str, ...] = ()

    @classmethod
    def create_identity(cls, classes: Sequence[str]) -> Self:
        """Creates the map whose output classes are the model's `classes`."""
        member_indices = tuple(frozenset([index]) for index in range(len(classes)))
        return cls(tuple(classes), tuple(classes), member_indices)

    @property
    def membership_matrix(self) -> Float[np.ndarray, "model_classes classes"]:
        """The matrix that is 1 where a model class is a member of an output class, else 0."""
        is_member = [
            [index in members for members in self.member_indices]
            for index in range(len(self.model_classes))
        ]
        return np.array(is_member, float)

    @property
    def member_names(self) -> dict[str, list[str]]:
        """The names of the model classes in each output class."""
        return {
            name: [self.model_classes[index] for index in sorted(members)]
            for name, members in zip(self.classes, self.member_indices, strict=True)
        }

    @property
    def is_order_preserving(self) -> bool:
        """Whether the output classes are consecutive ranges in order, so grades stay ordinal."""
        indices = [index for members in self.member_indices for index in sorted(members)]
        return indices == sorted(indices)

    def encode_labels(self, labels: Iterable[str]) -> Int[np.ndarray, " images"]:
        """Returns each label's output class index, or `IGNORE_INDEX` for an excluded label.

        Raises:
            UserError: If a label is neither mapped nor a model class.
        """
        labels = list(labels)
        index_by_key = {**_build_class_index(self.model_classes), **self.model_index_by_label}
        if unknown_labels := sorted(
            label for label in set(labels) if normalize_name(label) not in index_by_key
        ):
            raise build_unknown_class_error(unknown_labels, self.model_classes)
        # `IGNORE_INDEX` is -1, so it selects the last element and maps to itself.
        output_indices = [*self.membership_matrix.argmax(1), IGNORE_INDEX]
        return np.array(
            [output_indices[index_by_key[normalize_name(label)]] for label in labels], np.int32
        )

    def find_exact_cover(self, model_indices: Collection[int]) -> tuple[int, ...] | None:
        """Returns the output classes whose members are exactly `model_indices`, or None."""
        cover = tuple(
            index
            for index, members in enumerate(self.member_indices)
            if members & set(model_indices)
        )
        member_count = sum(len(self.member_indices[index]) for index in cover)
        return cover if member_count == len(model_indices) else None

    def to_binary(self) -> Self:
        """Reduces more than two output classes to one class versus the rest.

        The positive class is the first that `--map` names, preferring one that is not negative.

        Raises:
            UserError: If `--map` names no class.
        """
        if len(self.classes) == 2:
            return self
        mapped_indices = [
            index for index in self.encode_labels(self.label_mapping) if index != IGNORE_INDEX
        ]
        if not mapped_indices:
            raise UserError(
                "A threshold requires two classes. Select the positive classes, as with "
                f"--map 'LABEL={'+'.join(self.model_classes[-2:])}', or omit the threshold."
            )

        def is_negative(index: int) -> bool:
            name = self.classes[index]
            return _has_negative_name(name, self.member_names[name])

        positive_index = min(mapped_indices, key=is_negative)
        positive_name = self.classes[positive_index]
        positive_members = self.member_indices[positive_index]
        negative_members = frozenset(range(len(self.model_classes))) - positive_members
        return dataclasses.replace(
            self,
            classes=(f"not {positive_name}", positive_name),
            member_indices=(negative_members, positive_members),
        )


def build_class_map(
    classes: Sequence[str],
    labels: Sequence[str],
    label_mapping: Mapping[str, str],
    aliases: Mapping[str, str | None] | None = None,
    positive_indices: Collection[int] = (),
    ordered: bool = False,
) -> ClassMap:
    """Builds the map from a model's classes to the labels of a dataset.

    Args:
        classes: The model's classes.
        labels: Each image's label.
        label_mapping: The `--map` flags, from `normalize_label_mapping`.
        aliases: The labels that training merged into a class, or excluded (None).
        positive_indices: The model classes that are known to form the positive class.
        ordered: Whether the model's classes are ordinal.

    Raises:
        UserError: If a label is unknown, or `label_mapping` doesn't give distinct classes.
    """
    index_by_key = _build_class_index(classes)
    members_by_label = _parse_member_sets(label_mapping, classes)
    model_index_by_label = {
        normalize_name(label): index_by_key.get(normalize_name(target or ""), IGNORE_INDEX)
        for label, target in (aliases or {}).items()
    }
    model_index_by_label |= {
        normalize_name(label): min(members_by_label.get(label, [IGNORE_INDEX]))
        for label in label_mapping
    }
    identity_map = dataclasses.replace(
        ClassMap.create_identity(classes),
        label_mapping=label_mapping,
        model_index_by_label=model_index_by_label,
    )
    index_by_label = dict(zip(labels, identity_map.encode_labels(labels).tolist(), strict=True))
    notes = []
    if excluded_labels := [label for label in labels if index_by_label[label] == IGNORE_INDEX]:
        notes.append(f"Excluded by label: {format_label_counts(excluded_labels)}.")
    if not members_by_label:
        return dataclasses.replace(identity_map, notes=tuple(notes))

    name_by_members = _name_output_classes(members_by_label, index_by_label, classes)
    unmapped_indices = frozenset(range(len(classes))).difference(*name_by_members)
    unmapped_names = format_truncated_list(
        [classes[index] for index in sorted(unmapped_indices)], MAX_LISTED_CLASSES
    )
    hint = f"To assign it to a label of your choice, add +{REST_KEYWORD} to that label's --map."
    if len(name_by_members) == 1:
        if not unmapped_indices:
            raise UserError("--map merges all of the model's classes into one. Keep at least two.")
        if len(unmapped_indices) == 1:
            name_by_members[unmapped_indices] = unmapped_names
        else:
            name_by_members[unmapped_indices] = f"not {next(iter(name_by_members.values()))}"
    elif unmapped_indices and len(name_by_members) == 2:
        # Two labels define a binary task. The unmapped classes join the label that has no --map
        # flag, or else the negative one.
        default_members = min(
            _sort_output_classes(name_by_members, classes, positive_indices, ordered),
            key=lambda members: members in members_by_label.values(),
        )
        default_name = name_by_members[default_members]
        name_by_members = {
            (members | unmapped_indices if members == default_members else members): name
            for members, name in name_by_members.items()
        }
        notes.append(f"No label maps to {unmapped_names}, which counts as {default_name}. {hint}")
    elif unmapped_indices:
        name_by_members |= {frozenset([index]): classes[index] for index in unmapped_indices}
        notes.append(
            f"No label maps to {unmapped_names}, so predicting it counts as an error. {hint}"
        )
    name_counts = collections.Counter(map(normalize_name, name_by_members.values()))
    for name in name_by_members.values():
        if name_counts[normalize_name(name)] > 1:
            raise UserError(
                f"{name} would name two classes. Add the model's class {name} to a --map flag."
            )
    member_indices = _sort_output_classes(name_by_members, classes, positive_indices, ordered)
    return ClassMap(
        model_classes=tuple(classes),
        classes=tuple(name_by_members[members] for members in member_indices),
        member_indices=tuple(member_indices),
        label_mapping=label_mapping,
        model_index_by_label=model_index_by_label,
        notes=tuple(notes),
    )


def _parse_member_sets(
    label_mapping: Mapping[str, str], classes: Sequence[str]
) -> dict[str, ClassIndexSet]:
    """Returns the model classes of each label in `label_mapping`, except the ignored labels."""
    index_by_key = _build_class_index(classes)
    keys_by_label: dict[str, list[str]] = {}
    for label, target in label_mapping.items():
        if normalize_name(target) in index_by_key or normalize_name(target) not in IGNORE_KEYWORDS:
            names = parse_class_names(target, "+", classes, "--map", extra_name=REST_KEYWORD)
            keys_by_label[label] = [normalize_name(name) for name in names]
    mapped_keys = {key for keys in keys_by_label.values() for key in keys}
    # A model class with the name of the keyword takes precedence over the keyword.
    indices_by_key = {
        REST_KEYWORD: [index for key, index in index_by_key.items() if key not in mapped_keys]
    }
    indices_by_key |= {key: [index] for key, index in index_by_key.items()}
    members_by_label = {
        label: frozenset(index for key in keys for index in indices_by_key[key])
        for label, keys in keys_by_label.items()
    }
    for label, members in members_by_label.items():
        if not members:
            raise UserError(
                f"--map {label}={REST_KEYWORD} is empty, since the other flags name every class."
            )
    counts = collections.Counter(
        index for members in set(members_by_label.values()) for index in members
    )
    if repeated_classes := [classes[index] for index, count in counts.items() if count > 1]:
        raise UserError(
            f"--map includes {format_truncated_list(repeated_classes)} in two different sums. "
            "Keep each class in one."
        )
    return members_by_label


def _name_output_classes(
    members_by_label: Mapping[str, ClassIndexSet],
    index_by_label: Mapping[str, int],
    classes: Sequence[str],
) -> dict[ClassIndexSet, str]:
    """Names each output class after its labels in the data, listing those of `--map` first.

    Args:
        members_by_label: The model classes of each label in `--map`.
        index_by_label: One model class of each label in the data, or `IGNORE_INDEX`.
        classes: The model's classes. One with several labels keeps its name.
    """
    label_by_key = {normalize_name(label): label for label in index_by_label}
    labels_by_members: dict[ClassIndexSet, list[str]] = collections.defaultdict(list)
    for label, members in members_by_label.items():
        labels_by_members[members].append(label_by_key.get(normalize_name(label), label))
    merged_indices = frozenset().union(
        *(members for members in labels_by_members if len(members) > 1)
    )
    for label, index in sorted(index_by_label.items()):
        if index == IGNORE_INDEX or index in merged_indices:
            continue
        class_labels = labels_by_members[frozenset([index])]
        if label not in class_labels:
            class_labels.append(label)
    return {
        members: classes[min(members)]
        if len(members) == 1 and len(labels) > 1
        else "+".join(labels)
        for members, labels in labels_by_members.items()
    }


def _sort_output_classes(
    name_by_members: Mapping[ClassIndexSet, str],
    classes: Sequence[str],
    positive_indices: Collection[int],
    ordered: bool,
) -> list[ClassIndexSet]:
    """Sorts two classes as (negative, positive), and more by grade if `ordered`, else by name."""
    if len(name_by_members) > 2:
        if ordered:
            return sorted(name_by_members, key=min)
        return sorted(name_by_members, key=name_by_members.__getitem__)
    first_members = next(iter(name_by_members))

    def rank_as_positive(members: ClassIndexSet) -> tuple[bool, bool, int, bool]:
        """Returns a sort key that is larger for the likelier positive class."""
        member_names = [classes[index] for index in members]
        is_negative = _has_negative_name(name_by_members[members], member_names)
        highest_grade = max(members) if ordered else 0
        is_known_positive = members == set(positive_indices)
        return is_known_positive, not is_negative, highest_grade, members == first_members

    return sorted(name_by_members, key=rank_as_positive)


def _has_negative_name(name: str, member_names: Sequence[str]) -> bool:
    """Returns whether an output class or any of its members is named as a negative class."""
    return any(map(is_negative_class, [name, *member_names]))


def _build_class_index(classes: Sequence[str]) -> dict[str, int]:
    """Maps each normalized class name to its index."""
    return {normalize_name(name): index for index, name in enumerate(classes)}
