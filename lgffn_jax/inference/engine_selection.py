"""Selects the engines and inference passes that run a model on this machine.

On a CPU, JAX isn't imported once the model's ONNX graph is cached.
"""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple, Self

from lgffn_jax.artifacts.metadata import ModelMetadata, load_tta_sample
from lgffn_jax.compute.accelerator import has_accelerator, translate_oom_errors
from lgffn_jax.inference import MAX_ONNX_PARAMETERS
from lgffn_jax.inference.engines.protocol import (
    IMAGES_PER_ACCELERATOR,
    IMAGES_PER_CPU,
    Engine,
    EngineOutputs,
    PixelBatch,
)
from lgffn_jax.inference.tta_margins import fit_tta_margins
from lgffn_jax.inference.tta_scheduler import InferencePass

MIN_LOGIT_MARGIN = 0.04
"""The margin, in logits, below which a prediction is borderline and gets another pass. It is about
twice the standard deviation of the bfloat16 error in a trained LGFFN."""
FLOAT32_PASS_BATCH_SIZE = 16
"""The largest batch of the float32 pass on one accelerator, counting each TTA view as an image."""
BATCH_SIZE_OPTION = "--batch-size (in Python, the batch_size of `load`)"


class InferencePlan(NamedTuple):
    """A model's main engine, and its passes for each mode of test-time augmentation (TTA)."""

    engine: Engine
    precision: str
    """The engine's precision, plus "+float32" if borderline patches are run again in float32."""
    full_passes: list[InferencePass]
    """The passes that average all TTA views."""
    adaptive_passes: list[InferencePass]
    """The passes of adaptive TTA, which run only as many views as the decision needs."""
    per_view_passes: list[InferencePass]
    """The passes that run all TTA views, and keep each view's outputs separate."""

    @classmethod
    def from_engine(cls, engine: Engine, view_count: int) -> Self:
        """Builds a single-pass plan for an engine that averages `view_count` views itself."""
        passes = [InferencePass(lambda: engine, engine_view_count=view_count)]
        return cls(
            engine=engine,
            precision=engine.precision,
            full_passes=passes,
            adaptive_passes=passes,
            per_view_passes=passes,
        )


def build_inference_plan(
    directory: Path, metadata: ModelMetadata, precision: str, batch_size: int | None = None
) -> InferencePlan:
    """Loads the main engine for the model in `directory`, and plans its inference passes.

    JAX runs the model on an accelerator, or if it is too large for ONNX. OpenVINO runs it
    otherwise, and always in int8. `batch_size` is the number of images per device.
    """
    view_count = metadata.tta_view_count
    use_accelerator = precision != "int8" and has_accelerator()
    use_jax = precision != "int8" and (
        use_accelerator or metadata.parameter_count > MAX_ONNX_PARAMETERS
    )
    default_views_per_batch = IMAGES_PER_ACCELERATOR if use_accelerator else IMAGES_PER_CPU
    views_per_batch = batch_size * view_count if batch_size else default_views_per_batch
    # An accelerator generates views faster than its host, and an int8 graph is stored with TTA
    # built in.
    engine_view_count = view_count if use_accelerator or precision == "int8" else 1

    @functools.cache
    def get_or_load_engine(precision: str, views_per_batch: int, engine_view_count: int) -> Engine:
        """Loads one engine for each set of arguments. `views_per_batch` is per device."""
        load_engine = _load_jax_engine if use_jax else _load_openvino_engine
        images_per_device = max(1, views_per_batch // view_count)
        inputs_per_device = max(1, views_per_batch // engine_view_count)
        with translate_oom_errors(BATCH_SIZE_OPTION, images_per_device):
            engine_metadata = dataclasses.replace(metadata, tta_view_count=engine_view_count)
            engine = load_engine(directory, engine_metadata, precision, inputs_per_device)
            return OomTranslatingEngine(engine, images_per_device)

    main_engine = get_or_load_engine(precision, views_per_batch, engine_view_count)
    get_single_view_engine = functools.partial(get_or_load_engine, precision, views_per_batch, 1)
    view_indices = range(view_count // engine_view_count)
    full_passes = [
        InferencePass(
            lambda: main_engine,
            view_indices,
            min_margin=MIN_LOGIT_MARGIN,
            engine_view_count=engine_view_count,
        )
    ]
    # An encoder without a classification head has no borderline predictions.
    use_margins = precision == "auto" and len(metadata.classes) > 1

    float32_passes = []
    precision_label = main_engine.precision
    if use_margins and main_engine.precision != "float32":
        float32_views_per_batch = min(
            views_per_batch, FLOAT32_PASS_BATCH_SIZE if use_accelerator else view_count
        )
        get_float32_engine = functools.partial(
            get_or_load_engine, "float32", float32_views_per_batch, engine_view_count
        )
        float32_passes.append(
            InferencePass(get_float32_engine, view_indices, engine_view_count=engine_view_count)
        )
        precision_label += "+float32"

    adaptive_passes = full_passes
    if use_margins and (sample := load_tta_sample(directory, metadata)):
        margins = fit_tta_margins(sample, metadata.calibration) | {view_count: 0}
        adaptive_passes = [
            InferencePass(
                get_single_view_engine,
                view_indices=range(count // 2, count),
                min_margin=max(margin, MIN_LOGIT_MARGIN),
            )
            for count, margin in margins.items()
        ]
    return InferencePlan(
        engine=main_engine,
        precision=precision_label,
        full_passes=full_passes + float32_passes,
        adaptive_passes=adaptive_passes + float32_passes,
        per_view_passes=[InferencePass(get_single_view_engine, range(view_count))],
    )


def _load_jax_engine(
    directory: Path, metadata: ModelMetadata, precision: str, images_per_device: int
) -> Engine:
    """Imports JAX, and loads the model in `directory` into a `JaxEngine`."""
    from lgffn_jax.artifacts.serialization import load_network
    from lgffn_jax.inference.engines.jax_engine import JaxEngine

    network = load_network(directory, metadata)
    return JaxEngine(network, precision, images_per_device, metadata.tta_view_count)


def _load_openvino_engine(
    directory: Path, metadata: ModelMetadata, precision: str, batch_size: int
) -> Engine:
    """Imports OpenVINO, and loads the model in `directory` into an `OpenVinoEngine`."""
    from lgffn_jax.inference.onnx.cache import load_onnx_engine

    return load_onnx_engine(directory, metadata, precision, batch_size)


class OomTranslatingEngine:
    """An `Engine` wrapper whose out-of-memory errors tell the user to lower the batch size."""

    def __init__(self, engine: Engine, images_per_device: int) -> None:
        self.name = engine.name
        self.precision = engine.precision
        self.batch_size = engine.batch_size
        self.max_pending_batches = engine.max_pending_batches
        self._engine = engine
        self._images_per_device = images_per_device

    def submit_batch(self, pixels: PixelBatch) -> Callable[[], EngineOutputs]:
        """Submits `pixels`, translating out-of-memory errors both now and while waiting."""
        with translate_oom_errors(BATCH_SIZE_OPTION, self._images_per_device):
            wait_for_outputs = self._engine.submit_batch(pixels)
        return translate_oom_errors(BATCH_SIZE_OPTION, self._images_per_device)(wait_for_outputs)
