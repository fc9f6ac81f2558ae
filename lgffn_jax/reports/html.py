"""Renders self-contained HTML pages, with embedded images and autoescaping of user text."""

import base64
import html
import io
from pathlib import Path
from typing import Any

import jinja2
from PIL import Image

from lgffn_jax.imaging.decoding import RgbImage
from lgffn_jax.system.atomic_io import write_bytes

PATCH_THUMBNAIL_SIZE = 192
JPEG_QUALITY = 90

_JINJA_ENVIRONMENT = jinja2.Environment(
    loader=jinja2.PackageLoader("lgffn_jax.reports"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)


def write_html_page(path: Path, template_name: str, **context: Any) -> str:
    """Renders a template with the variables in `context`, writes it to `path` and returns it."""
    page_html = _JINJA_ENVIRONMENT.get_template(template_name).render(context)
    encoded_page = page_html.encode(errors="backslashreplace")
    write_bytes(path, encoded_page)
    return encoded_page.decode()


def wrap_in_iframe(page_html: str) -> str:
    """Wraps a page in an iframe, which isolates its styles from a notebook's in both directions."""
    escaped_html = html.escape(page_html)
    return f'<iframe srcdoc="{escaped_html}" style="width:100%;height:45rem;border:0"></iframe>'


def encode_data_uri(image_bytes: bytes, image_format: str = "png") -> str:
    """Encodes the contents of an image file as a base64 data URI."""
    return f"data:image/{image_format};base64,{base64.b64encode(image_bytes).decode()}"


def encode_thumbnail_uri(patch: RgbImage) -> str:
    """Encodes `patch` as a JPEG data URI, downscaled to at most `PATCH_THUMBNAIL_SIZE` pixels."""
    image = Image.fromarray(patch)
    image.thumbnail((PATCH_THUMBNAIL_SIZE, PATCH_THUMBNAIL_SIZE))
    return encode_jpeg_uri(image)


def encode_jpeg_uri(image: Image.Image) -> str:
    """Encodes `image` as a JPEG data URI."""
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=JPEG_QUALITY)
    return encode_data_uri(buffer.getvalue(), "jpeg")
