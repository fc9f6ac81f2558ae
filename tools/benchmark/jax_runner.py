"""Builds the lgffn_jax workloads: a run's training step, and `predict` from files to CSV.

`workers.call_in_subprocess` calls this module's checks and `write_recipe_files` by name.
"""

import dataclasses
import functools
import json
import time
from pathlib import Path
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from lgffn_jax import load
from lgffn_jax.artifacts.architecture_inference import resolve_vit_config
from lgffn_jax.artifacts.hub import parse_pretrained_sources, resolve_pretrained_source
from lgffn_jax.artifacts.metadata import ModelMetadata
from lgffn_jax.artifacts.pretrained import load_pretrained_source, load_pretrained_weights
from lgffn_jax.artifacts.serialization import save_weights
from lgffn_jax.compute.devices import DeviceMesh
from lgffn_jax.compute.ops.cpu_matmul import batched_matmul
from lgffn_jax.data.discovery import iter_image_paths
from lgffn_jax.data.loader import Batch
from lgffn_jax.imaging.decoding import decode_image, resize_image
from lgffn_jax.imaging.mpp import ImageFile
from lgffn_jax.inference.engine_selection import InferencePlan
from lgffn_jax.models.architecture import Architecture
from lgffn_jax.models.base import flatten_state
from lgffn_jax.models.encoders.vit import count_vit_blocks
from lgffn_jax.models.registry import MODEL_REGISTRY, build_model
from lgffn_jax.system.allocator import HeapMonitor, trim_heap
from lgffn_jax.system.atomic_io import write_json
from lgffn_jax.system.serialization import serialize_dataclass
from lgffn_jax.training.optimizer import create_adamw
from lgffn_jax.training.steps import StepFunctions
from lgffn_jax.training.train_config import build_step_functions
from lgffn_jax.workflows.predict_files import write_predictions_csv
from tools.benchmark.cases import (
    GPU_STEPS_PER_ROUND,
    PAPER_RECIPE,
    RECIPE_FILENAME,
    BenchmarkInputs,
    Variant,
    Workload,
    iter_round_paths,
    select_pretrained_names,
)
from tools.benchmark.jobs import SYNTHETIC_IMAGE_COUNTS

if TYPE_CHECKING:
    from lgffn_jax.workflows.training.run_config import RunConfig

CLASS_NAMES = ("Normal", "Abnormal")
NUM_CLASSES = len(CLASS_NAMES)
CPU_TRAINING_IMAGES_PER_ROUND = 16
MAX_INT8_CALIBRATION_IMAGES = 16
MATMUL_REPEAT_COUNT = 12
PAPER_IMAGE_SIZE = 160


def _create_single_device_mesh() -> DeviceMesh:
    return DeviceMesh(jax.devices()[:1])


def _load_recipe_config(recipe: str) -> "RunConfig":
    # Imported late, so that the benchmarks of the paper's network don't need ml-collections.
    from lgffn_jax.config import load_config
    from lgffn_jax.workflows.training.run_config import RunConfig

    return RunConfig.from_config(load_config(recipe))


def write_recipe_files(recipe: str, recipe_directory: Path, pretrained: bool) -> None:
    """Writes the initial weights and the config that both libraries use for `recipe`.

    The config is resolved for a training set of 4,000 small patches.
    """
    config = _load_recipe_config(recipe)
    source_names = parse_pretrained_sources(config.model.pretrained if pretrained else None)
    sources = [load_pretrained_source(resolve_pretrained_source(name)) for name in source_names]
    architecture = config.model.architecture
    if MODEL_REGISTRY[architecture.name].has_vit:
        vit_config = resolve_vit_config(sources, config.model.vit_overrides)
        architecture = dataclasses.replace(architecture, vit=vit_config)
    model = build_model(architecture, NUM_CLASSES)
    load_pretrained_weights(model, architecture, (), sources)
    save_weights(recipe_directory, nnx.state(model))
    vit_depth = count_vit_blocks(model)
    resolved_values = {
        "architecture": serialize_dataclass(architecture),
        "image_size": config.data.least_image_size,
        "epochs": config.train.build_schedule(SYNTHETIC_IMAGE_COUNTS["train"]).num_epochs,
        "learning_rate_multipliers": {
            name: config.train.learning_rate_multipliers.get_multiplier(name, vit_depth)
            for name in flatten_state(nnx.state(model, nnx.Param))
        },
    }
    write_json(recipe_directory / RECIPE_FILENAME, config.serialize() | resolved_values)


