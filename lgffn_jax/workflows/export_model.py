"""Implements `lgffn export`, which writes a model as an ONNX file."""

from pathlib import Path

from lgffn_jax.data.discovery import PathLike
from lgffn_jax.inference.onnx.export import export_onnx
from lgffn_jax.system.console import log_message
from lgffn_jax.system.errors import UserError
from lgffn_jax.workflows.inputs import ModelLike, resolve_predictor
from lgffn_jax.workflows.output_guard import guard_outputs


def export(model: ModelLike, out: PathLike) -> None:
    """Writes a model as an ONNX file, after checking that it gives the same probabilities.

    The file maps uint8 (N, H, W, 3) images to calibrated class probabilities.

    Args:
        model: A patch-level model from `load`, a run or model directory, or "hf:OWNER/NAME".
        out: The output file, which must end in .onnx.

    Returns:
        None. The input shape and the largest difference in probability are printed.

    Raises:
        UserError: If `model` or `out` is invalid, the model holds a stain fit for one site, or the
            ONNX model's outputs differ from the model's by more than the float32 tolerance.
    """
    output_path = Path(out).expanduser()
    if output_path.suffix.lower() != ".onnx":
        raise UserError(f"--out must be a file such as model.onnx, not {output_path}.")
    predictor = resolve_predictor(model, "float32")
    if predictor.site:
        raise UserError(
            f"The calibration of {predictor.directory} includes stain normalization for one site, "
            "which the ONNX file can't include. Export a copy after `lgffn calibrate --reset`."
        )
    with guard_outputs("export", output_path):
        max_error = export_onnx(predictor.directory, predictor.metadata, output_path)
    image_size = predictor.metadata.image_size
    class_names = ", ".join(predictor.classes)
    log_message(f"Wrote {output_path}: uint8 (N, {image_size}, {image_size}, 3) to {class_names}.")
    log_message(
        f"In the parity check, its probabilities are within {max_error:.0e} of the model's."
    )
    if predictor.metadata.reference_stain_fit:
        log_message(
            "The ONNX file doesn't normalize stains, so on images from another site its outputs "
            "differ from the model's."
        )
