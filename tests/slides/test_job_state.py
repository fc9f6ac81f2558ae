"""Tests which stored slide results are recomputed."""

from lgffn_jax.slides.job_state import FIRST_TILING_VERSION, TILING_VERSION, is_tiling_outdated


def test_only_first_version_results_of_dicom_slides_are_outdated():
    dicom_row = {"status": "ok", "ink_mm2": 0.0, "path": "scans/case.DCM"}
    assert is_tiling_outdated(FIRST_TILING_VERSION, dicom_row)
    assert not is_tiling_outdated(TILING_VERSION, dicom_row)
    assert not is_tiling_outdated(FIRST_TILING_VERSION, dicom_row | {"path": "scans/case.svs"})
