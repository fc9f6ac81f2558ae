"""Tests reading and validating CSV and xlsx manifests."""

import resource

import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lgffn_jax.data.manifest import NO_GROUP_COLUMN_NOTE
from lgffn_jax.data.sources.factory import load_manifest
from lgffn_jax.data.sources.table import find_group_columns
from lgffn_jax.system.table_reader import MAX_TABLE_ROWS, TableReader
from lgffn_jax.system.tables import escape_formula, unescape_formula
from tests.support.cli import run_cli, run_in_subprocess, run_training
from tests.support.files import read_csv_rows, read_json, read_test_metrics, write_csv_rows
from tests.support.images import make_patch, save_image, write_16_bit_png, write_patch_dataset

CANONICAL_CSV = (
    "path,label,group\nimg/a.png,0,007\nimg/b.png,1,7\nimg/c.png,NA,1e3\nimg/é d.png,None,7\n"
)
EXPECTED_ROWS = [
    ("a.png", "0", "007"),
    ("b.png", "1", "7"),
    ("c.png", "NA", "1e3"),
    ("é d.png", "None", "7"),
]
CSV_VARIANTS = {
    "clean": CANONICAL_CSV,
    "bom": "\ufeff" + CANONICAL_CSV,
    "decomposed accents": CANONICAL_CSV.replace("é", "e\u0301"),
    "crlf": CANONICAL_CSV.replace("\n", "\r\n"),
    "cr": CANONICAL_CSV.replace("\n", "\r"),
    "semicolons": CANONICAL_CSV.replace(",", ";"),
    "separator line": "sep=;\n" + CANONICAL_CSV.replace(",", ";"),
    "tabs": CANONICAL_CSV.replace(",", "\t"),
    "mixed-case header": CANONICAL_CSV.replace("path,label,group", "Path,LABEL,Group"),
    "patient column": CANONICAL_CSV.replace("group", "Patient ID"),
    "empty rows": CANONICAL_CSV.replace("\n", "\n\n,,\n"),
    "title": "Gastric cohort, 2024;,,\n\n" + CANONICAL_CSV,
    "backslashes": CANONICAL_CSV.replace("img/", ".\\img\\"),
    "spaces": CANONICAL_CSV.replace(",", " , "),
    "quotes": "".join(
        '"' + line.replace(",", '", "') + '"\n' for line in CANONICAL_CSV.splitlines()
    ),
    "index and notes": "".join(
        f'{index or ""},{line},"a, b"\n' for index, line in enumerate(CANONICAL_CSV.splitlines())
    ),
    "trailing separators": CANONICAL_CSV.replace("\n", ",,\n"),
    "concatenated twice": CANONICAL_CSV + CANONICAL_CSV,
    "no trailing newline": CANONICAL_CSV.rstrip(),
}


@pytest.fixture
def manifest_path(tmp_path):
    """The path for a manifest, not yet written, beside the images of `EXPECTED_ROWS`."""
    for index, (name, _, _) in enumerate(EXPECTED_ROWS):
        save_image(tmp_path / "img" / name, make_patch(index))
    return tmp_path / "cohort.csv"


def assert_reads_as_canonical(path):
    """Asserts that `load_manifest` and `inspect` read `path` as they read `CANONICAL_CSV`."""
    actual_rows = load_manifest(str(path)).rows[["path", "label", "group"]].to_numpy().tolist()
    assert actual_rows == [
        [str(path.parent / "img" / name), label, group] for name, label, group in EXPECTED_ROWS
    ]
    run_cli("inspect", path, "--out", path.parent / "out").assert_success()
    summary = read_json(path.parent / "out/inspection.json")
    assert summary["classes"] == {"0": 1, "1": 1, "NA": 1, "None": 1}
    assert summary["groups"] == {"007": 1, "7": 2, "1e3": 1}


def assert_lists_unused_columns(note, expected_titles):
    assert "not used" in note
    assert note.endswith(f": {expected_titles}.")


@pytest.mark.parametrize("text", CSV_VARIANTS.values(), ids=CSV_VARIANTS)
def test_csv_variants_read_as_canonical(manifest_path, text):
    manifest_path.write_bytes(text.encode())
    assert_reads_as_canonical(manifest_path)


