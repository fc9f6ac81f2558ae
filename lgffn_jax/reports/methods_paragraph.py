"""Formats a paragraph for a manuscript's Methods section, from only what the run recorded."""

import importlib.metadata
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lgffn_jax.config import normalize_stored_config
from lgffn_jax.models.architecture import PROBE_MODEL_NAME, Architecture
from lgffn_jax.reports import formatting

JsonMapping = Mapping[str, Any]

AUGMENTATION_DESCRIPTIONS = {
    "flips": "flips and 90° rotations",
    "stain": "stain jitter",
    "colour": "colour jitter",
    "blur": "blur",
}
POOLING_DESCRIPTIONS = {
    "attention": "gated attention pooling (Ilse et al. 2018)",
    "mean": "mean pooling",
    "max": "max pooling",
}
SPLIT_DESCRIPTIONS = {"train": "training", "val": "validation", "test": "testing"}
CHECKPOINT_DESCRIPTIONS = {
    "best": "the epoch with the lowest validation loss",
    "last": "the final epoch",
}
LIBRARY_TITLES = {"python": "Python", "jax": "JAX", "flax": "Flax", "optax": "Optax"}
DISTRIBUTION_NAME = "lgffn-jax"


def format_methods_paragraph(metrics: JsonMapping) -> str:
    """Formats the paragraph on the model, data, training, testing and software of metrics.json."""
    config = normalize_stored_config(metrics["model"]["training"])
    sentences = [
        *_describe_model(metrics["model"], config),
        *_describe_data(metrics, config),
        *_describe_training(metrics, config),
        *_describe_testing(metrics),
        _describe_software(metrics),
    ]
    return " ".join(sentences)


def _join_with_and(phrases: Sequence[str]) -> str:
    """Joins one or more phrases as in "a, b and c"."""
    if len(phrases) == 1:
        return phrases[0]
    return f"{', '.join(phrases[:-1])} and {phrases[-1]}"


def _format_parameter_count(count: int) -> str:
    """Formats `count` as in "14.7 million parameters" or "41,538 parameters"."""
    number = f"{count / 1e6:.1f} million" if count >= 1e6 else f"{count:,}"
    return f"{number} parameters"


def _describe_model(model_metadata: JsonMapping, config: JsonMapping) -> Iterator[str]:
    """Yields the sentences on the architecture, its initial weights and its inputs."""
    architecture = Architecture.from_json(model_metadata["architecture"])
    parameter_count = _format_parameter_count(model_metadata["parameters"])
    if feature_spec := model_metadata.get("features"):
        yield _describe_tile_features(feature_spec)
        yield (
            f"A multiple-instance learning model with {POOLING_DESCRIPTIONS[architecture.name]} "
            f"and {parameter_count} was trained on slide-level labels only."
        )
        return
    initial_weights = _describe_initial_weights(config["model.pretrained"])
    if architecture.name == PROBE_MODEL_NAME:
        yield (
            f"The model ({parameter_count}) was a linear probe on a frozen encoder with "
            f"{initial_weights}."
        )
    else:
        yield (
            f"The architecture was {architecture.display_name}, with {parameter_count}, and was "
            f"initialised with {initial_weights}."
        )
    if vit_config := (architecture.encoder or architecture).vit:
        pooled_output = "its class token"
        if vit_config.pooling != "class":
            pooled_output += ", concatenated with the mean of its patch tokens,"
        yield (
            f"The vision transformer (ViT) had {vit_config.depth} blocks of width "
            f"{vit_config.width}, and {pooled_output} was used for classification."
        )
    if architecture.name == "lgffn_vit":
        yield "Each of the two branches had its own loss, and their logits were averaged."
    if "patch_size" in model_metadata:
        yield from _describe_patch_inputs(model_metadata)


def _describe_initial_weights(pretrained: str | None) -> str:
    """Describes the comma-separated sources in the config key `model.pretrained`."""
    if not pretrained:
        return "random weights"
    sources = ["a local file" if name == "local" else name for name in pretrained.split(",")]
    return f"pretrained weights from {_join_with_and(sources)}"


