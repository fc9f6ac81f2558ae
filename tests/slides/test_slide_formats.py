"""Tests that the same pixels give the same tiles, and so the same scores, in every slide format."""

import functools
import io
import tempfile
import tracemalloc
import zlib

import imagecodecs
import numpy as np
import pydicom
import pytest
import tifffile
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from lgffn_jax.imaging.decoding import decode_image
from lgffn_jax.slides.cohort import load_cohort_manifest
from lgffn_jax.slides.discovery import find_slides
from lgffn_jax.slides.factory import open_slide
from lgffn_jax.slides.grid import read_tiles
from lgffn_jax.slides.reader import (
    BoundingBox,
    ColorSpace,
    CorruptRegionError,
    classify_color_samples,
)
from lgffn_jax.slides.slide_table import SlideFile
from lgffn_jax.slides.tiff import TiffReader
from lgffn_jax.slides.tiling import SlideSettings, tile_slide
from lgffn_jax.system.errors import UserError
from tests.support.scanner_formats import (
    write_czi_header,
    write_dicom,
    write_encoded_tiff,
    write_mirax,
    write_vms,
)
from tests.support.synthetic_slides import corrupt_tile, make_slide_image, write_pyramidal_tiff

PIXELS = make_slide_image()
PLANES = np.moveaxis(PIXELS, 2, 0)
RESOLUTION_TAGS = {"resolution": (2e4, 2e4), "resolutionunit": "CENTIMETER"}


def read_tiles_by_origin(path, tile_microns=16):
    """Returns each tile's pixels, keyed by its (x, y) relative to the scanned region."""
    tiled_slide = tile_slide(SlideFile(path), SlideSettings(tile_microns), 32)
    reader = tiled_slide.reader
    origins = map(tuple, (tiled_slide.tiles.boxes[:, :2] - reader.bounds[:2]).tolist())
    return dict(zip(origins, read_tiles(reader, tiled_slide.tiles), strict=True))


@pytest.fixture(scope="module")
def svs_tiles(tmp_path_factory):
    """The tiles of `PIXELS` in an Aperio SVS file, which is the reference for other formats."""
    path = tmp_path_factory.mktemp("svs") / "a.svs"
    description = "Aperio Image Library\n|MPP = 0.5"
    write_pyramidal_tiff(path, PIXELS, mpp=None, downsamples=(1,), description=description)
    tiles = read_tiles_by_origin(path)
    assert len(tiles) == 56
    return tiles


def write_ome_tiff(path, pixels, channels=None, **tiff_options):
    """Writes an OME-TIFF with a second level in a SubIFD, and the resolution only in its XML."""
    is_rgb = pixels.shape[-1] == 3
    metadata = {
        "axes": "YXS" if is_rgb else "CYX",
        "PhysicalSizeX": 500,
        "PhysicalSizeY": 500,
        "PhysicalSizeXUnit": "nm",
        "PhysicalSizeYUnit": "nm",
        "Channel": channels or {},
    }
    options = {"tile": (64, 64), "photometric": "rgb" if is_rgb else "minisblack", **tiff_options}
    with tifffile.TiffWriter(path, ome=True) as writer:
        writer.write(pixels, subifds=1, metadata=metadata, **options)
        writer.write(pixels[::2, ::2] if is_rgb else pixels[:, ::2, ::2], subfiletype=1, **options)
    return path


def write_qptiff(path, pixels):
    options = {"software": "PerkinElmer-QPI", "metadata": None, "photometric": "rgb"}
    options |= RESOLUTION_TAGS
    with tifffile.TiffWriter(path) as writer:
        writer.write(pixels, tile=(64, 64), **options)
        writer.write(pixels[::8, ::8], **options)
        writer.write(pixels[::2, ::2], tile=(64, 64), **options)
    return path


