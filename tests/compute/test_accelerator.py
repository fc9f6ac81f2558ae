"""Tests missing and broken GPU plugins, out-of-memory errors, and multi-host setup."""

import importlib.util
import os
import signal
import socket
import sys
from pathlib import Path
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lgffn_jax
from lgffn_jax.compute import accelerator, devices
from lgffn_jax.inference.engines.openvino_engine import OpenVinoEngine
from tests.support.cli import run_cli, run_in_subprocess
from tests.support.images import make_patch

STORED_RUN = Path(__file__).parents[1] / "stored/format_1/run"
# Runs `lgffn` with its first argument as the path whose existence indicates an NVIDIA GPU.
MOCK_DEVICE_SCRIPT = (
    "import sys; from lgffn_jax import main; from lgffn_jax.compute import accelerator\n"
    "accelerator.NVIDIA_DEVICE_PATHS = [sys.argv.pop(1)]; main.run()"
)
OLD_DRIVER_PLUGIN = (
    "def initialize(): raise RuntimeError('cuInit(0) failed:\\n the driver is too old')"
)
BUSY_GPU_PLUGIN = (
    "from jax.extend.backend import register_backend_factory\n"
    "def create_client(): raise RuntimeError('the GPU is busy')\n"
    "def initialize():\n"
    "    register_backend_factory('mock', create_client, priority=500, fail_quietly=False)"
)
skip_if_plugin_installed = pytest.mark.skipif(
    importlib.util.find_spec("jax_plugins") is not None, reason="a real plugin is installed"
)


def run_with_plugin(directory, plugin_source, argv, *, has_gpu=True, platforms=""):
    """Runs `lgffn` in a subprocess in which `plugin_source` is JAX's CUDA plugin."""
    (directory / "jax_plugins").mkdir(exist_ok=True)
    (directory / "jax_plugins/xla_cuda13.py").write_text(plugin_source)
    env = {
        "PYTHONPATH": os.pathsep.join([str(directory), *sys.path]),
        "JAX_PLATFORMS": platforms,
        "CUDA_VISIBLE_DEVICES": "0",
    }
    device_path = directory if has_gpu else directory / "absent"
    command = [sys.executable, "-c", MOCK_DEVICE_SCRIPT, device_path]
    return run_in_subprocess(argv, command, env=os.environ | env)


@skip_if_plugin_installed
@pytest.mark.parametrize(
    ("plugin_source", "platforms", "cause"),
    [
        (OLD_DRIVER_PLUGIN, "", "cuInit(0) failed: the driver is too old"),
        (OLD_DRIVER_PLUGIN, "cuda", "the driver is too old"),
        (BUSY_GPU_PLUGIN, "", "the GPU is busy"),
    ],
    ids=["plugin_error", "plugin_error_with_cuda_requested", "client_error"],
)
def test_plugin_failure_aborts_training_before_data_is_read(
    tmp_path, plugin_source, platforms, cause
):
    argv = "--config=demo", "--workdir", tmp_path / "run", "--config.data.path=absent"
    result = run_with_plugin(tmp_path, plugin_source, argv, platforms=platforms)
    result.assert_user_error(cause, "JAX_PLATFORMS=cpu")


@skip_if_plugin_installed
def test_plugin_failure_aborts_prediction_only_if_gpu_would_be_used(tmp_path, patch_directory):
    image_path = next(patch_directory.rglob("*.png"))
    argv = "predict", image_path, "--model", STORED_RUN, "--out", tmp_path / "out.csv"
    run_with_plugin(tmp_path, OLD_DRIVER_PLUGIN, argv).assert_user_error("the driver is too old")

    stdout = run_with_plugin(tmp_path, OLD_DRIVER_PLUGIN, argv, platforms="cpu").assert_success()
    assert "CPU" not in stdout

    stdout = run_with_plugin(tmp_path, OLD_DRIVER_PLUGIN, argv, has_gpu=False).assert_success()
    assert "no NVIDIA GPU" in stdout


@skip_if_plugin_installed
@pytest.mark.parametrize(
    ("platforms", "visible_devices", "expected_line_count"),
    [("", "0", 1), ("cpu", "0", 0), ("", "", 0)],
    ids=["gpu_visible", "cpu_requested", "gpu_hidden"],
)
def test_gpu_without_plugin_is_logged_once(
    tmp_path, monkeypatch, capsys, request, platforms, visible_devices, expected_line_count
):
    lgffn_jax.load(STORED_RUN).predict([make_patch()])  # Caches the ONNX graph, which needs JAX.
    monkeypatch.setattr(accelerator, "NVIDIA_DEVICE_PATHS", [tmp_path])
    monkeypatch.setenv("JAX_PLATFORMS", platforms)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible_devices)
    monkeypatch.setitem(sys.modules, "jax", None)  # Makes `import jax` fail.
    accelerator.has_accelerator.cache_clear()
    request.addfinalizer(accelerator.has_accelerator.cache_clear)
    for _ in range(2):
        lgffn_jax.load(STORED_RUN).predict([make_patch()])
    stdout = capsys.readouterr().out
    assert len(stdout.splitlines()) == stdout.count("`cuda` extra") == expected_line_count


def trigger_oom_error():
    """Requests 1 PiB, which is more than any machine can address."""
    return jnp.zeros(2**50, jnp.uint8).block_until_ready()