def _describe_tile_features(feature_spec: JsonMapping) -> str:
    """Describes the bags of tile features that a multiple-instance learning model takes."""
    sentence = "Each slide was represented as a bag of tiles"
    if tile_microns := feature_spec.get("tile_microns"):
        sentence += f" {tile_microns:.0f} µm wide"
    sentence += f", each encoded as a {feature_spec['width']}-dimensional feature vector"
    if encoder_name := feature_spec.get("encoder"):
        sentence += f" by the frozen encoder {encoder_name}"
    return f"{sentence}."


def _describe_patch_inputs(model_metadata: JsonMapping) -> Iterator[str]:
    """Yields the sentences on the size and scale of the patches, and on test-time augmentation."""
    width, height = model_metadata["patch_size"]
    image_size = model_metadata["image_size"]
    sentence = f"The inputs were patches of {width} x {height} px"
    if patch_microns := model_metadata["patch_microns"]:
        sentence += f" at {patch_microns / width:.3g} µm per pixel"
    if (width, height) != (image_size, image_size):
        sentence += f", resized to {image_size} x {image_size} px"
    yield f"{sentence}."
    if model_metadata["views"] > 1:
        yield (
            f"For test-time augmentation, logits were averaged over {model_metadata['views']} "
            "flipped and rotated views of each patch."
        )


def _describe_data(metrics: JsonMapping, config: JsonMapping) -> Iterator[str]:
    """Yields the sentences on the development data and its splits or cross-validation folds."""
    training = metrics["model"]["training"]
    if "data_source" not in training:
        return
    item_name = formatting.get_item_name(metrics)
    class_count = len(metrics["model"]["classes"])
    yield (
        f"The model was developed on {training['images']:,} {item_name}s in {class_count} classes "
        f"({training['data_source']})."
    )
    split_counts = training.get("split_counts", {})
    if fold_count := metrics.get("pooled_folds"):
        yield (
            f"It was evaluated by {fold_count}-fold cross-validation, stratified by class "
            f"(seed {config['data.split_seed']}). For each test fold, one fifth of the remaining "
            "data was held out for validation."
        )
    elif split_counts:
        split_method = _describe_split_method(training["given_splits"], config["data.split_seed"])
        yield f"{split_method}, giving {_describe_split_sizes(split_counts, item_name)}."
    if any(counts["groups"] for counts in split_counts.values()):
        yield "No group (e.g. patient) appeared in more than one split."


def _describe_split_method(predefined_splits: Sequence[str], seed: int) -> str:
    """Returns a main clause on which splits came with the data and which were drawn at random."""
    randomization = f"at random (stratified by class; seed {seed})"
    if not predefined_splits:
        return f"The data were split {randomization}"
    if len(predefined_splits) == len(SPLIT_DESCRIPTIONS):
        return "The dataset's predefined splits were used"
    purposes = _join_with_and([SPLIT_DESCRIPTIONS[split] for split in predefined_splits])
    return (
        f"The dataset's predefined splits were used for {purposes}, and each missing split was "
        f"drawn from the training data {randomization}"
    )


def _describe_split_sizes(split_counts: JsonMapping, item_name: str) -> str:
    """Lists the number of items and of any groups in each split."""
    phrases = []
    for split, purpose in SPLIT_DESCRIPTIONS.items():
        counts = split_counts[split]
        group_count = f" ({counts['groups']:,} groups)" if counts["groups"] else ""
        phrases.append(f"{counts['images']:,} {item_name}s{group_count} for {purpose}")
    return _join_with_and(phrases)


