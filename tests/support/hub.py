"""Serves directories as a Hugging Face Hub repository on the loopback interface."""

import contextlib
import hashlib
import http.server
import threading

import huggingface_hub.constants
import pytest


@contextlib.contextmanager
def serve_mock_hub(cache_directory, revisions):
    """Points `huggingface_hub` at a loopback server with the repository lab/net.

    Args:
        cache_directory: The Hugging Face cache to use.
        revisions: A (commit, directory) pair by branch or tag name. The commit is a revision too.

    Yields:
        The list of (method, filename) pairs that the server has received.
    """
    requests = []

    class MockHubHandler(http.server.BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision, _, filename = self.path.removeprefix("/lab/net/resolve/").partition("/")
            requests.append((self.command, filename))
            commit, content = "0" * 40, b""
            for name, (revision_commit, directory) in revisions.items():
                if revision in (name, revision_commit) and (directory / filename).is_file():
                    commit, content = revision_commit, (directory / filename).read_bytes()
            self.send_response(200 if content else 404)
            self.send_header("X-Error-Code", "" if content else "EntryNotFound")
            self.send_header("ETag", f'"{hashlib.sha256(content).hexdigest()}"')
            self.send_header("X-Repo-Commit", commit)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return content

        def do_GET(self):
            self.wfile.write(self.do_HEAD())

        def log_message(self, *_):
            pass

    with (
        http.server.ThreadingHTTPServer(("127.0.0.1", 0), MockHubHandler) as server,
        pytest.MonkeyPatch.context() as monkeypatch,
    ):
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        constants = huggingface_hub.constants
        url_template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url_template)
        monkeypatch.setattr(constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache_directory))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        huggingface_hub.close_session()
        try:
            yield requests
        finally:
            server.shutdown()
            huggingface_hub.close_session()