SLIDE_WRITERS = {
    "rgb.ome.tif": lambda path: write_ome_tiff(path, PIXELS, compression="lzw"),
    "pages.ome.tif": lambda path: write_ome_tiff(path, PLANES, compression="zlib"),
    "bgr.ome.tiff": lambda path: write_ome_tiff(
        path, PLANES[::-1], {"Name": ["Blue", "Green", "Red"]}
    ),
    "16.ome.btf": lambda path: write_ome_tiff(path, PIXELS.astype(np.uint16) * 257),
    "j2k.ome.tif": lambda path: write_ome_tiff(
        path, PIXELS, compression="jpeg2000", compressionargs={"reversible": True}
    ),
    "a.qptiff": lambda path: write_qptiff(path, PIXELS),
    "a.tf8": lambda path: write_pyramidal_tiff(path, PIXELS),
    "one strip.btf": lambda path: tifffile.imwrite(path, PIXELS, bigtiff=True, **RESOLUTION_TAGS),
    "planes.tif": lambda path: tifffile.imwrite(
        path, PLANES, photometric="rgb", planarconfig="separate", tile=(48, 80), **RESOLUTION_TAGS
    ),
    "imagej.tif": lambda path: tifffile.imwrite(
        path, PIXELS, imagej=True, resolution=(2, 2), metadata={"unit": "um"}
    ),
    "a-1.dcm": lambda path: write_dicom(path.parent, "a", PIXELS),
    "a-1": lambda path: write_dicom(path.parent, "a", PIXELS, suffix=""),
    "1.2-1.840": lambda path: write_dicom(path.parent, "1.2", PIXELS, suffix=".840"),
    "tiff without suffix": lambda path: write_pyramidal_tiff(path, PIXELS),
    "a.mrxs": lambda path: write_mirax(path, PIXELS),
}


@pytest.mark.parametrize("file_name", SLIDE_WRITERS)
def test_every_format_gives_the_same_tiles_as_svs(tmp_path, file_name, svs_tiles):
    SLIDE_WRITERS[file_name](tmp_path / file_name)
    (slide_file,) = find_slides([tmp_path]).slides
    assert slide_file.name == file_name
    np.testing.assert_equal(read_tiles_by_origin(slide_file.path), svs_tiles)


def test_tiles_are_read_from_the_matching_pyramid_level(tmp_path):
    ome_path = write_ome_tiff(tmp_path / "a.ome.tif", PLANES)
    qptiff_path = write_qptiff(tmp_path / "a.qptiff", PIXELS)
    for path in (ome_path, qptiff_path):
        tile = read_tiles_by_origin(path, tile_microns=32)[128, 128]
        np.testing.assert_array_equal(tile, PIXELS[128:192:2, 128:192:2])


def test_jpeg_tile_decoding_matches_openslide(real_data):
    path = real_data / "slides/CMU-1-Small-Region.svs"
    box = BoundingBox(900, 900, 500, 400)
    with tifffile.TiffFile(path) as tiff_file:
        reader = TiffReader(path, tiff_file)
    expected = open_slide(path).read_region(box, 0)
    np.testing.assert_allclose(reader.read_region(box, 0), expected, atol=1)


@given(
    box=st.builds(
        BoundingBox, st.integers(0, 89), st.integers(0, 69), st.integers(1, 90), st.integers(1, 70)
    ),
    layout=st.sampled_from([{"tile": (16, 32)}, {"rowsperstrip": 9}, {"compression": None}]),
    is_planar=st.booleans(),
)
def test_tiff_read_region_matches_array_slice(tmp_path_factory, box, layout, is_planar):
    path = tmp_path_factory.getbasetemp() / "region.btf"
    pixels = PIXELS[100:170, 130:220]
    stored_pixels = np.moveaxis(pixels, 2, 0) if is_planar else pixels
    planar_config = "separate" if is_planar else "contig"
    options = {"compression": "zlib", "planarconfig": planar_config, "photometric": "rgb"} | layout
    tifffile.imwrite(path, stored_pixels, **options)
    with tifffile.TiffFile(path) as tiff_file:
        actual = np.asarray(TiffReader(path, tiff_file).read_region(box, 0))
    expected = pixels[box.slices]
    height, width, _ = expected.shape
    np.testing.assert_array_equal(actual[:height, :width, :3], expected)
    if actual.shape[2] != 3:  # Only the pixels within the image are opaque.
        assert (actual[..., 3] > 0).sum() == height * width