def test_translate_oom_errors_names_outermost_setting_and_propagates_other_errors():
    with (
        pytest.raises(lgffn_jax.UserError, match=r"memory.*train\.test_batch_size.*\b64\b"),
        accelerator.translate_oom_errors("train.test_batch_size"),
        accelerator.translate_oom_errors("--batch-size", 64),
    ):
        trigger_oom_error()
    with (
        pytest.raises(ValueError, match="unrelated"),
        accelerator.translate_oom_errors("--batch-size"),
    ):
        raise ValueError("unrelated error")


@pytest.mark.parametrize("failing_stage", ["load", "submit", "wait"])
def test_engine_oom_error_names_batch_size_flag(monkeypatch, failing_stage):
    def submit_batch(*_):
        return trigger_oom_error if failing_stage == "wait" else trigger_oom_error()

    model = lgffn_jax.load(STORED_RUN, batch_size=3)
    if failing_stage != "load":
        assert model.inference_plan.engine.batch_size == 3  # Loads the engine before the patch.
    monkeypatch.setattr(OpenVinoEngine, "submit_batch", submit_batch)
    with pytest.raises(lgffn_jax.UserError, match=r"memory.*--batch-size.*\b3\b"):
        model.predict([make_patch()])


def test_batch_size_is_validated_and_does_not_change_probabilities(tmp_path, patch_directory):
    images = [make_patch(seed) for seed in range(7)]
    expected = lgffn_jax.load(STORED_RUN, "float32").predict(images)
    actual = lgffn_jax.load(STORED_RUN, "float32", batch_size=3).predict(images)
    np.testing.assert_allclose(actual, expected, atol=1e-6)

    argv = "predict", patch_directory, "--model", STORED_RUN, "--out", tmp_path / "out.csv"
    run_cli(*argv, "--batch-size=0").assert_user_error("--batch-size", "positive")
    run_cli(*argv, "--config.train.test_batch_size=8").assert_user_error(
        "`predict`", "no config", "--config.train.test_batch_size"
    )


@given(st.lists(st.integers(1, 8), min_size=1, max_size=4), st.integers(1, 32))
def test_select_devices_uses_most_devices_that_divide_batch(device_counts, images_per_host):
    host_count = len(device_counts)
    available_devices = [
        SimpleNamespace(process_index=host_index)
        for host_index, device_count in enumerate(device_counts)
        for _ in range(device_count)
    ]
    selected_devices = devices.select_devices(images_per_host * host_count, available_devices)
    devices_per_host = len(selected_devices) // host_count
    expected_host_indices = sorted([*range(host_count)] * devices_per_host)
    assert [device.process_index for device in selected_devices] == expected_host_indices
    assert images_per_host % devices_per_host == 0
    larger_counts = range(devices_per_host + 1, min(device_counts) + 1)
    assert all(images_per_host % count != 0 for count in larger_counts)


def test_resolve_batch_size_requires_multiple_of_host_count(monkeypatch):
    monkeypatch.setattr(jax, "process_count", lambda: 3)
    assert devices.resolve_batch_size(33, image_count=100) == 33
    assert devices.resolve_batch_size(33, image_count=20) == 18
    with pytest.raises(lgffn_jax.UserError, match=r"train\.batch_size=32.*multiple of 3"):
        devices.resolve_batch_size(32, image_count=100)


@pytest.mark.parametrize(
    ("host", "resolved_address", "expected"),
    [
        ("node1", "127.0.1.1", None),
        ("node1", "192.0.2.1", "node1:29500"),
        ("localhost", "127.0.0.1", "localhost:29500"),
        ("127.0.0.1", "127.0.0.1", "127.0.0.1:29500"),
        ("[::1]", "::1", "[::1]:29500"),
    ],
)
def test_coordinator_binds_all_interfaces_only_if_machine_name_resolves_to_loopback(
    monkeypatch, host, resolved_address, expected
):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", (resolved_address, 0))])
    assert devices.resolve_bind_address(host, "29500") == expected


@pytest.mark.parametrize("is_distributed", [False, True], ids=["local", "distributed"])
def test_command_handles_sigterm_and_uses_compilation_cache_unless_distributed(
    tmp_path, is_distributed
):
    script = (
        "import signal; from lgffn_jax import main\n"
        "def run_command(argv):\n"
        "    import jax; from lgffn_jax.compute.devices import initialize_devices\n"
        "    if argv: initialize_devices(argv[0], process_count=1, process_id=0)\n"
        "    jax.jit(jax.numpy.sin)(1.0)\n"
        "    signal.raise_signal(signal.SIGTERM)\n"
        "main._dispatch_command = run_command; main.run()"
    )
    with socket.create_server(("127.0.0.1", 0)) as server:
        free_port = server.getsockname()[1]
    argv = [f"127.0.0.1:{free_port}"] if is_distributed else []
    env = os.environ | {"LGFFN_CACHE": tmp_path, "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0"}
    env.pop("JAX_COMPILATION_CACHE_DIR", None)
    result = run_in_subprocess(argv, [sys.executable, "-c", script], env=env)
    assert result.exit_code == 128 + signal.SIGTERM
    is_cached = any(tmp_path.glob("lgffn_jax/compiled/*/jit_sin*"))
    assert is_cached != is_distributed
