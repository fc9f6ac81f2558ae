"""Downloads a large file, resuming after a busy server, an expired link or a lost connection."""

import os
import re
from http import HTTPStatus
from pathlib import Path

import requests
from urllib3 import BaseHTTPResponse
from urllib3.exceptions import HTTPError, MaxRetryError, ProtocolError
from urllib3.util import Retry

from lgffn_jax.system.console import log_message, show_progress_bar
from lgffn_jax.system.errors import UserError

TIMEOUT_SECONDS = 30
CHUNK_BYTES = 1 << 20


class LoggingRetry(Retry):
    """A retry policy that logs the cause and the delay before each retry."""

    def sleep(self, response: BaseHTTPResponse | None = None) -> None:
        last_attempt = self.history[-1]
        cause = (
            _describe_error(last_attempt.error)
            if last_attempt.error
            else f"HTTP {last_attempt.status}"
        )
        retry_after_seconds = self.get_retry_after(response) if response else None
        delay_seconds = retry_after_seconds or self.get_backoff_time()
        log_message(f"The download was interrupted ({cause}). Retrying in {delay_seconds:.0f} s.")
        super().sleep(response)


# The backoff totals two minutes, unless the server sends Retry-After. figshare responds with 202
# and no file when the file is temporarily unavailable.
RETRY_POLICY = LoggingRetry(
    total=7,
    other=1,  # Errors that waiting can't fix, such as an invalid certificate.
    backoff_factor=1,
    backoff_max=60,
    status_forcelist=(202, 408, 429, 500, 502, 503, 504),
    raise_on_status=False,
)


class IncompleteDownloadError(ProtocolError):
    """A failure after which requesting the remaining bytes from the original URL may succeed."""


def get_partial_path(target: Path) -> Path:
    """Returns the path that holds an incomplete download of `target`."""
    return target.with_name(f"{target.name}.partial")


def download_file(url: str, target: Path) -> None:
    """Downloads `url` to `target`, resuming from `get_partial_path(target)` if that exists.

    `target` is created only when the download is complete.

    Raises:
        UserError: If the download fails and retries don't help.
    """
    partial_path = get_partial_path(target)
    partial_path.touch()
    try:
        with requests.Session() as session:
            for scheme in ("https://", "http://"):
                session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=RETRY_POLICY))
            _download_with_retries(session, url, partial_path)
    except (requests.RequestException, MaxRetryError) as error:
        raise UserError(
            f"Downloading {url} failed ({_describe_error(error)}). The same command resumes it; "
            "or download the file yourself and pass it as data.path."
        ) from None
    partial_path.replace(target)


def _download_with_retries(session: requests.Session, url: str, partial_path: Path) -> None:
    """Completes the file at `partial_path`, resetting the retry count whenever it grows.

    urllib3 retries a request only until the response starts, so later errors are passed to the
    retry policy here.
    """
    retry = RETRY_POLICY
    max_size = partial_path.stat().st_size
    while True:
        try:
            return _download_remaining_bytes(session, url, partial_path)
        except HTTPError as error:
            size = partial_path.stat().st_size
            if size > max_size:
                retry = RETRY_POLICY
                max_size = size
            retry = retry.increment("GET", url, error=error)
            retry.sleep()


def _download_remaining_bytes(session: requests.Session, url: str, partial_path: Path) -> None:
    """Sends one range request for the bytes that `partial_path` lacks, and appends them."""
    downloaded_bytes = partial_path.stat().st_size
    headers = {"Range": f"bytes={downloaded_bytes}-", "Accept-Encoding": "identity"}
    with session.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as response:
        if downloaded_bytes and response.status_code == HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:
            return  # No bytes remain. If that is wrong, the archive's checksums will fail.
        offset, total_bytes = _parse_response_range(response, downloaded_bytes)
        os.truncate(partial_path, offset)
        with (
            partial_path.open("ab") as file,
            show_progress_bar("Downloading", total_bytes, offset, in_bytes=True) as bar,
        ):
            while chunk := response.raw.read1(CHUNK_BYTES):
                bar.advance(file.write(chunk))
    if total_bytes and partial_path.stat().st_size < total_bytes:
        raise IncompleteDownloadError("the response was incomplete")


def _parse_response_range(
    response: requests.Response, downloaded_bytes: int
) -> tuple[int, int | None]:
    """Returns the byte offset at which `response` starts, and the file's size if known.

    Raises:
        IncompleteDownloadError: If a redirect led to a link that may have expired.
        requests.HTTPError: If the response is an error, or isn't the requested file or range.
    """
    status = response.status_code
    headers = response.headers
    if response.history and status in (HTTPStatus.BAD_REQUEST, HTTPStatus.FORBIDDEN):
        raise IncompleteDownloadError(f"HTTP {status}, possibly an expired link")
    if status == HTTPStatus.PARTIAL_CONTENT:
        content_range = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", ""))
        if not content_range or int(content_range[1]) > downloaded_bytes:
            raise requests.HTTPError("the server sent a different byte range than was requested")
        return int(content_range[1]), int(content_range[2])
    if status != HTTPStatus.OK:
        raise requests.HTTPError(f"HTTP {status}")
    # A server that can't resume restarts at byte 0, but an error page must not discard the bytes.
    length = response.raw.length_remaining
    is_too_short = length is not None and length < max(downloaded_bytes, 1)
    if "html" in headers.get("Content-Type", "") or is_too_short:
        raise requests.HTTPError("the server sent something other than the file")
    return 0, length


def _describe_error(error: BaseException) -> str:
    """Summarizes `error`. The libraries' messages are nested, and may contain a URL's signature."""
    if isinstance(error, IncompleteDownloadError | requests.HTTPError):
        return str(error)
    if isinstance(error, ProtocolError):
        return "the connection was lost"
    inner_error = getattr(error, "reason", None) or next(iter(error.args), None)
    return (
        _describe_error(inner_error) if isinstance(inner_error, HTTPError) else type(error).__name__
    )
