"""Prints the commands' messages, tables and progress. Users' text is never parsed as markup."""

import contextlib
import datetime
import re
import sys
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from rich import box, progress
from rich.console import Console, RenderableType
from rich.table import Table
from rich.text import Text

# The longest gap in a log while a progress bar is open. An import may add about a second to it.
HEARTBEAT_INTERVAL_SECONDS = 3.0
REFRESH_INTERVAL_SECONDS = 0.25


def _get_notebook_shell() -> Any:
    """Returns the IPython shell if this process is a Jupyter kernel, and otherwise None."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "kernel") else None


# A Jupyter kernel reports a terminal but can't move the cursor, and rich's bars there need widgets.
console = Console(
    markup=False,
    highlight=False,
    emoji=False,
    force_jupyter=False,
    force_terminal=False if _get_notebook_shell() else None,
)
if not console.is_terminal:
    console.width = 200  # A log file has no width limit.


def log_message(text: str) -> None:
    """Prints `text` without wrapping it, and resets the heartbeat timer."""
    console.print(text, soft_wrap=True)
    _progress_manager.last_output_time = time.monotonic()


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Prints a table whose first column is left-aligned, and the others right-aligned."""
    table = Table(box=box.SIMPLE_HEAD)
    for index, name in enumerate(header):
        table.add_column(name, justify="right" if index else "left", overflow="fold")
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table)
    _progress_manager.last_output_time = time.monotonic()


class _StatusColumn(progress.ProgressColumn):
    """A column with the completed count and remaining time, or the elapsed time without a total."""

    def render(self, task: progress.Task) -> Text:
        if not task.total:
            return Text(str(datetime.timedelta(seconds=int(task.elapsed or 0))))
        divisor, suffix = (1e6, " MB") if task.fields["in_bytes"] else (1, "")
        count = f"{task.completed / divisor:,.0f}/{task.total / divisor:,.0f}{suffix}"
        remaining_seconds = task.time_remaining
        if not remaining_seconds:
            return Text(count)
        return Text(f"{count}, {datetime.timedelta(seconds=remaining_seconds)} left")


class _ProgressDisplay(progress.Progress):
    """The progress bars on a terminal."""

    def get_renderables(self) -> Iterable[RenderableType]:
        """Yields the titled bars or, if there are none and output is idle, the heartbeat bar."""
        tasks = self.tasks
        visible_tasks = _select_titled_tasks(tasks)
        # Check `tasks` first: rich calls this during construction, before the manager exists.
        if tasks and not visible_tasks and _progress_manager.is_heartbeat_due():
            visible_tasks = tasks[:1]
        yield self.make_tasks_table(visible_tasks)


def _select_titled_tasks(tasks: list[progress.Task]) -> list[progress.Task]:
    """Returns the tasks that have a title or a total, which excludes that of `show_heartbeat`."""
    return [task for task in tasks if task.description or task.total]


