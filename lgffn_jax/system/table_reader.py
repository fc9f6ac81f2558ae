"""Reads users' CSV files, xlsx files and DataFrames as rows of strings under a header."""

import csv
import io
import itertools
import math
import os
import re
import zipfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import charset_normalizer

from lgffn_jax.system.errors import UserError
from lgffn_jax.system.tables import unescape_formula

TABLE_SUFFIXES = {".csv", ".tsv", ".txt", ".xlsx", ".xlsm"}
MAX_TABLE_ROWS = 2_000_000
MAX_TABLE_BYTES = 1 << 30
MAX_HEADER_SEARCH_ROWS = 30
ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""The encodings that Excel writes, the most reliably detected first.

This order decides between them, since language detection is unreliable on a list of file names.
"""
DELIMITERS = ",;\t|"
CHUNK_BYTES = 1 << 20
EOF_SENTINEL = "\ue000"

NumberedRows = Iterator[tuple[int, list[str]]]
TableRecord = tuple[int, dict[str, str]]


class DataFrameSource:
    """An adapter that lets a DataFrame be read like a table file.

    Its rows are numbered from 0, and its paths are relative to the working directory.
    """

    suffix = ""

    def __init__(self, dataframe: Any) -> None:
        self._dataframe = dataframe
        self.parent = Path.cwd()

    def __str__(self) -> str:
        return "The DataFrame"

    def iter_rows(self) -> NumberedRows:
        """Returns the numbered rows as strings, starting with the column names as row -1."""
        cells = (
            self._dataframe.astype(object).where(self._dataframe.notna(), None).to_numpy().tolist()
        )
        rows = [self._dataframe.columns, *cells]
        return enumerate(([_format_value(value) for value in row] for row in rows), -1)


TableSource = Path | DataFrameSource


def resolve_table_source(value: Any) -> TableSource | None:
    """Returns the source for a DataFrame or the path of an existing table file, or else None."""
    if hasattr(value, "itertuples"):
        return DataFrameSource(value)
    if isinstance(value, str | os.PathLike):
        path = Path(os.path.abspath(os.path.expanduser(value)))
        return path if path.suffix.lower() in TABLE_SUFFIXES and path.is_file() else None
    return None


class TableReader:
    """A reader of the table whose header is the first row that has all `required_columns`."""

    def __init__(self, source: TableSource, required_columns: Sequence[str]) -> None:
        is_workbook = source.suffix.lower() in (".xlsx", ".xlsm")
        candidates: Iterable[NumberedRows]
        if isinstance(source, DataFrameSource):
            candidates = [source.iter_rows()]
        elif is_workbook:
            candidates = _read_worksheets(source)
        else:
            candidates = _read_delimited_file(source)
        tables = []
        for rows in candidates:
            if header := _find_header(rows, required_columns):
                tables.append((header, rows))
        if not tables:
            noun = "columns" if len(required_columns) > 1 else "column"
            # `data.sources.path_resolver` matches on "has no header".
            raise UserError(
                f"{source} has no header with the {noun} "
                f"{' and '.join(required_columns)} in its first {MAX_HEADER_SEARCH_ROWS} rows."
            )
        if is_workbook and len(tables) > 1:
            raise UserError(
                f"{source} has {len(tables)} sheets with the required columns. Keep only one."
            )
        titles, self._rows = max(tables, key=lambda table: len(table[0]))
        self._source = source
        self._header = list(map(_normalize_column_name, titles))
        self.column_titles = {
            _normalize_column_name(cell): cell.strip()
            for cell in titles
            if _normalize_column_name(cell)
        }
        """The title of each column as written in the file, by normalized name."""

    def iter_records(self, column_names: Sequence[str]) -> Iterator[TableRecord]:
        """Yields each row's number, as a spreadsheet shows it, and its cells in `column_names`.

        Empty rows and repeats of the header are skipped, as are names that the header lacks.

        Raises:
            UserError: If a column is duplicated, a row is malformed, or there are too many rows.
        """
        source = self._source
        header = self._header
        if duplicates := [name for name in column_names if header.count(name) > 1]:
            raise UserError(f"{source} has two columns named {duplicates[0]}. Keep only one.")
        column_indices = {name: header.index(name) for name in column_names if name in header}
        for row_number, cells in self._rows:
            if row_number > MAX_TABLE_ROWS:
                raise _create_row_limit_error(source)
            cells = [unescape_formula(cell.strip()) for cell in cells]
            if any(cells[len(header) :]):
                raise UserError(
                    f"{source}, row {row_number}, has more cells than the header. "
                    "Put quotes around a cell that contains the delimiter."
                )
            cells += [""] * (len(header) - len(cells))
            record = {name: cells[index] for name, index in column_indices.items()}
            is_header = all(_normalize_column_name(cell) == name for name, cell in record.items())
            if is_header or not any(cells):
                continue
            if any("\n" in cell or "\r" in cell for cell in record.values()):
                raise UserError(
                    f"{source}, row {row_number}, has a line break in a cell. "
                    "Look for a stray quote."
                )
            yield row_number, record


def _normalize_column_name(cell: str) -> str:
    """Converts a column title to lowercase snake case, without quotes, a BOM or a leading #."""
    return re.sub(r"[\s_-]+", "_", cell.strip(' \t\xa0\ufeff"#').casefold())


