"""Writes the minimal files that OpenSlide recognizes as DICOM, VMS, MIRAX and CZI slides."""

import io
import struct

import numpy as np
import pydicom
import tifffile
from PIL import Image
from pydicom.encaps import encapsulate, encapsulate_extended
from pydicom.uid import (
    JPEG2000,
    ExplicitVRLittleEndian,
    JPEGBaseline8Bit,
    VLWholeSlideMicroscopyImageStorage,
    generate_uid,
)

from tests.support.images import save_image

TILE_SIZE = 64


def _split_into_tiles(pixels):
    height, width = pixels.shape[:2]
    return [
        pixels[y : y + TILE_SIZE, x : x + TILE_SIZE]
        for y in range(0, height, TILE_SIZE)
        for x in range(0, width, TILE_SIZE)
    ]


def _format_ini(sections):
    return "".join(
        f"[{name}]\n" + "".join(f"{key}={value}\n" for key, value in options.items())
        for name, options in sections.items()
    )


def write_dicom(
    directory,
    name,
    pixels,
    mpp=0.5,
    downsamples=(1, 2),
    suffix=".dcm",
    is_padded=False,
    encode=None,
    photometric="RGB",
    offset_table="basic",
):
    """Writes a DICOM series with a file for each level, and returns the path of level 0.

    `is_padded` extends each level's declared size to whole frames. `encode` compresses a frame as
    JPEG or JPEG 2000, and `offset_table` is then "basic", "extended" or None.
    """
    directory.mkdir(parents=True, exist_ok=True)
    for downsample in downsamples:
        level_pixels = pixels[::downsample, ::downsample]
        padding = [(0, -length % TILE_SIZE) for length in level_pixels.shape[:2]]
        padded_pixels = np.pad(level_pixels, [*padding, (0, 0)], "edge")
        if is_padded:
            level_pixels = padded_pixels
        pixel_measures = pydicom.Dataset()
        pixel_measures.PixelSpacing = [mpp * downsample / 1000] * 2
        functional_groups = pydicom.Dataset()
        functional_groups.PixelMeasuresSequence = [pixel_measures]
        dataset = pydicom.Dataset()
        dataset.file_meta = pydicom.dataset.FileMetaDataset()
        dataset.file_meta.TransferSyntaxUID = ExplicitVRLittleEndian
        dataset.update(
            {
                "SOPClassUID": VLWholeSlideMicroscopyImageStorage,
                "SOPInstanceUID": generate_uid(entropy_srcs=[name, str(downsample)]),
                "SeriesInstanceUID": generate_uid(entropy_srcs=[name]),
                "ImageType": ["ORIGINAL", "PRIMARY", "VOLUME", "NONE"],
                "DimensionOrganizationType": "TILED_FULL",
                "SharedFunctionalGroupsSequence": [functional_groups],
                "TotalPixelMatrixRows": level_pixels.shape[0],
                "TotalPixelMatrixColumns": level_pixels.shape[1],
                "TotalPixelMatrixFocalPlanes": 1,
            }
        )
        frames = np.stack(_split_into_tiles(padded_pixels))
        dataset.set_pixel_data(frames, "RGB", 8, generate_instance_uid=False)
        dataset.PhotometricInterpretation = photometric
        if encode:
            _encapsulate_frames(dataset, list(map(encode, frames)), offset_table)
        dataset.save_as(directory / f"{name}-{downsample}{suffix}", enforce_file_format=True)
    return directory / f"{name}-1{suffix}"


def _encapsulate_frames(dataset, frames, offset_table):
    is_jpeg = frames[0].startswith(b"\xff\xd8")
    dataset.file_meta.TransferSyntaxUID = JPEGBaseline8Bit if is_jpeg else JPEG2000
    if offset_table == "extended":
        dataset.PixelData, dataset.ExtendedOffsetTable, dataset.ExtendedOffsetTableLengths = (
            encapsulate_extended(frames)
        )
    else:
        dataset.PixelData = encapsulate(frames, has_bot=offset_table == "basic")


def write_encoded_tiff(path, pixels, encode, mpp=0.5, **tiff_options):
    """Writes a TIFF of the tiles that `encode` returns, whatever `tiff_options` say about them."""
    options = {"photometric": "rgb", "subsampling": (1, 1), "metadata": None} | tiff_options
    tifffile.imwrite(
        path,
        map(encode, _split_into_tiles(pixels)),
        shape=pixels.shape,
        dtype=np.uint8,
        tile=(TILE_SIZE, TILE_SIZE),
        resolution=(1e4 / mpp,) * 2,
        resolutionunit="CENTIMETER",
        **options,
    )
    # tifffile tags RGB as YCbCr if the compression is JPEG.
    with tifffile.TiffFile(path, mode="r+") as tiff_file:
        tag = tiff_file.pages.first.tags["PhotometricInterpretation"]
        tag.overwrite(tifffile.PHOTOMETRIC[options["photometric"].upper()])
    return path