class _ProgressManager:
    """The owner of all progress tasks.

    A terminal shows them as bars. Elsewhere a background thread reports them, even while the main
    thread is busy.
    """

    def __init__(self) -> None:
        self.display = _ProgressDisplay(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(),
            _StatusColumn(),
            console=console,
            transient=True,
            refresh_per_second=1 / REFRESH_INTERVAL_SECONDS,
            speed_estimate_period=300,
        )
        self.last_output_time = time.monotonic()
        self._lock = threading.RLock()
        self._heartbeat_thread: threading.Thread | None = None
        self._notebook_display: Any = None

    def is_heartbeat_due(self) -> bool:
        """Returns whether nothing has been printed for `HEARTBEAT_INTERVAL_SECONDS`."""
        return time.monotonic() - self.last_output_time >= HEARTBEAT_INTERVAL_SECONDS

    def add_task(
        self, title: str, total: int | None, completed: int, in_bytes: bool
    ) -> progress.TaskID:
        """Adds a task, and starts the display or the heartbeat thread if needed."""
        with self._lock:
            if console.is_interactive:
                self.display.start()
            elif self._heartbeat_thread is None:
                # The thread outlives each task, so a series of short tasks gets heartbeats too.
                self._heartbeat_thread = threading.Thread(
                    target=self._run_heartbeat_loop, daemon=True
                )
                self._heartbeat_thread.start()
                if shell := _get_notebook_shell():
                    # A notebook retains a failed cell's frames, and so its generators' open tasks.
                    shell.events.register(
                        "post_run_cell", lambda _: self.remove_tasks(*self.display.task_ids)
                    )
            return self.display.add_task(title, total=total, completed=completed, in_bytes=in_bytes)

    def remove_tasks(self, *task_ids: progress.TaskID) -> None:
        """Removes those of `task_ids` that still exist, and clears the display if none remain."""
        with self._lock:
            for task_id in set(task_ids) & set(self.display.task_ids):
                self.display.remove_task(task_id)
            if not self.display.tasks:
                self.display.live.stop()
                if self._notebook_display:
                    self._notebook_display.update({"text/plain": ""}, raw=True)
                    self._notebook_display = None

    def _run_heartbeat_loop(self) -> None:
        """Reports the open tasks periodically, to the notebook or the log."""
        while True:
            time.sleep(REFRESH_INTERVAL_SECONDS)
            with self._lock:
                tasks = self.display.tasks
                if not tasks or console.quiet:
                    continue
                if _get_notebook_shell():
                    self._update_notebook_display(tasks)
                elif self.is_heartbeat_due():
                    log_message(_format_heartbeat(tasks))

    def _update_notebook_display(self, tasks: list[progress.Task]) -> None:
        """Shows the progress of `tasks` as one line of cell output, which is updated in place."""
        from IPython.display import display

        mime_bundle = {"text/plain": _format_heartbeat(tasks)}
        if self._notebook_display:
            self._notebook_display.update(mime_bundle, raw=True)
        else:
            self._notebook_display = display(mime_bundle, raw=True, display_id=True)


def _format_heartbeat(tasks: list[progress.Task]) -> str:
    """Formats the progress of `tasks` as one line.

    It starts with "..." and lowercases titles, so that searching a log for result lines, such as
    "Epoch", doesn't match it.
    """
    statuses = []
    for task in _select_titled_tasks(tasks) or tasks[:1]:
        title = re.sub(r"^[A-Z][a-z]+(?= |$)", lambda match: match[0].lower(), task.description)
        statuses.append(f"{title or 'working'}: {_StatusColumn().render(task)}")
    return f"... {'; '.join(statuses)}"


_progress_manager = _ProgressManager()


class ProgressBar:
    """A progress indicator: a bar on a terminal, one line in a notebook, periodic lines in logs."""

    def __init__(self, task_id: progress.TaskID) -> None:
        self._task_id = task_id

    def advance(self, amount: int = 1, title: str | None = None) -> None:
        """Adds `amount` to the completed count, and replaces the title if `title` is set."""
        _progress_manager.display.update(self._task_id, advance=amount, description=title)


@contextlib.contextmanager
def show_progress_bar(
    title: str, total: int | None, completed: int = 0, *, in_bytes: bool = False
) -> Iterator[ProgressBar]:
    """Shows a progress bar for the duration of the `with` block.

    Args:
        title: The label of the bar.
        total: The final count, or None if it is unknown.
        completed: The initial count.
        in_bytes: Whether the counts are bytes, which are displayed in MB.
    """
    task_id = _progress_manager.add_task(title, total, completed, in_bytes)
    try:
        yield ProgressBar(task_id)
    finally:
        _progress_manager.remove_tasks(task_id)


def show_heartbeat() -> contextlib.AbstractContextManager[object]:
    """Returns a context for a whole command, which shows activity between its progress bars."""
    return show_progress_bar("", None)


def track_progress[Item](items: Iterable[Item], title: str, total: int) -> Iterator[Item]:
    """Yields `items`, advancing a progress bar after each."""
    with show_progress_bar(title, total) as bar:
        for item in items:
            yield item
            bar.advance()
