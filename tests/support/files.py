"""Reads and writes the CSV and JSON files that commands use."""

import csv
import json

DETERMINISTIC_HISTORY_COLUMN_COUNT = 5
"""The epoch, losses and accuracies in history.csv. The later columns are timings."""


def read_csv_rows(path):
    with open(path, newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_csv_rows(path, records):
    """Writes dicts as CSV rows, with the first one's keys as the header, and returns `path`."""
    with open(path, "w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, records[0])
        writer.writeheader()
        writer.writerows(records)
    return path


def read_json(path):
    return json.loads(path.read_text())


def read_test_metrics(workdir):
    return read_json(workdir / "test/metrics.json")


def read_run_results(workdir):
    """Reads the outputs that must be identical for an uninterrupted run and a resumed one."""
    return {
        "weights": (workdir / "model/weights.safetensors").read_bytes(),
        "predictions": read_csv_rows(workdir / "test/predictions.csv"),
        "history": [
            list(row.values())[:DETERMINISTIC_HISTORY_COLUMN_COUNT]
            for row in read_csv_rows(workdir / "history.csv")
        ],
    }
