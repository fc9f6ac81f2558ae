"""Checks a compiled step's memory use and its communication between devices."""

from collections.abc import Iterator, Sequence

from tools.gpu_check.hlo import Collective

MAX_SMALL_ARRAY_SIZE = 4096
"""In elements: enough for BatchNorm's sums and the loss, but less than an image's smallest
feature map."""
GRADIENT_SIZE_MULTIPLES = (1, 2, 4)
"""A kernel's gradient may be all-reduced with two projections folded in, whose input is up to
twice the kernel's width."""
MAX_ALL_REDUCE_RATIO = 1.25
"""The limit on the all-reduced elements, as a multiple of the parameter count."""


def iter_check_failures(
    collectives: list[Collective],
    memory_bytes: int,
    usable_memory_bytes: int,
    gradient_sizes: Sequence[int],
    derived_sizes: Sequence[int] = (),
) -> Iterator[str]:
    """Yields a message for each failed check.

    The step must fit in `usable_memory_bytes`. Devices may all-reduce gradients, which are
    recognized by their size (see `LoweredStep`). Any other array in `collectives` must be small.
    """
    if memory_bytes > usable_memory_bytes:
        yield f"needs {memory_bytes / 1e9:.1f} GB of {usable_memory_bytes / 1e9:.1f}"
    allowed_sizes = {
        multiple * size for multiple in GRADIENT_SIZE_MULTIPLES for size in gradient_sizes
    }
    allowed_sizes.update(derived_sizes)
    reduced_count = 0
    for kind, arrays in collectives:
        for array in arrays:
            if array.size <= MAX_SMALL_ARRAY_SIZE:
                continue
            if kind == "all-reduce" and array.size in allowed_sizes:
                reduced_count += array.size
            else:
                yield f"{array} crosses devices: {kind}"
    parameter_count = sum(gradient_sizes)
    if reduced_count > MAX_ALL_REDUCE_RATIO * parameter_count:
        yield f"all-reduces {reduced_count:,} elements for {parameter_count:,} parameters"
