"""Defines the exceptions that are shown to users, and helpers that format their messages."""

import contextlib
import difflib
from collections.abc import Iterable, Iterator, Sequence


class UserError(Exception):
    """An error that the user can fix. Its message states the cause and the remedy."""


def format_name_suggestion(unknown_name: str, valid_names: Iterable[str]) -> str:
    """Formats a sentence that suggests the closest of `valid_names`, or else lists them all."""
    valid_names = sorted(valid_names)
    matches = difflib.get_close_matches(unknown_name, valid_names, n=1)
    return f"Did you mean {matches[0]}?" if matches else f"Choose from: {', '.join(valid_names)}."


def format_truncated_list(items: Sequence[object], max_items: int = 5) -> str:
    """Joins the first `max_items` items and counts the others, to fit a one-line message."""
    text = ", ".join(map(str, items[:max_items]))
    return text if len(items) <= max_items else f"{text} and {len(items) - max_items:,} more"


def truncate_middle(text: str, max_length: int = 40) -> str:
    """Shortens `text` to at most `max_length` characters, with an ellipsis in the middle."""
    if len(text) <= max_length:
        return text
    half_length = max_length // 2
    return f"{text[: half_length - 1]}…{text[-half_length:]}"


@contextlib.contextmanager
def translate_os_errors() -> Iterator[None]:
    """Re-raises an `OSError` as a `UserError` that states the cause and the path."""
    try:
        yield
    except OSError as error:
        path_suffix = f": {error.filename2 or error.filename}" if error.filename else ""
        raise UserError(f"{error.strerror or error}{path_suffix}") from error


class SignalInterrupt(KeyboardInterrupt):
    """A clean stop in response to a signal, with no progress lost."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number
