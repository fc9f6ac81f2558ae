"""Builds the PyTorch workloads, with channels-last memory, fused AdamW and autocast."""

import logging
from pathlib import Path

import torch

from oracle.pytorch.network import LGFFN
from tools.benchmark.cases import (
    GPU_STEPS_PER_ROUND,
    WEIGHTS_FILENAME,
    BenchmarkInputs,
    Variant,
    Workload,
    iter_round_paths,
)
from tools.benchmark.torch_finetune import DEVICE, TorchFinetuner


def build_paper_workload(variant: Variant, on_gpu: bool) -> Workload:
    """Builds a workload that trains or runs the paper's network on an on-device batch."""
    device = "cuda" if on_gpu else "cpu"
    torch.backends.cudnn.benchmark = True
    # "high" is TF32, which lgffn_jax also trains with.
    torch.set_float32_matmul_precision("high" if on_gpu else "highest")
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)
    is_training = variant.task == "train"
    torch.manual_seed(0)
    model = LGFFN().to(device, memory_format=torch.channels_last).train(is_training)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if variant.compiled:
        options = {"triton.cudagraphs": on_gpu, "freezing": not is_training}
        model = torch.compile(model, options=options)
    shape = variant.batch_size, 3, variant.image_size, variant.image_size
    images = torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)
    labels = torch.arange(variant.batch_size, device=device) % 2
    cpu_image_count = 16 if is_training else 64
    step_count = GPU_STEPS_PER_ROUND if on_gpu else max(1, cpu_image_count // variant.batch_size)

    def create_autocast() -> torch.autocast:
        return torch.autocast(device, torch.bfloat16, enabled=variant.precision == "bfloat16")

    def run_round() -> int:
        if is_training:
            for _ in range(step_count):
                optimizer.zero_grad()
                with create_autocast():
                    loss = torch.nn.functional.cross_entropy(model(images), labels)
                loss.backward()
                optimizer.step()
        else:
            # Autocast is outside the loop, so that the weights are cast once.
            with torch.no_grad(), create_autocast():
                for _ in range(step_count):
                    model(images)
        if on_gpu:
            torch.cuda.synchronize()
        return step_count * variant.batch_size

    return run_round


def build_recipe_workload(
    variant: Variant, on_gpu: bool, temp_directory: Path, inputs: BenchmarkInputs
) -> Workload:
    """Builds a workload that repeats a recipe's training step on a batch that is on the device.

    If `inputs` has images, it predicts from those files to CSV instead, with the weights that the
    lgffn_jax job trained.
    """
    assert inputs.recipe_directory
    weights_path = None
    if inputs.model_directory:
        weights_path = inputs.model_directory / "model" / WEIGHTS_FILENAME
    finetuner = TorchFinetuner(
        inputs.recipe_directory, variant.precision, variant.compiled, weights_path
    )
    if inputs.image_directory:
        round_paths = iter_round_paths(inputs.image_directory, on_gpu, cpu_file_count=16)
        weights = finetuner.get_inference_weights()
        csv_path = temp_directory / "out.csv"
        return lambda: len(
            finetuner.predict_to_csv(weights, next(round_paths), csv_path, variant.batch_size)
        )
    batch_size = finetuner.config["train"]["batch_size"]
    step_count = GPU_STEPS_PER_ROUND if on_gpu else 1
    shape = batch_size, finetuner.image_size, finetuner.image_size, 3
    pixels = torch.randint(256, shape, dtype=torch.uint8, device=DEVICE)
    labels = torch.arange(batch_size, device=DEVICE) % 2
    finetuner.initialize_optimizer(total_steps=10_000)

    def run_round() -> int:
        for _ in range(step_count):
            finetuner.train_step(pixels, labels)
        if on_gpu:
            torch.cuda.synchronize()
        return step_count * batch_size

    return run_round


def get_gpu_peak_bytes() -> int:
    """Returns the peak GPU memory that PyTorch has allocated in this process."""
    return torch.cuda.max_memory_allocated()