def test_large_stripped_tiff_is_decoded_once_in_bounded_memory(tmp_path, monkeypatch):
    image_size = 15_000
    rows_per_strip = 100
    strip_count = image_size // rows_per_strip
    path = tmp_path / "a.tif"
    blank_pixels = np.full((rows_per_strip, image_size, 3), 243, np.uint8)
    tissue_pixels = blank_pixels.copy()
    tissue_pixels[:, 1000:2000] = np.tile(PIXELS[100:200, 130:230], (1, 10, 1))
    blank_strip = imagecodecs.zstd_encode(blank_pixels)
    tissue_strip = imagecodecs.zstd_encode(tissue_pixels)
    tifffile.imwrite(
        path,
        (tissue_strip if 10 <= index < 20 else blank_strip for index in range(strip_count)),
        shape=(image_size, image_size, 3),
        dtype=np.uint8,
        rowsperstrip=rows_per_strip,
        compression="zstd",
        **RESOLUTION_TAGS,
    )
    read_calls = []
    original_fromfile = np.fromfile

    def record_read(*args, **kwargs):
        read_calls.append(args)
        return original_fromfile(*args, **kwargs)

    monkeypatch.setattr(np, "fromfile", record_read)
    tracemalloc.start()
    try:
        tiled_slide = tile_slide(SlideFile(path), SlideSettings(250), 500)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    expected_origins = [[x, y] for x in (1000, 1500) for y in (1000, 1500)]
    assert sorted(tiled_slide.tiles.origins.tolist()) == expected_origins
    assert len(read_calls) == strip_count
    decoded_image_bytes = 3 * image_size**2
    assert peak_bytes < decoded_image_bytes / 2


def test_corrupt_ome_tiff_tile_does_not_affect_other_tiles(tmp_path):
    path = write_ome_tiff(tmp_path / "a.ome.tif", PIXELS, compression="zlib")
    corrupt_tile(path, 192, 128)
    reader = open_slide(path)
    with pytest.raises(CorruptRegionError):
        reader.read_region(BoundingBox(192, 128, 32, 32), 0)
    np.testing.assert_array_equal(
        reader.read_region(BoundingBox(128, 128, 64, 64), 0), PIXELS[128:192, 128:192]
    )


def test_sparse_tiff_bounds_include_its_empty_tiles(tmp_path):
    origins = [(x, y) for y in range(0, 512, 64) for x in range(0, 640, 64)]
    encoded_tiles = (
        zlib.compress(PIXELS[y : y + 64, x : x + 64].tobytes()) if x and y else b""
        for x, y in origins
    )
    path = tmp_path / "a.tif"
    tifffile.imwrite(
        path,
        encoded_tiles,
        shape=PIXELS.shape,
        dtype=np.uint8,
        tile=(64, 64),
        compression="zlib",
        **RESOLUTION_TAGS,
    )
    assert open_slide(path).bounds == (0, 0, 640, 512)
    assert min(read_tiles_by_origin(path)) == (128, 96)


FLUORESCENCE_COLOR = np.array([10, 40, 200])[:, None, None]
FLUORESCENCE_PLANES = np.where(PLANES[1] < 200, FLUORESCENCE_COLOR, 4).astype(np.uint8)


def write_files(directory, *relative_paths):
    for relative_path in relative_paths:
        (directory / relative_path).parent.mkdir(parents=True, exist_ok=True)
        (directory / relative_path).write_text("{}")