def write_vms(path, pixels, mpp=0.5):
    """Writes a Hamamatsu VMS slide: an INI file at `path`, and three JPEG files next to it."""
    images = {"ImageFile": pixels, "MapFile": pixels[::8, ::8], "MacroImage": pixels[::4, ::4]}
    height, width = pixels.shape[:2]
    options = {
        "NoLayers": 1,
        "NoJpegColumns": 1,
        "NoJpegRows": 1,
        "PhysicalHeight": int(1000 * mpp * height),
        "PhysicalWidth": int(1000 * mpp * width),
    }
    for key, image in images.items():
        image_path = path.with_name(f"{path.stem}-{key}.jpg")
        save_image(image_path, image, quality=95, subsampling=0, restart_marker_rows=1)
        options[key] = image_path.name
    path.write_text(_format_ini({"Virtual Microscope Specimen": options}))
    return path


def write_mirax(path, pixels, mpp=0.5):
    """Writes a MIRAX slide and its data directory, with the first tile row and column unscanned."""
    save_image(path, pixels[::8, ::8], format="JPEG")
    directory = path.with_suffix("")
    column_count = pixels.shape[1] // TILE_SIZE + 1
    save_image(directory / "preview.png", pixels[::8, ::8])
    tile_data = io.BytesIO()
    tile_entries = []
    for tile_index, tile in enumerate(_split_into_tiles(pixels)):
        row, column = divmod(tile_index, column_count - 1)
        grid_index = (row + 1) * column_count + column + 1
        byte_offset = tile_data.tell()
        Image.fromarray(tile).save(tile_data, "PNG")
        tile_entries += [grid_index, byte_offset, tile_data.tell() - byte_offset, 0]
    (directory / "Data0000.dat").write_bytes(tile_data.getvalue())
    index = [15, 0, 19, 0, 27, len(tile_entries) // 4, 0, *tile_entries]
    (directory / "Index.dat").write_bytes(b"01.02id" + struct.pack(f"<{len(index)}i", *index))
    sections = {
        "GENERAL": {
            "SLIDE_VERSION": "1.9",
            "SLIDE_ID": "id",
            "SLIDE_TYPE": "SLIDE_TYPE_BRIGHTFIELD",
            "IMAGENUMBER_X": column_count,
            "IMAGENUMBER_Y": pixels.shape[0] // TILE_SIZE + 1,
            "OBJECTIVE_MAGNIFICATION": 20,
        },
        "HIERARCHICAL": {
            "INDEXFILE": "Index.dat",
            "HIER_COUNT": 1,
            "HIER_0_NAME": "Slide zoom level",
            "HIER_0_COUNT": 1,
            "HIER_0_VAL_0_SECTION": "LEVEL",
            "NONHIER_COUNT": 1,
            "NONHIER_0_NAME": "Scan data layer",
            "NONHIER_0_COUNT": 1,
            "NONHIER_0_VAL_0": "none",
        },
        "DATAFILE": {"FILE_COUNT": 1, "FILE_0": "Data0000.dat"},
        "LEVEL": {
            **dict.fromkeys(("IMAGE_CONCAT_FACTOR", "OVERLAP_X", "OVERLAP_Y"), 0),
            **dict.fromkeys(("MICROMETER_PER_PIXEL_X", "MICROMETER_PER_PIXEL_Y"), mpp),
            **dict.fromkeys(("DIGITIZER_WIDTH", "DIGITIZER_HEIGHT"), TILE_SIZE),
            "IMAGE_FORMAT": "PNG",
            "IMAGE_FILL_COLOR_BGR": 0xFFFFFF,
        },
    }
    (directory / "Slidedat.ini").write_text(_format_ini(sections))
    return path


def write_czi_header(path):
    """Writes a CZI file that declares one 64 px subblock in JPEG XR, but has no pixel data."""

    def pack_segment(name, body):
        return struct.pack("<16sqq", name, len(body), len(body)) + body

    axes = (b"X", TILE_SIZE), (b"Y", TILE_SIZE), (b"C", 1), (b"S", 1), (b"M", 1)
    entry = struct.pack("<2siqii6xi", b"DV", 3, 0, 0, 4, len(axes))
    entry += b"".join(struct.pack("<4siifi", axis, 0, size, 0, size) for axis, size in axes)
    directory = pack_segment(b"ZISRAWDIRECTORY", struct.pack("<i124x", 1) + entry)
    xml = (
        b"<ImageDocument><Metadata><Information><Image><SizeX>64</SizeX><SizeY>64</SizeY>"
        b"<SizeS>1</SizeS></Image></Information></Metadata></ImageDocument>"
    )
    metadata = pack_segment(b"ZISRAWMETADATA", struct.pack("<i252x", len(xml)) + xml)
    header = struct.pack("<i48xqq444x", 1, 544, 544 + len(directory))
    path.write_bytes(pack_segment(b"ZISRAWFILE", header) + directory + metadata)
    return path
