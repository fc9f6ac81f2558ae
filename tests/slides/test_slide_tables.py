"""Tests slide tables in the layouts of CLAM, STAMP and Slideflow, and handwritten ones."""

import openpyxl
import pytest

from lgffn_jax.slides.cohort import load_cohort_manifest
from lgffn_jax.slides.discovery import find_slides
from lgffn_jax.system.errors import UserError


def create_empty_files(directory, relative_paths):
    for relative_path in relative_paths:
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()


@pytest.fixture
def resolve_table(tmp_path):
    """A function that writes a table, and returns the (name, patient, mpp) of each of its slides.

    Three empty slide files exist under `tmp_path / "wsi"`.
    """
    create_empty_files(tmp_path, ["wsi/a.svs", "wsi/deep/TCGA-01.5F3A.svs", "wsi/007.ome.tif"])

    def write_and_resolve(csv_text, file_name="t.csv", **options):
        table_path = tmp_path / file_name
        table_path.parent.mkdir(exist_ok=True)
        if table_path.suffix == ".xlsx":
            workbook = openpyxl.Workbook()
            for line in csv_text.splitlines():
                workbook.active.append(line.split(","))
            workbook.save(table_path)
        else:
            table_path.write_text(csv_text)
        slides = find_slides([table_path], **options).slides
        return [(slide.name, slide.patient, slide.mpp) for slide in slides]

    return write_and_resolve


@pytest.mark.parametrize("file_name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize(
    "csv_text",
    [
        "case_id,slide_id,label\np,a,x\np,TCGA-01.5F3A,x\nq,007,y",
        "PATIENT,FILENAME\np,a.h5\np,TCGA-01.5F3A.h5\nq,007.h5",
        "slide,patient\nA.SVS,p\nTCGA-01.5F3A.svs,p\n007.ome,q\na,p",
        "path,Patient No\nwsi\\a.svs,p\nwsi/deep/TCGA-01.5F3A,p\nwsi/007.ome.tif,q",
    ],
    ids=["CLAM", "STAMP", "Slideflow", "paths"],
)
def test_rows_resolve_to_slide_files(resolve_table, csv_text, file_name):
    expected = [("a.svs", "p", None), ("TCGA-01.5F3A.svs", "p", None), ("007.ome.tif", "q", None)]
    assert resolve_table(csv_text, file_name) == expected


def test_slides_in_sets_slide_directory_and_mpp_column_is_parsed(tmp_path, resolve_table):
    csv_text = "slide;mpp\na;0,25\nD:\\old\\007.ome.tif;"
    with pytest.raises(UserError, match="--slides-in"):
        resolve_table(csv_text, "tables/t.csv")
    actual = resolve_table(csv_text, "tables/t.csv", slides_in=tmp_path / "wsi")
    assert actual == [("a.svs", "", 0.25), ("007.ome.tif", "", None)]


@pytest.mark.parametrize(
    ("csv_text", "error_pattern"),
    [
        pytest.param("slide\n007\nb", "row 3: no slide named b", id="missing_slide"),
        pytest.param("slide\n007\na", "row 3: a .*a.ndpi.*a.svs", id="ambiguous_name"),
        pytest.param("slide\nother/007", "row 2: no slide named", id="wrong_directory"),
        pytest.param("slide,patient\n007,p\na.svs,", "row 3: no patient", id="missing_patient"),
        pytest.param("slide,patient\n007,p\n007,q", "two patients, p and q", id="two_patients"),
        pytest.param("slide,mpp\n007,20x", "row 2: .*mpp 20x", id="invalid_mpp"),
        pytest.param("age,sex\n1,f", "no column .*slide_id", id="missing_slide_column"),
    ],
)
def test_invalid_table_raises_user_error(tmp_path, resolve_table, csv_text, error_pattern):
    (tmp_path / "a.ndpi").touch()
    with pytest.raises(UserError, match=error_pattern):
        resolve_table(csv_text)


