"""Loads the pretrained weights that a run starts from, and records their provenance."""

import collections
import dataclasses
import functools
import json
import math
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lgffn_jax.artifacts import pretrained
from lgffn_jax.artifacts.architecture_inference import (
    get_native_image_size,
    infer_encoder_architecture,
    infer_resnet50_preprocessing,
    resolve_vit_config,
    select_vit_source,
)
from lgffn_jax.artifacts.hub import (
    get_hub_commit,
    get_hub_repo_id,
    parse_pretrained_sources,
    resolve_pretrained_source,
)
from lgffn_jax.artifacts.leakage import save_pretraining_index
from lgffn_jax.artifacts.pretrained import PretrainedSource, load_pretrained_source, read_license
from lgffn_jax.artifacts.run_directory import CONFIG_FILENAME, INITIALIZATION_DIRECTORY_NAME
from lgffn_jax.models.architecture import PROBE_MODEL_NAME, Architecture
from lgffn_jax.models.base import Classifier
from lgffn_jax.models.registry import (
    MODEL_REGISTRY,
    build_model,
    get_preprocessing,
    get_size_multiple,
)
from lgffn_jax.system.atomic_io import write_json
from lgffn_jax.system.console import log_message
from lgffn_jax.system.tables import read_csv, write_csv
from lgffn_jax.workflows.encoders import format_encoder_settings, format_source_name
from lgffn_jax.workflows.training.resume import read_existing_run_record
from lgffn_jax.workflows.training.run_config import DataConfig, ModelConfig, RunConfig

TENSOR_REPORT_FILENAME = "tensors.csv"
TENSOR_REPORT_COLUMNS = ("status", "source", "network", "reason")
SOURCES_FILENAME = "sources.json"


class WeightInitializer:
    """The loader of the sources in `model.pretrained`.

    They are read at most once, and only if a new run needs them.
    """

    def __init__(self, source_names: str | None, *, shared: bool = False) -> None:
        """Parses `source_names`, the value of `model.pretrained`.

        If the sources are `shared` by several models, each model uses only those that suit it.
        """
        self._source_names = parse_pretrained_sources(source_names)
        self._is_shared = shared
        self._validated_architectures: set[Architecture] = set()
        self._logged_messages: set[str] = set()

    @functools.cached_property
    def sources(self) -> list[PretrainedSource]:
        """The pretrained sources, which are downloaded and read on first access."""
        return [
            load_pretrained_source(resolve_pretrained_source(name)) for name in self._source_names
        ]

    def resolve_config(self, run_config: RunConfig, workdir: Path) -> RunConfig:
        """Returns `run_config` with the values that the sources or the run in `workdir` determine.

        These are the ViT's hyperparameters, and a linear probe's encoder and image size. Call it
        before loading the data, so that missing or incompatible weights are reported promptly.
        """
        if run_config.model.architecture.is_mil:
            return run_config
        stored_record = read_existing_run_record(workdir)
        if stored_record:
            run_config = _restore_stored_values(run_config, stored_record)
        else:
            model_config = self._resolve_model_config(run_config.model)
            run_config = dataclasses.replace(run_config, model=model_config)
        if run_config.model.name == PROBE_MODEL_NAME:
            data_config = self._resolve_probe_image_size(run_config, stored_record)
            run_config = dataclasses.replace(run_config, data=data_config)
        if self._source_names:
            message = self._format_encoder_settings(run_config, is_resumed=bool(stored_record))
            if message not in self._logged_messages:  # A study resolves a config for each run.
                self._logged_messages.add(message)
                log_message(message)
        return run_config

    def _format_encoder_settings(self, run_config: RunConfig, *, is_resumed: bool) -> str:
        """Formats the resolved input size, normalization and pooling, with their origins."""
        model_config = run_config.model
        architecture = model_config.architecture
        image_size = model_config.vit_side or run_config.data.image_size
        settings = (architecture, get_preprocessing(architecture), image_size)
        if is_resumed:
            name = ", ".join(self._source_names)
            return format_encoder_settings(name, *settings, {}, f"the run's {CONFIG_FILENAME}")
        if not (architecture.vit or architecture.encoder):
            name = ", ".join(format_source_name(source.path) for source in self.sources)
            origins = {"image_size": "data.image_size"} if image_size else {}
            if architecture.preprocessing:
                origins["mean"] = next(
                    source.origins["mean"] for source in self.sources[::-1] if source.origins
                )
            return format_encoder_settings(name, *settings, origins)
        source = select_vit_source(self.sources)
        origins = dict(source.origins)
        if not (
            architecture.encoder and image_size and image_size == get_native_image_size(source)
        ):
            origins.pop("image_size", None)
            if image_size:
                origins["image_size"] = "data.image_size"
        for setting, key, value in (
            ("image_size", "model.vit_side", model_config.vit_side),
            ("mean", "model.vit_deviation", model_config.vit_deviation),
            ("mean", "model.vit_mean", model_config.vit_mean),
            ("pooling", "model.vit_pooling", model_config.vit_pooling),
        ):
            if value and not (source.metadata and architecture.encoder):
                origins[setting] = key
        return format_encoder_settings(format_source_name(source.path), *settings, origins)

    def _resolve_model_config(self, model_config: ModelConfig) -> ModelConfig:
        """Infers the encoder or ViT from the sources, and checks that their weights load."""
        if model_config.name == PROBE_MODEL_NAME:
            encoder = infer_encoder_architecture(self.sources, model_config.vit_overrides)
            return dataclasses.replace(model_config, encoder=encoder)
        if MODEL_REGISTRY[model_config.name].has_vit:
            vit_config = resolve_vit_config(self.sources, model_config.vit_overrides)
            model_config = dataclasses.replace(model_config, vit=vit_config)
        elif model_config.name == "resnet50":  # The only CNN with known encoders.
            preprocessing = infer_resnet50_preprocessing(self.sources)
            model_config = dataclasses.replace(model_config, preprocessing=preprocessing)
        architecture = model_config.architecture
        if self._source_names and architecture not in self._validated_architectures:
            network = build_model(architecture, 2)
            self.load_weights(network, architecture, classes=(), report_directory=None)
            self._validated_architectures.add(architecture)
        return model_config

    def _resolve_probe_image_size(
        self, run_config: RunConfig, stored_record: Mapping[str, Any] | None
    ) -> DataConfig:
        """Returns the `data` section with image sizes that suit a linear probe's encoder."""
        image_size = run_config.data.image_size
        if image_size is None:
            # A frozen encoder can't adapt to another input size.
            if stored_record:
                image_size = stored_record["data"]["image_size"]
            else:
                image_size = get_native_image_size(self.sources[0])
        min_image_size = run_config.data.least_image_size
        if min_image_size is not None:
            size_multiple = get_size_multiple(run_config.model.architecture)
            min_image_size = math.ceil(min_image_size / size_multiple) * size_multiple
        return dataclasses.replace(
            run_config.data, image_size=image_size, least_image_size=min_image_size
        )

    def load_weights(
        self,
        network: Classifier,
        architecture: Architecture,
        classes: Sequence[str],
        report_directory: Path | None,
    ) -> None:
        """Loads the pretrained weights into `network`.

        Unless `report_directory` is None, its contents are replaced with the status of each tensor,
        the sources' provenance and the index of their training data.
        """
        sources = self.sources
        if self._is_shared:
            matching_sources = [
                source for source in sources if pretrained.has_backbone_weights(source, network)
            ]
            sources = matching_sources or sources
        tensor_report = pretrained.load_pretrained_weights(network, architecture, classes, sources)
        if report_directory is None:
            return
        # An earlier attempt that ended before its first checkpoint may have left this directory.
        shutil.rmtree(report_directory, ignore_errors=True)
        if not sources:
            return
        report_path = report_directory / TENSOR_REPORT_FILENAME
        write_csv(report_path, TENSOR_REPORT_COLUMNS, tensor_report)
        write_json(
            report_directory / SOURCES_FILENAME,
            list(iter_source_provenance(source.path for source in sources)),
        )
        save_pretraining_index(
            report_directory, (source.path for source in sources if source.metadata)
        )
        counts = collections.Counter(tensor.status for tensor in tensor_report)
        summary = ", ".join(f"{counts[status]} {status}" for status in pretrained.LOAD_STATUSES)
        log_message(f"Pretrained tensors: {summary}. Each is listed in {report_path}")


