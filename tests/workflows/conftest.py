"""Fixtures that several workflow test modules share."""

import pytest

from tests.support.slide_outputs import copy_model_with_metadata


@pytest.fixture(scope="session")
def scaled_model(build_once, request):
    """A stored model's directory, for 32 px patches at 0.5 µm per pixel. Read-only."""
    stored_model = request.config.rootpath / "tests/stored/format_2/run/model"
    return build_once(
        "scaled_model", lambda path: copy_model_with_metadata(stored_model, path, patch_microns=16)
    )