@pytest.mark.parametrize(
    ("encoding", "separator"), [("cp1252", ";"), ("utf-16", "\t"), ("utf-8-sig", ",")]
)
def test_windows_excel_encodings_read_as_canonical(manifest_path, encoding, separator):
    text = CANONICAL_CSV.replace(",", separator).replace("\n", "\r\n").replace("path", '"path"')
    manifest_path.write_bytes(text.encode(encoding))
    assert_reads_as_canonical(manifest_path)


@given(
    st.lists(st.from_regex(r"[a-z]([a-zA-Z0-9_/ éèäöüßñçøµ°€][a-z0-9]){0,9}", fullmatch=True)),
    st.sampled_from(["cp1252", "utf-16", "utf-8", "utf-8-sig"]),
    st.sampled_from([0, 500]),
)
def test_non_ascii_labels_are_decoded_in_short_files_and_at_end_of_long_files(
    tmp_path_factory, labels, encoding, ascii_row_count
):
    labels = ["Normal"] * ascii_row_count + labels
    if encoding != "cp1252":
        labels += ["胃癌", "рак"]
    manifest_path = tmp_path_factory.getbasetemp() / "accents.csv"
    lines = ["path,label", *(f"a.png,{label}" for label in labels)]
    manifest_path.write_bytes("\n".join(lines).encode(encoding))
    records = TableReader(manifest_path, ["path"]).iter_records(["label"])
    assert [cells["label"] for _, cells in records] == labels


@pytest.mark.parametrize(
    "title",
    [
        *("Patient No", "case_number", "PatientID", "slide_name", "Pat. ID", "patient #"),
        *("N° patient", "Patienten-Nr.", "bcr_patient_barcode", "case_submitter_id", "USUBJID"),
        *("Pt ID", "anon_patient_id", "WSI", "Slide file name", "Specimen no.", "Case (ID)"),
    ],
)
def test_patient_or_slide_id_column_is_used_as_group(manifest_path, title):
    manifest_path.write_text(
        f"path,label,Age,{title}\nimg/a.png,0,61,007\nimg/b.png,1,61,7\n", "utf-8"
    )
    manifest = load_manifest(str(manifest_path))
    assert list(manifest.rows["group"]) == ["007", "7"]
    group_note, unused_note = manifest.notes
    assert "Groups" in group_note and group_note.endswith(f" {title.rstrip('.')}.")
    assert_lists_unused_columns(unused_note, "Age")


def test_non_identifier_columns_are_not_groups_and_are_noted_as_unused(manifest_path):
    titles = "patient_age,slide_x,case_label,age_group,study_group,pT,specimen,no_of_slides,patch"
    manifest_path.write_text(f"path,label,{titles}\nimg/a.png,0{',1' * 9}\n")
    manifest = load_manifest(str(manifest_path))
    assert not manifest.has_groups
    group_note, unused_note = manifest.notes
    assert group_note == NO_GROUP_COLUMN_NOTE
    assert_lists_unused_columns(unused_note, titles.replace(",", ", "))
    assert NO_GROUP_COLUMN_NOTE not in load_manifest(str(manifest_path), group_pattern="a").notes


def test_coarsest_nonempty_column_is_used_as_group(manifest_path):
    coarsest_first = ["group", "patient_no", "case_id", "block_id", "slide", "group_name"]
    assert find_group_columns(reversed(coarsest_first)) == coarsest_first
    manifest_path.write_text(
        "path,label,Slide,group,Patient\nimg/a.png,0,s1,,p\nimg/b.png,1,s2,,p\n"
    )
    manifest = load_manifest(str(manifest_path))
    assert list(manifest.rows["group"]) == ["p", "p"]
    assert_lists_unused_columns(manifest.notes[1], "Slide, group")


