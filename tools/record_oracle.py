"""Regenerates the oracle's recorded outputs: `python -m tools.record_oracle`. Needs PyTorch."""

import json

from oracle import cases, timm_weights, tiny_vits
from oracle.pytorch import timm_trace, trace, vits


def main() -> None:
    """Overwrites the recordings of the reference LGFFN, the timm models and the tiny ViTs."""
    for image_size in cases.IMAGE_SIZES:
        cases.save_recording(image_size, trace.compute_full_trace(image_size))
        print(f"Wrote {cases.get_recording_path(image_size)}")
    timm_traces = {name: timm_trace.trace_timm_model(name) for name in timm_weights.TIMM_NAMES}
    timm_weights.RECORDING_PATH.write_text(json.dumps(timm_traces) + "\n")
    print(f"Wrote {timm_weights.RECORDING_PATH}")
    tiny_vits.RECORDING_PATH.write_text(json.dumps(vits.trace_tiny_vits()) + "\n")
    print(f"Wrote {tiny_vits.RECORDING_PATH}")


if __name__ == "__main__":
    main()
