"""Serves a mock of figshare on the loopback address, for the tests and the smoke test.

Its API redirects to a signed link, which expires and accepts range requests. Its website's download
link responds with an empty 202.
"""

import contextlib
import http.server
import math
import re
import secrets
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from lgffn_jax.data.sources.gashissdb import DOWNLOAD_URL, MIRROR_ENV_VAR

SIGNED_PATH = "/files/GasHisSDB.rar"
WEBSITE_PATH = "/ndownloader/files/28969725"
TRUNCATION_ERRORS = ("cut", "stall", "part")
SHUTDOWN_POLL_SECONDS = 0.01


class MockFigshareServer(http.server.ThreadingHTTPServer):
    """A server for one archive, with queues of errors to inject.

    Each request consumes the next error of its endpoint, if there is one. An error in `api_errors`
    or `link_errors` is an HTTP status such as 202, 429 or 503, or "empty" or "page", a 200 whose
    body isn't the file. `link_errors` also accepts:

    - "cut" or "stall": the connection closes or hangs after a third of the requested bytes.
    - "part": the response declares and sends only that third.
    - "no ranges": the Range header is ignored.
    """

    def __init__(self, archive_path: Path) -> None:
        super().__init__(("127.0.0.1", 0), _RequestHandler)
        self.archive_path = archive_path
        self.api_errors: list[int | str] = []
        self.link_errors: list[int | str] = []
        self.retry_after_seconds = 0
        self.link_lifetime_seconds = 10.0
        self.link_expiry_times: dict[str, float] = {}
        self.range_start_offsets: list[int] = []
        """The offset of the first byte of each response that contained file data."""
        self.expired_request_count = 0
        self.stall_event = threading.Event()
        self.base_url = f"http://127.0.0.1:{self.server_port}"
        self.api_url = self.base_url + urlsplit(DOWNLOAD_URL).path
        self.environment = {MIRROR_ENV_VAR: self.api_url, "no_proxy": "127.0.0.1"}


@contextlib.contextmanager
def serve_mock_figshare(archive_path: Path) -> Iterator[MockFigshareServer]:
    """Serves `archive_path` from a background thread for the duration of the context."""
    with MockFigshareServer(archive_path) as server:
        threading.Thread(
            target=server.serve_forever, args=(SHUTDOWN_POLL_SECONDS,), daemon=True
        ).start()
        try:
            yield server
        finally:
            server.shutdown()


class _RequestHandler(http.server.BaseHTTPRequestHandler):
    """The handler of the API, the signed links and the website's download link."""

    server: MockFigshareServer

    def do_GET(self) -> None:
        """Routes a request by its path, and rejects an expired signed link with 403."""
        server = self.server
        url = urlsplit(self.path)
        if url.path == urlsplit(DOWNLOAD_URL).path:
            self._handle_api_request(server.api_errors.pop(0) if server.api_errors else None)
        elif url.path != SIGNED_PATH:
            self._send_head(202 if url.path == WEBSITE_PATH else 404)
        elif time.monotonic() > server.link_expiry_times.get(url.query, 0):
            server.expired_request_count += 1
            self._send_head(403)
        else:
            with contextlib.suppress(ConnectionError):  # The client was killed.
                self._handle_link_request(server.link_errors.pop(0) if server.link_errors else None)

    def _handle_api_request(self, error: int | str | None) -> None:
        """Redirects to a new signed link, or responds with `error`."""
        if error:
            return self._send_injected_error(error)
        query = f"signature={secrets.token_hex(8)}"
        self.server.link_expiry_times[query] = time.monotonic() + self.server.link_lifetime_seconds
        self._send_head(302, {"Location": f"{self.server.base_url}{SIGNED_PATH}?{query}"})

    def _handle_link_request(self, error: int | str | None) -> None:
        """Sends the requested range of the archive, subject to `error`."""
        if error and error not in (*TRUNCATION_ERRORS, "no ranges"):
            return self._send_injected_error(error)
        file_bytes = self.server.archive_path.stat().st_size
        range_match = None
        if error != "no ranges":
            range_match = re.fullmatch(r"bytes=(\d+)-", self.headers.get("Range", ""))
        offset = int(range_match[1]) if range_match else 0
        if offset >= file_bytes:
            return self._send_head(416, {"Content-Range": f"bytes */{file_bytes}"})
        requested_bytes = file_bytes - offset
        sent_bytes = requested_bytes
        if error in TRUNCATION_ERRORS:
            sent_bytes = math.ceil(requested_bytes / 3)
        content_length = sent_bytes if error == "part" else requested_bytes
        self.server.range_start_offsets.append(offset)
        if range_match:
            content_range = f"bytes {offset}-{offset + content_length - 1}/{file_bytes}"
            self._send_head(206, {"Content-Range": content_range}, content_length)
        else:
            self._send_head(200, content_length=content_length)
        with self.server.archive_path.open("rb") as file:
            self.connection.sendfile(file, offset, sent_bytes)
        if error == "stall":
            self.server.stall_event.set()
            self.rfile.read()  # Blocks until the client times out or is killed.

    def _send_injected_error(self, error: int | str) -> None:
        """Responds with the HTTP status `error`, or with a 200 for "page" and "empty"."""
        if isinstance(error, int):
            headers = {}
            if error in (429, 503):
                headers["Retry-After"] = str(self.server.retry_after_seconds)
            return self._send_head(error, headers)
        body = b"<html>Sign in</html>" if error == "page" else b""
        self._send_head(200, {"Content-Type": "text/html"} if body else {}, len(body))
        self.wfile.write(body)

    def _send_head(
        self, status: int, headers: dict[str, str] | None = None, content_length: int = 0
    ) -> None:
        """Sends the status line and the headers."""
        self.send_response(status)
        for name, value in {**(headers or {}), "Content-Length": str(content_length)}.items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_: object) -> None:
        """Suppresses the request log."""