def write_ct_dicom(path):
    dataset = pydicom.Dataset()
    dataset.SOPClassUID = pydicom.uid.CTImageStorage
    dataset.SOPInstanceUID = dataset.SeriesInstanceUID = "1.2.3"
    dataset.file_meta = pydicom.dataset.FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    dataset.save_as(path, enforce_file_format=True)


UNSUPPORTED_SLIDES = {
    "a.ome.zarr": (lambda path: write_files(path, ".zattrs", "0/0/0", "a.png"), "OME-Zarr"),
    "zarr without suffix": (lambda path: write_files(path, "zarr.json"), "OME-Zarr"),
    "data": (lambda path: write_files(path, "Slidedat.ini", "Data0000.dat"), r"data\.mrxs"),
    "a.zarr.zip": (lambda path: path.write_bytes(b"PK"), r"no reader for \.zip"),
    "a.svs.tar.gz": (lambda path: path.write_bytes(b"archive"), r"no reader for \.gz"),
    "a.svs.part": (lambda path: path.write_bytes(b"II*\0\0\0\1\0"), "ends early"),
    "a.oir": (lambda path: path.write_bytes(b"OLYMPUS"), r"no reader for \.oir"),
    "IM0001": (write_ct_dicom, "not a whole-slide"),
    "a.vsi": (lambda path: tifffile.imwrite(path, PIXELS), "no reader for .vsi"),
    "a.isyntax": (lambda path: path.write_bytes(b"<DataObject"), "no reader"),
    "a.avs": (lambda path: path.write_bytes(b"other"), r"variant of the \.avs format"),
    "a.czi": (write_czi_header, "JPEG XR compression is not supported"),
    "a.mrxs": (lambda path: path.write_bytes(b"preview"), r"MIRAX.* directory a\b"),
    "six.ome.tif": (
        lambda path: write_ome_tiff(path, np.vstack([FLUORESCENCE_PLANES] * 2)),
        "6 channels",
    ),
    "named.ome.tif": (
        lambda path: write_ome_tiff(path, PLANES, {"Name": ["DAPI", "CD3", "CD8"]}),
        "fluorescence",
    ),
    "12.ome.tif": (
        lambda path: write_ome_tiff(path, PIXELS.astype(np.uint16) * 16),
        "12- or 14-bit",
    ),
    "dark.ome.tif": (lambda path: write_ome_tiff(path, FLUORESCENCE_PLANES), "fluorescence"),
    "stack.ome.tif": (
        lambda path: tifffile.imwrite(path, np.stack([PIXELS] * 3), metadata={"axes": "ZYXS"}),
        "stack of 3",
    ),
}
"""The writer of each file, and a pattern that its error must match."""


@pytest.mark.parametrize("file_name", UNSUPPORTED_SLIDES)
def test_unsupported_slide_is_listed_and_raises_its_specific_reason(tmp_path, file_name):
    write_slide, error_pattern = UNSUPPORTED_SLIDES[file_name]
    write_slide(tmp_path / file_name)
    (slide_file,) = find_slides([tmp_path]).slides
    with pytest.raises(UserError, match=error_pattern) as error_info:
        read_tiles_by_origin(slide_file.path)
    assert "corrupt" not in error_info.value.reason


@pytest.mark.parametrize("suffix", [".dcm", ""])
def test_dicom_series_is_also_matched_by_directory_name(tmp_path, suffix):
    write_dicom(tmp_path / "case 7", "1.2.3", PIXELS, suffix=suffix)
    (tmp_path / "t.csv").write_text("slide\ncase 7")
    (tmp_path / "case 7.xml").touch()
    (slide_file,) = find_slides([tmp_path / "t.csv"], annotations=tmp_path).slides
    assert slide_file.name == f"1.2.3-1{suffix}"
    assert slide_file.annotation_path.name == "case 7.xml"


