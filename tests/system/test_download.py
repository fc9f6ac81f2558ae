"""Tests `download_file` against each error that the mock figshare server can inject."""

import random
import re

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from lgffn_jax.system import download
from lgffn_jax.system.errors import UserError
from tools.mock_figshare import WEBSITE_PATH, serve_mock_figshare

FILE_CONTENT = random.Random(0).randbytes(90_000)


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A mock figshare server on the loopback address, which serves `FILE_CONTENT`."""
    source_path = tmp_path / "source"
    source_path.write_bytes(FILE_CONTENT)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(download, "RETRY_POLICY", download.RETRY_POLICY.new(backoff_factor=0))
    with serve_mock_figshare(source_path) as server:
        yield server


@pytest.fixture
def target_path(tmp_path):
    return tmp_path / "file"


@settings(max_examples=30, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    api_errors=st.lists(st.sampled_from([202, 429, 500, 503]), max_size=6),
    link_errors=st.lists(
        st.sampled_from([202, 403, 429, 503, "cut", "part", "no ranges"]), max_size=6
    ),
    partial_size=st.sampled_from([0, 1, 50_000, len(FILE_CONTENT)]),
)
def test_download_completes_after_any_transient_errors(
    server, target_path, api_errors, link_errors, partial_size
):
    server.api_errors = list(api_errors)
    server.link_errors = list(link_errors)
    download.get_partial_path(target_path).write_bytes(FILE_CONTENT[:partial_size])
    download.download_file(server.api_url, target_path)
    assert target_path.read_bytes() == FILE_CONTENT


def test_retry_delay_is_logged_and_expired_link_is_renewed(server, target_path, capsys):
    server.link_errors = ["cut", 429]
    server.retry_after_seconds = 1
    server.link_lifetime_seconds = 0.9
    download.download_file(server.api_url, target_path)
    assert target_path.read_bytes() == FILE_CONTENT
    assert server.range_start_offsets == [0, 30_000]
    assert server.expired_request_count == 1
    stdout = capsys.readouterr().out
    assert re.search(r"HTTP 429.* 1 s", stdout)
    assert "connection was lost" in stdout
    assert "expired" in stdout
    assert "signature" not in stdout  # The signed link's query string must not be logged.


def test_retry_count_resets_whenever_bytes_arrive(server, target_path):
    server.link_errors = ["cut"] * 20
    download.download_file(server.api_url, target_path)
    assert target_path.read_bytes() == FILE_CONTENT
    assert len(set(server.range_start_offsets)) == 21


def test_stalled_connection_times_out_and_resumes(server, target_path, monkeypatch):
    monkeypatch.setattr(download, "TIMEOUT_SECONDS", 0.5)
    server.link_errors = ["stall"]
    download.download_file(server.api_url, target_path)
    assert target_path.read_bytes() == FILE_CONTENT
    assert server.range_start_offsets[-1] == 30_000


@pytest.mark.parametrize("partial_size", [0, 1000])
@pytest.mark.parametrize(
    ("link_errors", "expected_cause"),
    [
        ([202] * 8, "HTTP 202"),
        ([403] * 8, "HTTP 403"),
        ([404], "HTTP 404"),
        (["empty"], "other than the file"),
        (["page"], "other than the file"),
    ],
    ids=["202", "403", "404", "empty_body", "html_page"],
)
def test_permanent_error_raises_and_preserves_partial_file(
    server, target_path, link_errors, expected_cause, partial_size
):
    server.link_errors = list(link_errors)
    partial_path = download.get_partial_path(target_path)
    partial_path.write_bytes(FILE_CONTENT[:partial_size])
    with pytest.raises(UserError, match=expected_cause):
        download.download_file(server.api_url, target_path)
    assert not target_path.exists()
    assert not server.link_errors
    assert partial_path.read_bytes() == FILE_CONTENT[:partial_size]


def test_website_url_and_malformed_url_raise_with_their_cause(server, target_path):
    expected_causes = {server.base_url + WEBSITE_PATH: "HTTP 202", "a.rar": "MissingSchema"}
    for url, expected_cause in expected_causes.items():
        with pytest.raises(UserError, match=expected_cause):
            download.download_file(url, target_path)
    assert not target_path.exists()
