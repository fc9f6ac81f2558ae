"""Fixtures that the parity tests share."""

import subprocess
import sys
from pathlib import Path

import pytest

DOWNLOAD_SCRIPT = (
    "import sys; from lgffn_jax.artifacts.hub import resolve_pretrained_source\n"
    "print(resolve_pretrained_source(sys.argv[1]))"
)


@pytest.fixture
def weights_path(repo_id):
    """The weights file of the test's `repo_id` parameter, downloaded from Hugging Face.

    A subprocess downloads it, since the test process may resolve only loopback hosts.
    """
    stdout = subprocess.check_output([sys.executable, "-c", DOWNLOAD_SCRIPT, repo_id], text=True)
    return Path(stdout.splitlines()[-1])
