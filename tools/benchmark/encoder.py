"""Builds feature extraction workloads for a frozen DINOv2-S, in lgffn_jax and in Transformers."""

from pathlib import Path

from tools.benchmark.cases import Variant, Workload

ENCODER_NAME = "facebook/dinov2-small"
IMAGES_PER_ROUND = 128


def build_jax_workload(
    variant: Variant, temp_directory: Path, image_directory: Path | None
) -> Workload:
    """Builds a workload that embeds image files as `probe` does, with decoding and resizing."""
    from lgffn_jax.data.discovery import iter_image_paths
    from lgffn_jax.data.sources.synthetic import write_synthetic
    from lgffn_jax.workflows.encoders import load_encoder

    if image_directory is None:
        image_directory = temp_directory / "images"
        write_synthetic(image_directory, IMAGES_PER_ROUND // 2, variant.image_size)
    paths = list(iter_image_paths(image_directory))[:IMAGES_PER_ROUND]
    encoder = load_encoder(ENCODER_NAME, variant.image_size, variant.precision)
    return lambda: len(encoder.embed(paths, resize_any=True))


def build_torch_workload(variant: Variant, on_gpu: bool) -> Workload:
    """Builds the best case for Transformers: the input is already on the device, the weights are
    cast once, and the position embeddings already match the image size."""
    import torch
    import transformers

    device = "cuda" if on_gpu else "cpu"
    dtype = getattr(torch, variant.precision)
    config = transformers.AutoConfig.from_pretrained(ENCODER_NAME, image_size=variant.image_size)
    model = transformers.AutoModel.from_config(config).to(device, dtype).eval()
    if variant.compiled:
        model = torch.compile(model, options={"freezing": True})
    shape = variant.batch_size, 3, variant.image_size, variant.image_size
    images = torch.randn(shape).to(device, dtype)

    @torch.no_grad()
    def run_round() -> int:
        for _ in range(IMAGES_PER_ROUND // variant.batch_size):
            model(images).pooler_output.cpu()
        return IMAGES_PER_ROUND

    return run_round