def _build_steps(
    variant: Variant, devices: DeviceMesh, recipe_directory: Path | None
) -> tuple[StepFunctions, int, int]:
    """Returns the variant's step functions, image size and batch size."""
    if recipe_directory is None:
        model = build_model(Architecture(), NUM_CLASSES)
        ops = devices.create_ops(variant.precision)
        optimizer = create_adamw(learning_rate=1e-5, weight_decay=0.01)
        return StepFunctions(model, optimizer, devices, ops), variant.image_size, variant.batch_size
    config = json.loads((recipe_directory / RECIPE_FILENAME).read_bytes())
    run_config = _load_recipe_config(variant.recipe)
    model = build_model(Architecture.from_json(config["architecture"]), NUM_CLASSES)
    pretrained_names = select_pretrained_names(config["learning_rate_multipliers"].keys())
    frozen_stages = 0 if variant.full_workload else 1
    schedule = run_config.train.build_schedule(SYNTHETIC_IMAGE_COUNTS["train"])
    steps = build_step_functions(
        model,
        devices,
        train_config=dataclasses.replace(run_config.train, frozen_stages=frozen_stages),
        schedule=schedule,
        augmentation=run_config.augment,
        seed=run_config.seed,
        training_labels=np.arange(NUM_CLASSES),
        pretrained_names=pretrained_names,
    )
    return steps, config["image_size"], schedule.batch_size


