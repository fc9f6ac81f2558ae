"""Runs `lgffn` with GasHisSDB's expected image counts and archive size multiplied by SCALE.

python -m tools.smoke_test.scaled SCALE [ARGUMENT ...]
"""

import sys

from lgffn_jax import main
from lgffn_jax.data.sources import gashissdb


def scale_image_counts(scale: float) -> dict[int, dict[str, int]]:
    """Returns GasHisSDB's image counts by subset and class, multiplied by `scale` and rounded."""
    return {
        subset: {label: round(count * scale) for label, count in class_counts.items()}
        for subset, class_counts in gashissdb.CLASS_COUNTS_BY_SUBSET.items()
    }


if __name__ == "__main__":
    scale = float(sys.argv.pop(1))
    gashissdb.CLASS_COUNTS_BY_SUBSET.update(scale_image_counts(scale))
    gashissdb.ARCHIVE_BYTES = round(gashissdb.ARCHIVE_BYTES * scale)
    main.run()
