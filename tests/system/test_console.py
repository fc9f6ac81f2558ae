"""Tests progress reporting in a log, on a terminal and in a notebook."""

import hashlib
import io
import re
import sys
import time
import types
from unittest import mock

import pytest
from rich.console import Console

from lgffn_jax.system import console
from lgffn_jax.system.console import log_message, show_heartbeat, show_progress_bar, track_progress

TERMINAL_OPTIONS = {
    "force_terminal": True,
    "force_interactive": True,
    "_environ": {"TERM": "xterm"},
}
SHOW_CURSOR_SEQUENCE = "\x1b[?25h"
TIMEOUT_SECONDS = 10


@pytest.fixture
def capture_console(monkeypatch):
    """A function that installs a console with short intervals, and returns its output buffer."""

    def install_console(**options):
        output = io.StringIO()
        monkeypatch.setattr(console, "console", Console(file=output, markup=False, **options))
        monkeypatch.setattr(console, "HEARTBEAT_INTERVAL_SECONDS", 0.05)
        monkeypatch.setattr(console, "REFRESH_INTERVAL_SECONDS", 0.02)
        monkeypatch.setattr(console, "_progress_manager", console._ProgressManager())
        return output

    return install_console


def wait_until(condition, between_polls=lambda: time.sleep(0.01)):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline
        between_polls()


def test_heartbeat_logs_nested_bars_during_blocking_call_and_then_stops(capture_console):
    def run_blocking_call():
        hashlib.pbkdf2_hmac("md5", b"", b"", 99999)

    output = capture_console(force_terminal=False)
    with show_progress_bar("Epoch 1/2 [bold]", 1200, 5), show_progress_bar("Compiling", None):
        initial_text = output.getvalue()
        wait_until(lambda: output.getvalue() != initial_text, run_blocking_call)
    final_text = output.getvalue()
    heartbeat_pattern = r"^\.\.\. epoch 1/2 \[bold\]: 5/1,200; compiling: 0:00:\d\d$"
    assert re.search(heartbeat_pattern, final_text, re.MULTILINE)
    assert "Epoch" not in final_text
    assert "\x1b" not in final_text
    time.sleep(0.15)
    assert output.getvalue() == final_text


def test_heartbeat_is_logged_during_a_series_of_short_bars(capture_console):
    def run_short_bar():
        for _ in track_progress(range(2), "Scoring", 2):
            time.sleep(0.002)

    output = capture_console(force_terminal=False)
    wait_until(output.getvalue, run_short_bar)
    assert output.getvalue().startswith("... scoring: ")


def test_heartbeat_is_logged_between_bars(capture_console):
    output = capture_console(force_terminal=False)
    with show_heartbeat():
        wait_until(lambda: output.getvalue().startswith("... working: 0:00:"))
        with show_progress_bar("Scoring", 2):
            wait_until(lambda: "\n... scoring: 0/2\n" in output.getvalue())


def test_log_message_resets_heartbeat_timer(capture_console, monkeypatch):
    output = capture_console(force_terminal=False)
    monkeypatch.setattr(console, "HEARTBEAT_INTERVAL_SECONDS", 5)
    console._progress_manager.last_output_time -= 6
    log_message("A result")
    with show_progress_bar("Training", None):
        time.sleep(0.1)
        assert output.getvalue() == "A result\n"
        console._progress_manager.last_output_time -= 5
        wait_until(lambda: "... training" in output.getvalue())


def test_terminal_renders_inner_bar_after_outer_bar_ends(capture_console):
    output = capture_console(**TERMINAL_OPTIONS)
    outer_iterator = track_progress("ab", "Outer", 2)
    inner_iterator = track_progress("abc", "Inner", 3)
    next(outer_iterator)
    next(inner_iterator)
    assert re.search(r"Outer.*0/2.*\nInner.*0/3", output.getvalue())
    list(outer_iterator)
    next(inner_iterator)
    wait_until(lambda: "1/3" in output.getvalue())
    list(inner_iterator)
    assert SHOW_CURSOR_SEQUENCE in output.getvalue()
    assert "..." not in output.getvalue()


def test_terminal_shows_elapsed_time_between_bars(capture_console):
    output = capture_console(**TERMINAL_OPTIONS)
    with show_heartbeat():
        wait_until(lambda: "0:00:0" in output.getvalue())


def test_notebook_updates_one_line_and_clears_it_when_cell_ends(capture_console, monkeypatch):
    shell = mock.Mock()
    display = mock.Mock()
    monkeypatch.setitem(sys.modules, "IPython", types.SimpleNamespace(get_ipython=lambda: shell))
    monkeypatch.setitem(sys.modules, "IPython.display", types.SimpleNamespace(display=display))
    output = capture_console(force_terminal=False)
    unfinished_iterator = track_progress("abc", "Scoring", 3)
    next(unfinished_iterator)
    wait_until(lambda: display.return_value.update.call_count > 3)
    _, post_run_cell_callback = shell.events.register.call_args.args
    post_run_cell_callback(None)
    assert display.return_value.update.call_args.args == ({"text/plain": ""},)
    assert display.call_args_list == [
        mock.call({"text/plain": "... scoring: 0/3"}, raw=True, display_id=True)
    ]
    assert not output.getvalue()