def build_training_workload(
    variant: Variant, on_gpu: bool, recipe_directory: Path | None
) -> Workload:
    """Builds a workload that repeats the training step on one batch of random pixels."""
    devices = _create_single_device_mesh()
    steps, image_size, batch_size = _build_steps(variant, devices, recipe_directory)
    shape = batch_size, image_size, image_size, 3
    pixels = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    batch = Batch(pixels, np.arange(batch_size, dtype=np.int32) % NUM_CLASSES)
    state = steps.create_initial_state()
    cpu_step_count = max(1, CPU_TRAINING_IMAGES_PER_ROUND // batch_size)
    step_count = GPU_STEPS_PER_ROUND if on_gpu else cpu_step_count
    heap_monitor = HeapMonitor()

    @functools.cache
    def get_compiled_step() -> jax.stages.Compiled:
        """Compiles the step on first use, in the same way as the training loop."""
        compiled_step = steps.train_step.lower(state, devices.shard_batch(batch)).compile()
        trim_heap()
        return compiled_step

    def run_round() -> int:
        nonlocal state
        for _ in range(step_count):
            heap_monitor.wait_or_trim_heap(devices.get_host_temp_bytes(get_compiled_step()))
            state, *_ = get_compiled_step()(state, batch)
        jax.block_until_ready(state)
        return step_count * batch_size

    return run_round


def _save_untrained_model(model_directory: Path, image_size: int) -> None:
    """Saves the paper's network, with random weights, as a model that `load` accepts."""
    save_weights(model_directory, nnx.state(build_model(Architecture(), NUM_CLASSES)))
    patch_size = image_size, image_size
    metadata = ModelMetadata(Architecture(), CLASS_NAMES, image_size, patch_size, None, 0, {})
    metadata.save(model_directory)


def build_prediction_workload(
    variant: Variant, on_gpu: bool, temp_directory: Path, inputs: BenchmarkInputs
) -> Workload:
    """Builds a workload that predicts from image files to a CSV file.

    It uses an untrained model if `inputs` has none of the variant's image size, and synthetic
    images if `inputs` has no images.
    """
    model_directory, image_directory, _ = inputs
    image_size = variant.image_size
    if model_directory is None or image_size not in (0, load(model_directory).metadata.image_size):
        model_directory = temp_directory / "model"
        _save_untrained_model(model_directory, image_size)
    if image_directory is None:
        from lgffn_jax.data.sources.synthetic import write_synthetic

        image_directory = temp_directory / "images"
        images_per_class = 1024 if on_gpu else 96
        write_synthetic(image_directory, images_per_class, image_size)
    paths = list(iter_image_paths(image_directory))
    predictor = load(model_directory, variant.precision)
    if variant.precision == "int8":
        from lgffn_jax.inference.onnx.quantization import build_int8_onnx

        sample_paths = paths[:: len(paths) // MAX_INT8_CALIBRATION_IMAGES + 1]
        pixels = np.stack([resize_image(decode_image(path), image_size) for path in sample_paths])
        _, engine = build_int8_onnx(predictor.directory, predictor.metadata, pixels)
        predictor.inference_plan = InferencePlan.from_engine(
            engine, predictor.metadata.tta_view_count
        )
    if variant.full_workload:
        predictor.inference_plan = predictor.inference_plan._replace(
            adaptive_passes=predictor.inference_plan.full_passes
        )
    uses_full_tta = variant.recipe != PAPER_RECIPE and variant.full_workload
    cpu_file_count = 16 if uses_full_tta else 64
    round_paths = iter_round_paths(image_directory, on_gpu, cpu_file_count)

    def run_round() -> int:
        files = {ImageFile(path): "" for path in next(round_paths)}
        write_predictions_csv(predictor, files, temp_directory / "predictions.csv", resize_any=True)
        return len(files)

    return run_round


def measure_float32_agreement(run_directory: Path) -> dict[str, float]:
    """Compares precision "auto" with adaptive TTA to the run's float32 test predictions."""
    from sklearn.metrics import roc_auc_score

    from lgffn_jax.system.tables import read_csv

    predictor = load(run_directory)
    float32_rows = read_csv(run_directory / "test" / "predictions.csv")
    predictions = list(predictor.iter_predictions(list(float32_rows["path"]), adaptive=True))
    probabilities = predictor.metadata.calibration.compute_probabilities(
        np.array([prediction.logits for prediction in predictions])
    )
    positive_class = predictor.classes[1]
    is_positive = float32_rows["label"] == positive_class
    is_same_label = float32_rows["prediction"] == predictor.decide(probabilities)
    view_counts = [prediction.tta_view_count for prediction in predictions]
    return {
        "same labels": float(np.mean(is_same_label)),
        "ROC AUC": roc_auc_score(is_positive, probabilities[:, 1]),
        "float32's": roc_auc_score(
            is_positive, float32_rows[f"prob_{positive_class}"].astype(float)
        ),
        "views a patch": float(np.mean(view_counts)),
    }


def get_gpu_peak_bytes() -> int:
    """Returns the peak GPU memory that JAX has used in this process."""
    return _create_single_device_mesh().device_list[0].memory_stats()["peak_bytes_in_use"]


def measure_device() -> dict:
    """Returns the device's description and peak matmul FLOP/s by precision, and the FLOPs per
    input pixel of the paper's network with the reference ops."""
    devices = _create_single_device_mesh()
    matrix_size = 2048 if devices.platform == "cpu" else 8192
    matmul = jax.jit(batched_matmul)
    peak_flops = {}
    for precision in sorted({"float32", devices.resolve_precision("auto")}):
        matrix = jnp.asarray(np.random.default_rng(0).random((matrix_size, matrix_size)), precision)
        durations = []
        for _ in range(MATMUL_REPEAT_COUNT):
            start_time = time.perf_counter()
            matmul(matrix, matrix).block_until_ready()
            durations.append(time.perf_counter() - start_time)
        peak_flops[precision] = 2 * matrix_size**3 / min(durations)
    graph, state = nnx.split(build_model(Architecture(), NUM_CLASSES))
    forward = jax.jit(lambda state, images: nnx.merge(graph, state)(images))
    images = np.zeros((1, PAPER_IMAGE_SIZE, PAPER_IMAGE_SIZE, 3), np.float32)
    with jax.default_device(jax.devices("cpu")[0]):
        cost_analysis = forward.lower(state, images).cost_analysis()
    return {
        "device": str(devices),
        "on_gpu": devices.platform != "cpu",
        "auto": devices.resolve_precision("auto"),
        "peak_flops": peak_flops,
        "flops_a_pixel": (cost_analysis or {})["flops"] / PAPER_IMAGE_SIZE**2,
    }


def check_parity() -> dict[str, float]:
    """Runs the comparison of `make parity` at 160 px, with this device's float32 ops.

    Returns:
        The maximum absolute error of the logits, and the maximum relative errors of the gradients,
        the BatchNorm statistics and the weight updates.

    Raises:
        AssertionError: An error exceeds its tolerance.
    """
    from oracle import cases, jax_trace
    from oracle.pytorch import trace

    ops = _create_single_device_mesh().create_ops("float32")
    expected = trace.trace_logits(PAPER_IMAGE_SIZE) | trace.trace_training(PAPER_IMAGE_SIZE)
    logits = jax_trace.trace_logits(PAPER_IMAGE_SIZE, ops, ["lgffn"])
    actual = jax_trace.trace_training(PAPER_IMAGE_SIZE, ops)
    cases.assert_logits_close(logits, expected)
    errors = {"logits": float(np.abs(logits["logits/lgffn"] - expected["logits/lgffn"]).max())}
    for quantity in ("gradient", "statistics", "update"):
        traces = cases.filter_trace(actual, quantity), cases.filter_trace(expected, quantity)
        cases.assert_traces_close(*traces)
        errors[quantity] = float(cases.compute_max_relative_error(*traces))
    return errors
