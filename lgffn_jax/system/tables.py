"""Writes tables as CSV, Markdown and LaTeX, escaping users' text so that it stays literal."""

import csv
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from lgffn_jax.system.atomic_io import write_atomically, write_bytes

if TYPE_CHECKING:
    import pandas as pd

# Matches text that a spreadsheet would run as a formula, or that looks like an escaped formula.
_FORMULA_PATTERN = re.compile(r"'*[=+\-@\t\r]")
_LATEX_ESCAPES = {
    **{character: f"\\{character}" for character in "&%$#_{}"},
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",
    "±": r"$\pm$",
}


class DisplayTable(NamedTuple):
    """A table of values that are formatted for display on the console or in a report."""

    header: Sequence[str]
    rows: Sequence[Sequence[object]]


def escape_formula(text: str) -> str:
    """Prefixes `text` with an apostrophe if a spreadsheet would run it as a formula."""
    return f"'{text}" if _FORMULA_PATTERN.match(text) else text


def unescape_formula(text: str) -> str:
    """Reverses `escape_formula`."""
    return text.removeprefix("'") if _FORMULA_PATTERN.match(text) else text


def read_csv(path: Path) -> "pd.DataFrame":
    """Reads a file that `write_csv` wrote, with every cell as a string."""
    import pandas as pd  # Late: prediction doesn't need it.

    table = pd.read_csv(path, dtype=object, na_filter=False, encoding_errors="surrogateescape")
    return table.map(unescape_formula).astype(object)


def _format_csv_cell(value: object) -> object:
    """Converts booleans to lowercase, and escapes formulas in strings."""
    if isinstance(value, bool):
        return str(value).lower()
    return escape_formula(value) if isinstance(value, str) else value


def write_csv(path: Path, header: Sequence[str], rows: Iterable[Iterable[object]]) -> None:
    """Writes a UTF-8 CSV file atomically, with formulas escaped."""
    with (
        write_atomically(path) as temp_path,
        temp_path.open("w", newline="", encoding="utf-8", errors="surrogateescape") as file,
    ):
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(map(escape_formula, header))
        for row in rows:
            writer.writerow(map(_format_csv_cell, row))


def escape_markdown(text: object) -> str:
    """Escapes Markdown syntax in `text`, and collapses its whitespace to single spaces."""
    # An underscore inside a word isn't markup, so it needs no escape.
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<!\w)_|_(?!\w)", r"\\\g<0>", " ".join(str(text).split()))


def format_markdown_table(table: DisplayTable) -> str:
    """Formats `table` as Markdown, with all columns but the first right-aligned."""
    alignment_row = ["---", *["---:"] * (len(table.header) - 1)]
    header, *rows = ([escape_markdown(cell) for cell in row] for row in (table.header, *table.rows))
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, alignment_row, *rows))


def format_latex_table(table: DisplayTable) -> str:
    """Formats `table` as a LaTeX tabular environment that uses the booktabs package."""
    header, *rows = (
        " & ".join(str(cell).translate(str.maketrans(_LATEX_ESCAPES)) for cell in row) + r" \\"
        for row in (table.header, *table.rows)
    )
    alignments = "l" + "r" * (len(table.header) - 1)
    lines = [rf"\begin{{tabular}}{{{alignments}}}", r"\toprule", header, r"\midrule", *rows]
    return "\n".join([*lines, r"\bottomrule", r"\end{tabular}", ""])


def write_markdown(
    path: Path, tables: Mapping[str, DisplayTable], paragraphs: Sequence[str]
) -> None:
    """Writes each table under its title, followed by `paragraphs`, as a Markdown file."""
    sections = [
        f"## {escape_markdown(title)}\n\n{format_markdown_table(table)}"
        for title, table in tables.items()
    ]
    _write_sections(
        path, [*sections, *(f"{escape_markdown(paragraph)}\n" for paragraph in paragraphs)]
    )


def write_latex(path: Path, tables: Mapping[str, DisplayTable]) -> None:
    """Writes each table, with its title as a comment, as a LaTeX file."""
    sections = (
        f"% {' '.join(title.split())}\n{format_latex_table(table)}"
        for title, table in tables.items()
    )
    _write_sections(path, ["% Needs \\usepackage{booktabs}.", *sections])


def _write_sections(path: Path, sections: Sequence[str]) -> None:
    """Joins `sections` with newlines, and writes them atomically as UTF-8."""
    write_bytes(path, "\n".join(sections).encode(errors="backslashreplace"))