def test_multi_file_slide_is_listed_once_and_readable_through_symlink(tmp_path, svs_tiles):
    slide_directory = tmp_path / "slides"
    link_directory = tmp_path / "links"
    paths = [
        write_dicom(slide_directory, "a", PIXELS),
        write_dicom(slide_directory, "b", PIXELS),
        write_mirax(slide_directory / "c.mrxs", PIXELS),
        write_vms(slide_directory / "d.vms", PIXELS),
    ]
    link_directory.mkdir()
    for path in paths:
        (link_directory / path.name).symlink_to(path)
    expected_names = [path.name for path in paths]
    for sources in (
        [slide_directory],
        [link_directory],
        sorted(slide_directory.glob("*.*")),
        [slide_directory, link_directory],
    ):
        assert [slide_file.name for slide_file in find_slides(sources).slides] == expected_names
    for path in paths:
        assert set(read_tiles_by_origin(link_directory / path.name)) == set(svs_tiles)


def test_sidecar_files_and_dicomdir_are_not_slides(tmp_path):
    path = write_pyramidal_tiff(tmp_path / "a.svs", PIXELS)
    (tmp_path / "a.svs.bak").write_bytes(path.read_bytes())
    write_files(tmp_path, "README", "a.svs.zip", "b.svs.geojson", "b.svs.md5", "tables.zip")
    write_ct_dicom(tmp_path / "DICOMDIR")
    assert [slide_file.name for slide_file in find_slides([tmp_path]).slides] == ["a.svs"]


def test_class_directories_include_dicom_without_suffix_and_name_zarr(tmp_path):
    paths = [write_dicom(tmp_path / label, "IM", PIXELS, suffix="") for label in ("a", "b")]
    write_files(tmp_path / "b/c.zarr", "zarr.json", "0/0")
    manifest = load_cohort_manifest(tmp_path)
    assert manifest.rows["path"].tolist() == list(map(str, paths))
    assert any("b/c.zarr" in note and "OME-Zarr" in note for note in manifest.notes)


def test_dicom_reader_removes_its_temporary_directory(tmp_path, monkeypatch):
    path = write_dicom(tmp_path / "slides", "a", PIXELS)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    reader = open_slide(path)
    assert len(list(tmp_path.iterdir())) == 2
    del reader
    assert list(tmp_path.iterdir()) == [path.parent]
    assert path.exists()


def convert_to_ycbcr(pixels):
    return np.asarray(Image.fromarray(pixels).convert("YCbCr"))


def encode_jpeg(pixels, **options):
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", **{"quality": 98, "subsampling": 0} | options)
    return buffer.getvalue()


def encode_unmarked_jpeg(pixels, **options):
    """Encodes YCbCr without the JFIF marker, which is the 18 bytes after the first two."""
    stream = encode_jpeg(pixels, **options)
    return stream[:2] + stream[20:]


def encode_unmarked_rgb_jpeg(pixels):
    """Encodes RGB as Aperio does: with no transform, and no marker or component ID that says so."""
    buffer = io.BytesIO()
    image = Image.frombytes("YCbCr", pixels.shape[1::-1], pixels.tobytes())
    image.save(buffer, "JPEG", quality=98, subsampling=0)
    return buffer.getvalue()[:2] + buffer.getvalue()[20:]