def test_mpp_accepts_decimal_point_or_comma_and_is_saved_only_if_known(manifest_path):
    manifest_path.write_text("path;label;MPP\nimg/c.png;0;0,25\nimg/b.png;1;\nimg/a.png;1;0.5\n")
    saved_path = manifest_path.with_name("split.csv")
    load_manifest(str(manifest_path)).save(saved_path)
    for path in (manifest_path, saved_path):
        np.testing.assert_array_equal(load_manifest(str(path)).rows["mpp"], [0.5, np.nan, 0.25])
    manifest_path.write_text(CANONICAL_CSV, "utf-8")
    load_manifest(str(manifest_path)).save(saved_path)
    assert list(read_csv_rows(saved_path)[0]) == ["path", "label", "group", "split"]


def test_xlsx_cells_are_read_as_displayed(manifest_path):
    workbook = openpyxl.Workbook()
    workbook.active["A1"] = "Notes"
    worksheet = workbook.create_sheet("Cohort")
    for row in (
        ["Gastric cohort"],
        [],
        ["Path", "Label", "Group"],
        ["img\\a.png", 0, 7],
        ["img/b.png", 1.0, 7],
    ):
        worksheet.append(row)
    worksheet["C4"].number_format = "000"
    for row in ([], ["img/c.png", "NA", "1e3"], ["img/é d.png", "None", "7"]):
        worksheet.append(row)
    path = manifest_path.with_suffix(".xlsx")
    workbook.save(path)
    assert_reads_as_canonical(path)
    workbook.copy_worksheet(worksheet)
    workbook.save(path)
    run_cli("inspect", path).assert_user_error("2 sheets")
    path.write_text(CANONICAL_CSV)
    run_cli("inspect", path).assert_user_error(path, "readable workbook")


@pytest.mark.parametrize(
    ("content", "phrases"),
    [
        (b"path,label\nimg/a.png,\x81\xff\n", ["UTF-8"]),
        (b"path,label,mpp\nimg/a.png,0,20x\nimg/b.png,1,352\n", ["rows 2, 3", "mpp 20x"]),
        (b"path,label,mpp\nimg/a.png,0,1\nimg/a.png,0,2\n", ["rows 2, 3", "more than one mpp"]),
        (b"", ["no header"]),
        (b"file,class\nimg/a.png,0\n", ["path and label"]),
        (b"path,label\n", ["lists no images"]),
        (b"path,label,Label\nimg/a.png,0,1\n", ["two columns named label"]),
        (b"path,label\nimg/a.png,tumour, grade 2\n", ["row 2", "more cells"]),
        (b'path,label\nimg/a.png,"0\nimg/b.png,1\n', ["quote"]),
        (b"path,label\nimg/a.png,0\nimg/b.png,\n", ["row 3", "no label"]),
        (b"path,label,group\nimg/a.png,0,p\nimg/b.png,1,\n", ["row 3", "no group"]),
        (b"path,label,group\nimg/a.png,0,P1\nimg/b.png,1,p1\n", ["rows 2, 3", "letter case"]),
        (b"path,label\nimg/a.png,Normal\nimg/b.png,Normal.\n", ["rows 2, 3", "trailing period"]),
        (b"path,label,split\nimg/a.png,0,holdout\n", ["row 2", "holdout"]),
        (
            b"path,label,group,split\nimg/a.png,0,p,train\n\nimg/b.png,1,p,test\n",
            ["rows 2, 4", "group p"],
        ),
        (
            b"path,label\nimg/a.png,0\nimg/b.png,1\n./img/a.png,1\n",
            ["rows 2, 4", "more than one label"],
        ),
        (b"path,label\nimg/a.png,0\nimg/x.png,1\nimg/y.png,1\n", ["rows 3, 4", "x.png"]),
    ],
)
def test_invalid_or_ambiguous_manifest_is_rejected_with_row_numbers(
    manifest_path, content, phrases
):
    manifest_path.write_bytes(content)
    run_training(manifest_path, manifest_path.parent / "run").assert_user_error(*phrases)


