"""Keeps a bounded queue of pending work, on threads or on an accelerator."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor


def prefetch[Item](items: Iterable[Item], prefetch_count: int) -> Iterator[Item]:
    """Yields each item once `prefetch_count` further items have been read from `items`.

    If reading an item starts asynchronous work, that many items stay in flight.
    """
    queue: collections.deque[Item] = collections.deque()
    for item in items:
        queue.append(item)
        if len(queue) > prefetch_count:
            yield queue.popleft()
    yield from queue


def map_in_threads[Item, Result](
    function: Callable[[Item], Result], items: Iterable[Item], prefetch_count: int
) -> Iterator[Result]:
    """Yields `function(item)` for each item in order, computed in a thread pool.

    It runs at most `prefetch_count` items ahead of the consumer, which bounds memory use.
    """
    with ThreadPoolExecutor(min(prefetch_count, os.cpu_count() or 1)) as pool:
        for future in prefetch((pool.submit(function, item) for item in items), prefetch_count):
            yield future.result()