encode_j2k = functools.partial(imagecodecs.jpeg2k_encode, codecformat="j2k", reversible=True)
TILE_ENCODERS = {
    "jpeg": encode_jpeg,
    "jpeg 420": functools.partial(encode_jpeg, subsampling=2),
    "jpeg unmarked": encode_unmarked_jpeg,
    "jpeg unmarked 420": functools.partial(encode_unmarked_jpeg, subsampling=2),
    "jpeg rgb": functools.partial(encode_jpeg, keep_rgb=True),
    "jpeg unmarked rgb": encode_unmarked_rgb_jpeg,
    "j2k": lambda pixels: encode_j2k(convert_to_ycbcr(pixels), mct=False),
    "j2k mct": lambda pixels: encode_j2k(convert_to_ycbcr(pixels)),
    "j2k 422": lambda pixels: encode_j2k(
        convert_to_ycbcr(pixels), colorspace="sycc", subsampling="422", mct=False
    ),
    "j2k rgb": functools.partial(encode_j2k, mct=False),
    "j2k mct rgb": encode_j2k,
}
"""The encoder of each kind of stream. The samples are YCbCr unless the name ends with rgb."""
COLOR_PIXELS = PIXELS[64:192, 64:256]
APERIO_OPTIONS = {"description": "Aperio Image Library\n|MPP = 0.5"}
TIFF_CONTAINERS = {
    "a.tif": {},
    "ycbcr.tif": {"photometric": "ycbcr"},
    "a.ome.tif": {"metadata": {}},
    "a.svs": APERIO_OPTIONS,
}
MAX_MEAN_COLOR_ERROR = 4
"""The error of lossy compression. A wrong color space gives more than 50."""


def assert_reads_color_pixels(path):
    actual = open_slide(path).read_region(BoundingBox(0, 0, *COLOR_PIXELS.shape[1::-1]), 0)
    assert np.abs(np.asarray(actual, int) - COLOR_PIXELS).mean() < MAX_MEAN_COLOR_ERROR


@pytest.mark.parametrize("stream", TILE_ENCODERS)
def test_tiff_colors_follow_the_stream_and_not_the_tags(tmp_path, stream):
    for file_name, options in TIFF_CONTAINERS.items():
        if stream == "jpeg unmarked rgb" and file_name == "ycbcr.tif":
            continue  # This is a valid YCbCr file of other colors.
        compressions = [7] if stream.startswith("jpeg") else [33003, 33005, 34712]
        for compression in compressions[:2] if file_name == "a.svs" else compressions:
            path = tmp_path / f"{compression}-{file_name}"
            write_encoded_tiff(
                path, COLOR_PIXELS, TILE_ENCODERS[stream], compression=compression, **options
            )
            if path.name == "33003-a.svs" and stream.endswith("rgb"):
                with pytest.raises(UserError, match="RGB color space, but its tags say YCbCr"):
                    open_slide(path)
            else:
                assert_reads_color_pixels(path)


@pytest.mark.parametrize("stream", TILE_ENCODERS)
def test_dicom_colors_follow_the_stream_and_not_the_tags(tmp_path, stream):
    ycbcr_photometric = "YBR_FULL_422" if stream.startswith("jpeg") else "YBR_ICT"
    for photometric in ("RGB", ycbcr_photometric):
        path = write_dicom(
            tmp_path, "a", COLOR_PIXELS, encode=TILE_ENCODERS[stream], photometric=photometric
        )
        if (stream, photometric) == ("jpeg rgb", "YBR_FULL_422"):
            with pytest.raises(UserError, match=r"RGB color space, .* is YBR_FULL_422"):
                open_slide(path)
        elif (stream, photometric) != ("jpeg unmarked rgb", "YBR_FULL_422"):
            assert_reads_color_pixels(path)


def test_each_dicom_level_has_its_own_color_space(tmp_path):
    path = write_dicom(tmp_path, "a", PIXELS, downsamples=(1,), encode=encode_unmarked_rgb_jpeg)
    write_dicom(tmp_path, "a", PIXELS, downsamples=(2,), encode=encode_jpeg)
    reader = open_slide(path)
    for level, pixels in enumerate([PIXELS, PIXELS[::2, ::2]]):
        actual = np.asarray(reader.read_region(BoundingBox(0, 0, 256, 256), level), int)
        assert np.abs(actual - pixels[:256, :256]).mean() < MAX_MEAN_COLOR_ERROR


