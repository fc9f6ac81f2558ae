"""Generates synthetic slides, and writes them as tiled TIFFs, as scanners do."""

import numpy as np
import tifffile
from PIL import Image

from tests.support.images import make_patch

BACKGROUND_COLOR = (243, 243, 241)
MARKER_COLOR = (45, 20, 95)
TIFF_TILE_SIZE = 64
LEICA_XML_TEMPLATE = """<?xml version="1.0"?>
<scn xmlns="http://www.leica-microsystems.com/scn/2010/10/01">
<collection name="c" sizeX="{slide[0]}" sizeY="{slide[1]}"><barcode></barcode>
<image name="i"><creationDate>2020-01-01T00:00:00Z</creationDate><device model="m" version="1"/>
<pixels sizeX="{size[0]}" sizeY="{size[1]}">
<dimension sizeX="{size[0]}" sizeY="{size[1]}" r="0" ifd="0"/></pixels>
<view sizeX="{view[0]}" sizeY="{view[1]}" offsetX="{offset[0]}" offsetY="{offset[1]}"/>
<scanSettings><objectiveSettings><objective>20</objective></objectiveSettings>
<illuminationSettings><numericalAperture>0.4</numericalAperture>
<illuminationSource>brightfield</illuminationSource></illuminationSettings></scanSettings>
</image></collection></scn>"""
"""`size` is in pixels, and `slide`, `view` and `offset` are in nanometers."""


def make_slide_image(width=640, height=512, tissue_box=(128, 96, 384, 320)):
    """Returns a background image with tissue in `tissue_box`, a (left, top, right, bottom)."""
    pixels = np.full((height, width, 3), BACKGROUND_COLOR, np.uint8)
    left, top, right, bottom = tissue_box
    texture = np.tile(make_patch(0, 150), (height // 150 + 1, width // 150 + 1, 1))
    pixels[top:bottom, left:right] = texture[top:bottom, left:right]
    return pixels


BLANK_SLIDE_IMAGE = make_slide_image(tissue_box=(0, 0, 0, 0))


def write_pyramidal_tiff(path, pixels, mpp=0.5, downsamples=(1, 4), **tiff_options):
    """Writes a tiled TIFF with a level per downsample. `mpp=None` omits the resolution."""
    path.parent.mkdir(parents=True, exist_ok=True)
    resolution_tags = {}
    if mpp:
        resolution_tags = {"resolution": (1e4 / mpp,) * 2, "resolutionunit": "CENTIMETER"}
    with tifffile.TiffWriter(path) as writer:
        for downsample in downsamples:
            size = [round(length / downsample) for length in pixels.shape[1::-1]]
            writer.write(
                np.asarray(Image.fromarray(pixels).resize(size, Image.Resampling.BOX)),
                tile=(TIFF_TILE_SIZE, TIFF_TILE_SIZE),
                photometric="rgb",
                compression="zlib",
                subfiletype=int(downsample > 1),
                metadata=None,
                **resolution_tags | tiff_options,
            )
    return path


def write_offset_slide(path, pixels, offset, slide_size, mpp=0.5):
    """Writes a Leica slide, which like MIRAX has a scanned region in a larger, transparent canvas.

    `pixels` lie at the (x, y) `offset` in a canvas of `slide_size`. Both are in pixels.
    """

    def convert_to_nanometers(lengths):
        return [round(1000 * mpp * length) for length in lengths]

    size = pixels.shape[1::-1]
    description = LEICA_XML_TEMPLATE.format(
        size=size,
        slide=convert_to_nanometers(slide_size),
        view=convert_to_nanometers(size),
        offset=convert_to_nanometers(offset),
    )
    return write_pyramidal_tiff(path, pixels, mpp, downsamples=(1,), description=description)


def corrupt_tile(path, x, y, level=0):
    """Overwrites the compressed data of the TIFF tile that contains pixel (x, y) of `level`."""
    with tifffile.TiffFile(path) as tiff_file:
        page = tiff_file.pages[level]
        tile_index = y // TIFF_TILE_SIZE * page.chunked[1] + x // TIFF_TILE_SIZE
        byte_offset = page.dataoffsets[tile_index]
        byte_count = page.databytecounts[tile_index]
    with path.open("r+b") as file:
        file.seek(byte_offset)
        file.write(b"\xff" * byte_count)