def _find_header(rows: NumberedRows, required_columns: Sequence[str]) -> list[str] | None:
    """Consumes `rows` up to the first that has all `required_columns`, and returns its cells."""
    for _, cells in itertools.islice(rows, MAX_HEADER_SEARCH_ROWS):
        if set(required_columns) <= set(map(_normalize_column_name, cells)):
            return cells
    return None


def _create_row_limit_error(source: TableSource) -> UserError:
    return UserError(f"{source} is over the limit of {MAX_TABLE_ROWS:,} rows.")


def _validate_table_size(path: Path, byte_count: int) -> None:
    """Raises a `UserError` if `byte_count` exceeds `MAX_TABLE_BYTES`."""
    if byte_count > MAX_TABLE_BYTES:
        raise UserError(
            f"{path} is over the limit of {MAX_TABLE_BYTES >> 30} GB of text for a manifest."
        )


def _read_as_utf8(path: Path) -> bytes:
    """Reads a text file in any of `ENCODINGS`, and returns its content as UTF-8."""
    matches = charset_normalizer.from_path(
        path, cp_isolation=ENCODINGS, threshold=math.inf, preemptive_behaviour=False
    )
    if not matches:
        raise UserError(
            f"{path} isn't text in a supported encoding. Save it as CSV UTF-8, or as xlsx."
        )
    return min(matches, key=lambda match: ENCODINGS.index(match.encoding)).output()


def _read_delimited_file(path: Path) -> Iterator[NumberedRows]:
    """Returns a row iterator for each of `DELIMITERS`. Only the correct one yields the header."""
    _validate_table_size(path, path.stat().st_size)
    with path.open("rb") as file:
        chunks = iter(lambda: file.read(CHUNK_BYTES), b"")
        line_count = sum(max(chunk.count(b"\n"), chunk.count(b"\r")) for chunk in chunks)
        if line_count > MAX_TABLE_ROWS:
            raise _create_row_limit_error(path)
    content = _read_as_utf8(path)

    def parse_rows(delimiter: str) -> NumberedRows:
        with io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="") as text:
            # An unclosed quote makes one cell of the rest of the file, including the sentinel.
            lines = itertools.chain(text, ["\n", EOF_SENTINEL])
            reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            try:
                for row_number, cells in enumerate(reader, 1):
                    if cells == [EOF_SENTINEL]:
                        return
                    if cells and cells[-1].endswith(EOF_SENTINEL):
                        raise csv.Error(f"a quote in row {row_number} is never closed")
                    yield row_number, cells
            except csv.Error as error:
                raise UserError(f"{path} isn't valid CSV: {error}.") from None

    return map(parse_rows, DELIMITERS)


def _read_worksheets(path: Path) -> Iterator[NumberedRows]:
    """Returns a row iterator for each worksheet of an xlsx file."""
    import openpyxl

    def read_rows(worksheet: Any) -> NumberedRows:
        worksheet.reset_dimensions()  # Some programs store a wrong size, which would hide rows.
        cells: Iterable[Iterable[Any]] = worksheet.iter_rows()
        return enumerate(([_format_worksheet_cell(cell) for cell in row] for row in cells), 1)

    try:
        with zipfile.ZipFile(path) as archive:
            _validate_table_size(path, sum(member.file_size for member in archive.infolist()))
        workbook = openpyxl.load_workbook(path, read_only=True, data_only=True)
    except (zipfile.BadZipFile, KeyError, ValueError, SyntaxError):
        raise UserError(f"{path} isn't a readable workbook. Save it again as xlsx.") from None
    return map(read_rows, workbook.worksheets)


def _format_worksheet_cell(cell: Any) -> str:
    """Formats a worksheet cell, keeping its zero padding: 7 displayed as 007 becomes "007"."""
    is_zero_padded = re.fullmatch("0+", cell.number_format or "")
    return _format_value(cell.value, len(cell.number_format) if is_zero_padded else 0)


def _format_value(value: object, min_digits: int = 0) -> str:
    """Formats a cell's value. Whole numbers have no decimal point, and None becomes empty."""
    if isinstance(value, int | float) and not isinstance(value, bool) and value % 1 == 0:
        return str(int(value)).zfill(min_digits)
    return "" if value is None else str(value)
