"""Process-wide settings and the fixtures that all test packages share."""

import ipaddress
import os
import socket
from pathlib import Path

import filelock
import hypothesis
import pytest
from jaxtyping import install_import_hook

from lgffn_jax.system import allocator, environment

# huggingface_hub reads these at import, and the tests must not depend on the user's settings.
for variable in ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT"):
    os.environ.pop(variable, None)
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["JAX_PLATFORMS"] = "cpu"
allocator.disable_heap_trimming()
environment.silence_library_logs()
# The shapes in the models' annotations are checked only here, so they cost users nothing.
install_import_hook(
    [f"lgffn_jax.models.{name}" for name in ("resnet", "pvt", "attention", "fusion", "lgffn")],
    "beartype.beartype",
)
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
hypothesis.settings.load_profile("seeded")

MAX_COMPILATION_CACHE_BYTES = 10**10


def pytest_collection_modifyitems(items):
    """Marks the tests that need a trained run or the real sample data as slow."""
    for item in items:
        if {"trained_run", "real_data"} & set(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session")
def shared_directory(tmp_path_factory):
    """A temporary directory that all pytest-xdist workers of this test run share."""
    base_directory = tmp_path_factory.getbasetemp()
    return base_directory.parent if "PYTEST_XDIST_WORKER" in os.environ else base_directory


@pytest.fixture(scope="session")
def build_once(shared_directory):
    """A function `(name, build) -> path` that calls `build(path)` in only one xdist worker.

    The other workers wait for the result. Tests must not modify it.
    """

    def get_or_build(name, build):
        path = shared_directory / name / name
        completion_marker = path.with_suffix(".complete")
        with filelock.FileLock(path.with_suffix(".lock")):
            if not completion_marker.exists():
                build(path)
                completion_marker.touch()
        return path

    return get_or_build


@pytest.fixture(scope="session", autouse=True)
def isolated_environment(tmp_path_factory, shared_directory):
    """Redirects the caches to temporary directories, and rejects hosts other than loopback."""
    original_getaddrinfo = socket.getaddrinfo

    def resolve_loopback_only(host, *args, **kwargs):
        assert host == "localhost" or ipaddress.ip_address(host).is_loopback, f"resolved {host}"
        return original_getaddrinfo(host, *args, **kwargs)

    # All workers and subprocesses share compiled programs. With a size limit, JAX locks the cache.
    jax_options = {
        "jax_compilation_cache_dir": str(shared_directory / "compiled"),
        "jax_compilation_cache_max_size": MAX_COMPILATION_CACHE_BYTES,
        "jax_persistent_cache_min_compile_time_secs": 0.2,
    }
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("LGFFN_CACHE", str(tmp_path_factory.mktemp("cache")))
        monkeypatch.setenv("TFDS_DATA_DIR", str(tmp_path_factory.mktemp("tfds")))
        monkeypatch.setattr(socket, "getaddrinfo", resolve_loopback_only)
        import jax  # Test collection has imported it, so it has already read its environment.

        for name, value in jax_options.items():
            jax.config.update(name, value)
            monkeypatch.setenv(name.upper(), str(value))
        yield


@pytest.fixture(scope="session")
def patch_directory(build_once):
    """Class directories of 40 + 40 synthetic 32 px patches. Read-only."""
    from tests.support.images import write_patch_dataset

    return build_once("patches", lambda path: write_patch_dataset(path, 40))


@pytest.fixture(scope="session")
def trained_run(build_once, patch_directory):
    """The run directory of a narrow LGFFN, trained on `patch_directory`. Read-only."""
    from tests.support.cli import run_training

    return build_once(
        "trained", lambda path: run_training(patch_directory, path, epochs=6).assert_success()
    )


@pytest.fixture(scope="session")
def real_data():
    """The directory of real sample data. Skips the test if LGFFN_TEST_DATA isn't set."""
    if "LGFFN_TEST_DATA" not in os.environ:
        pytest.skip("LGFFN_TEST_DATA isn't set")
    return Path(os.environ["LGFFN_TEST_DATA"])
