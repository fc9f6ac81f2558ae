"""Tests the packaging, the command-line help and the imports of the project as a whole."""

import os
import re
import sys
import zipfile

import pytest

from lgffn_jax.main import COMMANDS
from tests.support.cli import run_cli, run_in_subprocess

HEAVY_MODULES = ("jax", "tensorflow", "numpy", "pandas", "rich")
MODULES_MISSING_ON_GPU_HOST = (
    "tensorflow",
    "tensorflow_datasets",
    "clu",
    "ml_collections",
    "openvino",
    "platformdirs",
)


def run_python_script(script, *argv, **subprocess_options):
    """Runs `script` in a new interpreter, asserts that it succeeds, and returns its stdout."""
    result = run_in_subprocess(["-c", script, *argv], [sys.executable], **subprocess_options)
    return result.assert_success()


def test_wheel_includes_configs_and_html_templates(tmp_path, request):
    build_argv = ["-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    run_in_subprocess(build_argv, [sys.executable], cwd=request.config.rootpath).assert_success()
    install_directory = tmp_path / "site"
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(install_directory)
    script = (
        "from pathlib import Path\n"
        "from lgffn_jax import config\n"
        "from lgffn_jax.reports.html import write_html_page\n"
        "write_html_page(Path('page.html'), 'page.html', title='x')\n"
        "print(config.__file__, config.load_config('demo').data.without_path)"
    )
    environment = os.environ | {"PYTHONPATH": str(install_directory)}
    stdout = run_python_script(script, cwd=tmp_path, env=environment)
    assert stdout.split() == [str(install_directory / "lgffn_jax/config.py"), "synthetic"]


def test_help_imports_no_heavy_module():
    script = (
        "import contextlib, sys\n"
        "from lgffn_jax.main import COMMANDS, main\n"
        "for argv in [[], *([command.name] for command in COMMANDS)]:\n"
        "    with contextlib.suppress(SystemExit): main([*argv, '--help'])\n"
        "print(set(sys.argv[1:]) & set(sys.modules))"
    )
    stdout = run_python_script(script, *HEAVY_MODULES)
    assert stdout.count("usage: lgffn") == len(COMMANDS) + 1
    assert stdout.endswith("set()\n")


def test_invalid_fraction_error_names_flag_and_value():
    result = run_cli("calibrate", "--model=unused", "--sensitivity=high")
    assert "parse_fraction" not in result.assert_user_error("--sensitivity", "'high'", "0.95")


def test_jax_benchmark_imports_without_modules_missing_on_gpu_host(request):
    script = (
        "import sys\n"
        "sys.modules.update(dict.fromkeys(sys.argv[1:]))\n"
        "import tools.benchmark.__main__, tools.benchmark.jax_runner, oracle.jax_trace\n"
        "import lgffn_jax.training.loop, lgffn_jax.inference.engines.jax_engine\n"
        "from lgffn_jax.models.registry import Architecture, build_model\n"
        "import jax\n"
        "model = build_model(Architecture(widths=(8,)), 2)\n"
        "images = jax.numpy.zeros((1, 32, 32, 3))\n"
        "print(jax.eval_shape(lambda images: model(images), images).shape)"
    )
    stdout = run_python_script(script, *MODULES_MISSING_ON_GPU_HOST, cwd=request.config.rootpath)
    assert stdout == "(1, 2)\n"


def test_no_test_module_is_imported(request):
    test_module_import = re.compile(r"^\s*(from|import) tests\b.*\btest_\w", re.MULTILINE)
    assert test_module_import.search("from tests.data.test_splits import split")
    paths = (request.config.rootpath / "tests").rglob("*.py")
    assert [path for path in paths if test_module_import.search(path.read_text("utf-8"))] == []


@pytest.mark.parametrize(
    "module", ["data.tf_loader", "data.tfds_builder", "data.sources.tfds", "training.tensorboard"]
)
def test_cloud_metadata_check_is_disabled_before_tensorflow_is_imported(module):
    # The script exits at the first attempt to import one of these libraries, so none of them runs.
    script = (
        "import importlib, os, sys\n"
        "class ImportSpy:\n"
        "    def find_spec(self, name, *_):\n"
        "        if name in ('tensorflow', 'tensorflow_datasets', 'clu'):\n"
        "            print(os.environ.get('NO_GCE_CHECK'))\n"
        "            sys.exit()\n"
        "os.environ.pop('NO_GCE_CHECK', None)\n"
        "sys.meta_path.insert(0, ImportSpy())\n"
        "importlib.import_module(sys.argv[1])"
    )
    assert run_python_script(script, f"lgffn_jax.{module}") == "true\n"
