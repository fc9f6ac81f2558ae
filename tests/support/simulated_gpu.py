"""Runs the `lgffn` command with the CPU devices reported as GPUs, to exercise the GPU code path."""

from lgffn_jax.compute import devices
from lgffn_jax.inference import engine_selection
from lgffn_jax.main import run


def simulate_gpu_devices():
    """Patches this process to select the GPU ops and the JAX inference engine."""
    original_init = devices.DeviceMesh.__init__

    def initialize_as_gpu(self, *args, **kwargs):
        original_init(self, *args, **kwargs)
        self.platform = "gpu"

    devices.DeviceMesh.__init__ = initialize_as_gpu
    engine_selection.has_accelerator = lambda: True


if __name__ == "__main__":
    simulate_gpu_devices()
    run()