def test_color_space_of_real_tissue_is_never_misclassified(real_data):
    for path in sorted((real_data / "kather").rglob("*.*"))[::20]:
        pixels = decode_image(path)
        assert classify_color_samples(pixels) != ColorSpace.YCBCR
        assert classify_color_samples(convert_to_ycbcr(pixels)) != ColorSpace.RGB


@settings(max_examples=15)
@given(width=st.integers(40, 400), height=st.integers(40, 300), is_padded=st.booleans())
def test_dicom_level_is_read_exactly_at_any_padding(tmp_path_factory, width, height, is_padded):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    directory = tmp_path_factory.mktemp("dicom")
    path = write_dicom(directory, "a", pixels, downsamples=(1, 2, 8), is_padded=is_padded)
    reader = open_slide(path)
    assert reader.level_downsamples == (1, 2, 8)
    for level, downsample in enumerate((1, 2, 8)):
        expected = pixels[::downsample, ::downsample][1:, 3:]
        actual = reader.read_region(BoundingBox(3, 1, *expected.shape[1::-1]), level)
        np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("mpp", [0.25, 5, 0.5005], ids=["copied", "implausible", "rounded"])
def test_wrong_pixel_spacing_does_not_change_the_downsample(tmp_path, mpp):
    path = write_dicom(tmp_path, "a", PIXELS, downsamples=(1,))
    write_dicom(tmp_path, "a", PIXELS, mpp=mpp, downsamples=(2,))
    assert open_slide(path).level_downsamples == (1, 2)


def write_tiff_with_trailing_directory(path):
    Image.fromarray(COLOR_PIXELS).save(path, "TIFF", compression="tiff_lzw")


COMPLETE_FILE_WRITERS = {
    "a.svs": lambda path: write_pyramidal_tiff(path, COLOR_PIXELS, **APERIO_OPTIONS),
    "a.btf": lambda path: write_pyramidal_tiff(path, COLOR_PIXELS),
    "a.ome.tif": lambda path: write_ome_tiff(path, COLOR_PIXELS, compression="zlib"),
    "trailing.tif": write_tiff_with_trailing_directory,
    "raw-1.dcm": lambda path: write_dicom(path.parent, "raw", COLOR_PIXELS),
    **{
        f"{table}-1.dcm": lambda path, table=table: write_dicom(
            path.parent, str(table), COLOR_PIXELS, encode=encode_jpeg, offset_table=table
        )
        for table in ("basic", "extended", None)
    },
}


@pytest.mark.parametrize("file_name", COMPLETE_FILE_WRITERS)
def test_file_truncated_anywhere_is_reported_as_ending_early(tmp_path, file_name):
    path = tmp_path / file_name
    COMPLETE_FILE_WRITERS[file_name](path)
    assert_reads_color_pixels(path)
    content = path.read_bytes()
    signature_end = 132 if path.suffix == ".dcm" else 4
    log_sizes = np.geomspace(signature_end, len(content) - 1, 25).astype(int)
    for size in [*log_sizes, *np.random.default_rng(0).integers(signature_end, len(content), 15)]:
        path.write_bytes(content[:size])
        with pytest.raises(UserError, match=f"ends early: it has {size:,} bytes"):
            open_slide(path)


@pytest.mark.parametrize("file_name", ["a.png", "a.jpg"])
def test_truncated_image_is_reported_as_ending_early(tmp_path, file_name):
    path = tmp_path / file_name
    Image.fromarray(PIXELS).save(path)
    path.write_bytes(path.read_bytes()[:5000])
    with pytest.raises(UserError, match="ends early"):
        open_slide(path)


def test_truncated_dicom_level_is_named(tmp_path):
    path = write_dicom(tmp_path, "a", PIXELS)
    level_path = tmp_path / "a-2.dcm"
    level_path.write_bytes(level_path.read_bytes()[:5000])
    with pytest.raises(UserError, match=r"a-2\.dcm: the file ends early"):
        open_slide(path)