def _restore_stored_values(run_config: RunConfig, stored_record: Mapping[str, Any]) -> RunConfig:
    """Returns `run_config` with the ViT, encoder and recipe of the run that it resumes.

    A run from release 0.4.0 or earlier has no `train.frozen_stages`. So that its original command
    still resumes it, no stage is frozen and `train.epochs` defaults to the stored value.
    """
    train_config = run_config.train
    if "frozen_stages" not in stored_record["train"]:
        if train_config.frozen_stages:
            log_message(
                "This run started before train.frozen_stages existed, so no weights are frozen."
            )
        epochs = train_config.epochs or stored_record["train"]["epochs"]
        train_config = dataclasses.replace(train_config, frozen_stages=0, epochs=epochs)
    model_config = run_config.model
    stored_architecture = Architecture.from_json(stored_record["model"])
    if stored_architecture.name == model_config.name:
        model_config = dataclasses.replace(
            model_config,
            vit=stored_architecture.vit,
            encoder=stored_architecture.encoder,
            preprocessing=stored_architecture.preprocessing,
        )
    return dataclasses.replace(run_config, model=model_config, train=train_config)


def read_pretrained_tensor_names(report_directory: Path) -> set[str]:
    """Returns the names of the network's tensors that a run loaded from its pretrained sources."""
    report_path = report_directory / TENSOR_REPORT_FILENAME
    if not report_path.exists():
        return set()
    tensor_report = read_csv(report_path)
    return set(tensor_report["network"][tensor_report["status"] == pretrained.LOADED])


def iter_source_provenance(source_paths: Iterable[Path]) -> Iterator[dict[str, Any]]:
    """Yields the hub name, license and hub commit of each source, for the model card.

    A source that is the model of an earlier run is followed by the sources of that run.
    """
    for path in source_paths:
        provenance = {"name": get_hub_repo_id(path), "licence": read_license(path)}
        if commit := get_hub_commit(path):
            provenance["commit"] = commit
        yield provenance
        parent_sources_path = path.parent / INITIALIZATION_DIRECTORY_NAME / SOURCES_FILENAME
        if path.is_dir() and parent_sources_path.is_file():
            yield from json.loads(parent_sources_path.read_bytes())