def _describe_training(metrics: JsonMapping, config: JsonMapping) -> Iterator[str]:
    """Yields the sentences on the loss, optimizer, augmentation and checkpoint selection."""
    training = metrics["model"]["training"]
    if "train" not in training:
        return
    class_weighting = ""
    if config["train.balance_classes"]:
        class_weighting = ", with classes weighted by inverse frequency,"
    if "probe_c" in training:
        if metrics.get("pooled_folds"):
            selected_value = "in each fold"
        else:
            selected_value = f"(C = {training['probe_c']:g})"
        yield (
            f"L2-regularised logistic regression{class_weighting} was fitted to the standardised "
            "features, and the regularisation strength was selected by validation loss "
            f"{selected_value}."
        )
        return
    epoch_count = config["train.epochs"]
    epoch_noun = "epochs" if epoch_count > 1 else "epoch"
    yield (
        f"The cross-entropy loss{class_weighting} was minimised for {epoch_count} {epoch_noun} "
        f"using the AdamW optimiser ({_describe_hyperparameters(training, config)})."
    )
    augmentations = [
        description
        for key, description in AUGMENTATION_DESCRIPTIONS.items()
        if config[f"augment.{key}"]
    ]
    if augmentations:
        yield f"Data augmentation consisted of random {_join_with_and(augmentations)}."
    else:
        yield "No data augmentation was applied."
    if frozen_count := training.get("frozen_parameters"):
        stage_count = config["train.frozen_stages"]
        stages = f"first {stage_count} stages" if stage_count > 1 else "first stage"
        yield f"In the {stages}, {frozen_count:,} parameters were frozen."
    weights = "moving average of the weights" if config["train.average_weights"] else "checkpoint"
    checkpoint = CHECKPOINT_DESCRIPTIONS[config["train.keep"]]
    if "epoch" in training:
        checkpoint += f" (epoch {training['epoch']})"
    yield f"The {weights} at {checkpoint} was used for testing."


def _describe_hyperparameters(training: JsonMapping, config: JsonMapping) -> str:
    """Lists the learning rates, schedule, weight decay, batch size and seed."""
    learning_rate = config["train.learning_rate"]
    phrases = [f"learning rate {learning_rate:g}"]
    if training["model"].get("vit"):
        vit_learning_rate = config["train.vit_learning_rate"] or learning_rate
        phrases.append(
            f"ViT learning rate {vit_learning_rate:g} with a layer-wise decay of "
            f"{config['train.layer_decay']:g}"
        )
    if config["train.schedule"] == "cosine":
        phrases.append("warm-up followed by cosine decay")
    phrases += [
        f"weight decay {config['train.weight_decay']:g}",
        f"batch size {config['train.batch_size']}",
        f"seed {config['seed']}",
    ]
    return "; ".join(phrases)


def _describe_testing(metrics: JsonMapping) -> Iterator[str]:
    """Yields the sentences on the test set, the decision rule and the statistics."""
    item_name = formatting.get_item_name(metrics)
    test_data = metrics["data"]
    source = "synthetic data" if test_data["synthetic"] else Path(test_data["source"]).name
    sentence = f"The test set comprised {formatting.describe_test_set_size(metrics)} from {source}"
    if metrics.get("pooled_folds"):
        sentence += ", each classified by the model from which it was held out"
    yield f"{sentence}."
    if excluded_count := metrics["left_out"]:
        yield (
            f"A further {excluded_count:,} {item_name}s were excluded because they had been used "
            "for training, validation or calibration."
        )
    if excluded_count := metrics.get("left_out_by_patient"):
        yield (
            f"A further {excluded_count:,} {item_name}s were excluded because their patients had "
            "contributed data to training, validation or calibration."
        )
    if stain_method := metrics.get("stain"):
        yield (
            f"The test {item_name}s were stain-normalised to the training patches with the "
            f"{stain_method} method."
        )
    yield from formatting.describe_decision_rule(metrics)
    if positive_class := metrics["positive_class"]:
        yield f"The positive class was {positive_class}."
    if "kappa" in metrics:
        yield (
            "Cohen's kappa was computed with quadratic weights, with the classes in the order "
            f"{', '.join(metrics['classes'])}."
        )
    if metrics["cases"]:
        yield formatting.describe_case_aggregation(metrics)
    yield formatting.describe_jackknife(metrics)


def _describe_software(metrics: JsonMapping) -> str:
    """Describes the software versions, separately for training and testing if they differ."""
    training_versions = metrics["model"]["training"].get("versions", {})
    installed_version = importlib.metadata.version(DISTRIBUTION_NAME)
    training_version = training_versions.get(DISTRIBUTION_NAME, installed_version)
    libraries = ", ".join(
        f"{title} {training_versions[key]}"
        for key, title in LIBRARY_TITLES.items()
        if key in training_versions
    )
    if not libraries:
        return f"Analyses were performed with lgffn_jax {installed_version}."
    if training_version == installed_version:
        return f"Analyses were performed with lgffn_jax {installed_version} ({libraries})."
    return (
        f"Training was performed with lgffn_jax {training_version} ({libraries}), and testing "
        f"with lgffn_jax {installed_version}."
    )