@pytest.mark.parametrize(
    ("slide_id", "feature_paths", "expected_name"),
    [
        ("b", ["h5_files/b.h5", "pt_files/b.pt"], "b.h5"),
        ("b.svs", ["f/b.h5"], "b.h5"),
        ("b", ["f/b.ome.tif.h5"], "b.ome.tif.h5"),
        ("b.h5", ["f/b.svs.h5"], "b.svs.h5"),
        ("b", ["f/b.pt"], "b.pt"),
        ("a", ["f/a.svs.h5"], "a.svs"),
        ("a.h5", ["f/a.h5"], "a.h5"),
    ],
)
def test_row_resolves_among_slides_and_feature_files(
    tmp_path, resolve_table, slide_id, feature_paths, expected_name
):
    create_empty_files(tmp_path, feature_paths)
    actual = resolve_table(f"slide_id\n{slide_id}", include_feature_files=True)
    assert actual == [(expected_name, "", None)]


@pytest.mark.parametrize(
    ("slide_id", "feature_paths", "error_pattern"),
    [
        ("a", ["f/a.h5"], "could be"),
        ("b", ["uni/b.h5", "conch/b.h5"], "could be"),
        ("b.svs", ["f/b.ndpi.h5"], "no slide named"),
    ],
)
def test_ambiguous_or_unmatched_feature_file_raises_user_error(
    tmp_path, resolve_table, slide_id, feature_paths, error_pattern
):
    create_empty_files(tmp_path, feature_paths)
    with pytest.raises(UserError, match=f"row 2: .*{error_pattern}"):
        resolve_table(f"slide_id\n{slide_id}", include_feature_files=True)


@pytest.mark.parametrize(
    ("name", "file_paths", "expected_path"),
    [
        ("siteA/1.tif", ["siteB/1.tif"], None),
        ("siteA/1", ["siteB/1.h5"], None),
        ("/old/siteA/scans/1.tif", ["siteB/scans/1.tif"], None),
        ("siteA/1.tif", ["1.tif", "siteA/2.tif"], None),
        ("siteA/1", ["siteB/1/a.dcm"], None),
        ("siteA/1", ["siteA/1/a.dcm", "siteB/1/a.dcm"], "siteA/1/a.dcm"),
        ("siteA/1.tif", ["1.tif"], "1.tif"),
        ("siteA/1.tif", ["2020/siteA/1.tif", "2020/siteB/1.tif"], "2020/siteA/1.tif"),
        ("siteA/1.tif", ["siteA/h5_files/1.h5", "siteB/h5_files/1.h5"], "siteA/h5_files/1.h5"),
        ("D:\\old\\SiteA\\1.tif", ["1.tif", "siteA/1.tif", "SiteA/2.tif"], "siteA/1.tif"),
    ],
)
def test_slides_in_never_matches_a_slide_of_another_directory(
    tmp_path, name, file_paths, expected_path
):
    slides_directory = tmp_path / "wsi"
    create_empty_files(slides_directory, file_paths)
    table_path = tmp_path / "t.csv"
    table_path.write_text(f"path,label\n{name},x")
    options = {"slides_in": slides_directory, "include_feature_files": True}
    if expected_path:
        (slide_file,) = find_slides([table_path], **options).slides
        assert slide_file.path == slides_directory / expected_path
    else:
        with pytest.raises(UserError, match="row 2: no slide named"):
            find_slides([table_path], **options)
        with pytest.raises(UserError, match="row 2: no slide named"):
            load_cohort_manifest(table_path, slides_in=slides_directory)


def test_rows_of_two_directories_never_share_one_slide(tmp_path, resolve_table):
    with pytest.raises(UserError, match=r"row 3: siteB/a\.svs and siteA/a\.svs are in different"):
        resolve_table("path\nsiteA/a.svs\nsiteB/a.svs", slides_in=tmp_path / "wsi")