@pytest.mark.slow
def test_grouped_manifest_trains_without_leakage_and_split_csv_is_reusable(
    tmp_path, patch_directory
):
    records = [
        {"path": path, "label": int(path.parent.name == "Abnormal"), "patient": f"{index % 25:03}"}
        for index, path in enumerate(sorted(patch_directory.rglob("*.png")))
    ]
    workdir = tmp_path / "run"
    run_training(write_csv_rows(tmp_path / "cohort.csv", records), workdir).assert_success()
    assert len({(row["group"], row["split"]) for row in read_csv_rows(workdir / "split.csv")}) == 25
    metrics = read_test_metrics(workdir)
    group_rows = read_csv_rows(workdir / "test/groups.csv")
    assert (metrics["positive_class"], metrics["groups"]) == ("1", len(group_rows))
    assert sum(int(row["count"]) for row in group_rows) == metrics["count"]
    output_directory = tmp_path / "evaluation"
    run_cli(
        "evaluate", workdir / "split.csv", "--model", workdir, "--out", output_directory
    ).assert_success()
    expected = read_csv_rows(workdir / "test/predictions.csv")
    assert read_csv_rows(output_directory / "predictions.csv") == expected


def test_group_pattern_must_be_valid_match_every_file_and_respect_existing_splits(
    tmp_path, patch_directory
):
    def train_with_pattern(data, pattern):
        return run_training(data, tmp_path / "run", f"--config.data.group_pattern={pattern}")

    train_with_pattern(patch_directory, "case(").assert_user_error("regular expression")
    train_with_pattern(patch_directory, r"-(0000\d)").assert_user_error("synthetic-00010.png")
    for seed, split in enumerate(("train", "test")):
        write_patch_dataset(tmp_path / "data" / split, 5, seed)
    train_with_pattern(tmp_path / "data", r"\d+").assert_user_error("more than one split")


@pytest.mark.slow
def test_formula_and_html_in_names_are_escaped_in_outputs(tmp_path):
    data = write_patch_dataset(tmp_path / "data", 10)
    workdir = tmp_path / "run"
    (data / "Abnormal").rename(data / "=1+1")
    (data / "Normal").rename(data / "<script>$x^$")
    for path in list(data.rglob("*.png")):
        path.rename(path.with_name(f"<script>{path.name}"))
    run_training(data, workdir, "--config.data.positive_class==1+1").assert_success()
    run_cli("inspect", data, "--out", workdir / "inspection").assert_success()
    run_cli(
        "evaluate", workdir / "split.csv", "--model", workdir, "--out", workdir / "=again"
    ).assert_success()
    run_cli(
        "compare", workdir, workdir / "=again", "--out", workdir / "comparison"
    ).assert_success()
    assert read_json(workdir / "=again/metrics.json")["classes"] == ["<script>$x^$", "=1+1"]
    labels = {row["label"] for row in read_csv_rows(workdir / "test/predictions.csv")}
    assert labels == {"<script>$x^$", "'=1+1"}
    for csv_path in workdir.rglob("*.csv"):
        cells = [cell for row in read_csv_rows(csv_path) for cell in row.values()]
        assert not any(cell.startswith("=") for cell in cells)
    pages = [path.read_text() for path in workdir.rglob("*.html")]
    assert len(pages) == 4
    assert not any("<script" in page for page in pages)
    assert "&lt;script&gt;" in (workdir / "test/report.html").read_text()


@given(st.text("'=+-@\t a1"))
def test_formula_escaping_round_trip(text):
    assert unescape_formula(escape_formula(text)) == text
    assert not escape_formula(text).startswith(tuple("=+-@\t"))


def test_oversized_inputs_are_rejected_under_memory_limit(tmp_path):
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (1 << 30, 1 << 30))

    def run_inspect(data):
        return run_in_subprocess(
            ["inspect", data, "--out", tmp_path / "out"], preexec_fn=limit_memory
        )

    (tmp_path / "long.csv").write_text(
        "path,label\r" + "é.png,0\r" * (MAX_TABLE_ROWS + 1), "utf-16"
    )
    run_inspect(tmp_path / "long.csv").assert_user_error("2,000,000 rows")
    with (tmp_path / "large.csv").open("wb") as sparse_file:
        sparse_file.truncate(2 << 30)
    run_inspect(tmp_path / "large.csv").assert_user_error("1 GB")
    data = write_patch_dataset(tmp_path / "data", 1)
    write_16_bit_png(data / "Normal/large.png", make_patch(), header_image_size=13_000)
    assert "over the limit of 16,777,216 pixels" in run_inspect(data).assert_success()
