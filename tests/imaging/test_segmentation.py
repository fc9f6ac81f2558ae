"""Tests the segmentation of background, tissue and ink. With -s, it prints results on real data."""

import time
import tracemalloc

import cv2
import numpy as np
import openslide
import pytest
from PIL import Image

from lgffn_jax.imaging.blank_detection import is_blank
from lgffn_jax.imaging.morphology import dilate_mask, downsample_image
from lgffn_jax.imaging.segmentation import segment_tissue_and_ink
from tests.support.images import make_patch
from tests.support.synthetic_slides import BACKGROUND_COLOR, BLANK_SLIDE_IMAGE, make_slide_image

BACKGROUND_TINTS = {
    "pinkish": (236, 224, 238),
    "warm": (165, 155, 140),
    "gray": (185, 185, 185),
    "cream": (240, 230, 205),
}
INK_COLORS = {
    "green": (40, 150, 120),
    "blue": (30, 60, 180),
    "red": (205, 35, 55),
    "black": (25, 22, 20),
}
HEMATOXYLIN_EOSIN_MATRIX = (0.6, 0.72, 0.33), (0.12, 0.83, 0.54)
"""The optical density vectors of the real slide's two stains."""
SPECIAL_STAIN_MATRICES = {
    "blue trichrome": ((0.15, 0.8, 0.55), (0.8, 0.55, 0.2)),
    "green trichrome": ((0.4, 0.75, 0.5), (0.8, 0.3, 0.45)),
    "Alcian blue": ((0.2, 0.85, 0.48), (0.87, 0.46, 0.16)),
    "PAS": ((0.65, 0.7, 0.29), (0.18, 0.97, 0.15)),
    "silver": ((0.58, 0.58, 0.58), (0.5, 0.57, 0.62)),
    "DAB": ((0.65, 0.7, 0.29), (0.27, 0.57, 0.78)),
}
"""The optical density vectors that `replace_stains` substitutes for hematoxylin's and eosin's."""
TISSUE_MASK = np.zeros((512, 640), bool)
"""The ground truth for `make_slide_image()`."""
TISSUE_MASK[96:320, 128:384] = True
THUMBNAIL_MPP = 1.45


def round_to_uint8(values):
    return np.clip(values, 0, 255).round().astype(np.uint8)


def fade_stain(pixels):
    """Reduces the optical density to a tenth."""
    return round_to_uint8(BACKGROUND_COLOR * (np.maximum(pixels, 1) / BACKGROUND_COLOR) ** 0.1)


def replace_stains(pixels, stain_matrix):
    optical_density = np.log(np.divide(BACKGROUND_COLOR, np.maximum(pixels, 1)))
    concentrations = (optical_density @ np.linalg.pinv(HEMATOXYLIN_EOSIN_MATRIX)).clip(0)
    return round_to_uint8(BACKGROUND_COLOR * np.exp(-concentrations @ stain_matrix))


def make_tinted_variants(pixels, tint):
    """Returns `pixels` with tinted illumination, a tinted background, and that padded in white."""
    is_background = (pixels.min(-1) > 225) & (np.ptp(pixels, axis=-1) < 10)
    with_tinted_illumination = round_to_uint8(pixels / 255 * tint)
    with_tinted_background = round_to_uint8(np.where(is_background[..., None], tint, pixels))
    with_white_border = pad_with_background(with_tinted_background, 150, gray_level=255)
    return with_tinted_illumination, with_tinted_background, with_white_border


def pad_with_background(pixels, margin, gray_level=243):
    return np.pad(pixels, [(margin, margin)] * 2 + [(0, 0)], constant_values=gray_level)


def draw_ink(pixels, color_name, vertices, width=18, blur_sigma=1.5):
    """Returns `pixels` with a pen stroke, and the stroke's mask.

    `vertices` are (x, y) fractions of the image's width and height.
    """
    stroke = np.zeros(pixels.shape[:2], np.uint8)
    cv2.polylines(stroke, [np.int32(np.multiply(vertices, stroke.shape[::-1]))], False, 1, width)
    thickness = cv2.GaussianBlur(stroke.astype(np.float32), (0, 0), blur_sigma)[..., None]
    transmittance = np.divide(INK_COLORS[color_name], BACKGROUND_COLOR) ** thickness
    return round_to_uint8(pixels * transmittance), stroke > 0


def make_field_with_nuclei(seed, mpp):
    """Returns 600 px of pink stroma with smooth blue nuclei, scattered and in glands of 120 µm."""
    rng = np.random.default_rng(seed)
    pixels = round_to_uint8(rng.normal((225, 160, 200), 3, (600, 600, 3)))
    field_microns = 600 * mpp
    angles = np.linspace(0, 2 * np.pi, 40)
    ring_offsets = 60 * np.stack([np.cos(angles), np.sin(angles)], 1)
    gland_centers = rng.uniform(0, field_microns, (int(field_microns / 200) + 1, 1, 2))
    scattered_centers = rng.uniform(0, field_microns, (int((field_microns / 30) ** 2), 2))
    color = rng.integers((30, 35, 130), (60, 60, 170)).tolist()
    for center in np.vstack([*(gland_centers + ring_offsets), scattered_centers]):
        cv2.circle(pixels, np.int32(center / mpp), round(rng.uniform(4, 8) / mpp), color, -1)
    return pixels


def compute_iou(actual_mask, expected_mask):
    return (actual_mask & expected_mask).sum() / (actual_mask | expected_mask).sum()


@pytest.mark.parametrize("mpp", [0.5, 3, 10])
def test_tissue_mask_matches_ground_truth_for_normal_and_faded_stain(mpp):
    normal_segmentation = segment_tissue_and_ink(make_slide_image(), mpp)
    faded_segmentation = segment_tissue_and_ink(fade_stain(make_slide_image()), mpp)
    assert compute_iou(normal_segmentation.tissue_mask, TISSUE_MASK) > 0.98
    assert compute_iou(faded_segmentation.tissue_mask, TISSUE_MASK) > 0.9
    assert not normal_segmentation.notes
    assert "faded" in faded_segmentation.notes[0]


@pytest.mark.parametrize("tint", BACKGROUND_TINTS.values(), ids=BACKGROUND_TINTS)
def test_tinted_background_is_not_tissue(tint):
    for pixels in make_tinted_variants(make_slide_image(), tint):
        tissue_area = segment_tissue_and_ink(pixels, 10).tissue_mask.sum()
        assert tissue_area == pytest.approx(TISSUE_MASK.sum(), rel=0.1)


@pytest.mark.parametrize("noise_std", [0, 2, 6])
@pytest.mark.parametrize("tint", [BACKGROUND_COLOR, *BACKGROUND_TINTS.values()])
def test_blank_slide_with_vignetting_and_dust_has_no_tissue(tint, noise_std):
    rng = np.random.default_rng(noise_std)
    y_grid, x_grid = np.mgrid[-1:1:512j, -1:1:640j]
    vignetting = 1 - 0.12 * (y_grid**2 + x_grid**2)[..., None]
    pixels = round_to_uint8(tint * vignetting + rng.normal(0, noise_std, (512, 640, 3)))
    dust_spots = rng.integers((0, 0, 1, 30), (640, 512, 5, 150), (60, 4))
    for x, y, radius, gray_level in dust_spots.tolist():
        cv2.circle(pixels, (x, y), radius, (gray_level,) * 3, -1)
    pixels[:, :25] = pixels[-15:] = 0
    assert not segment_tissue_and_ink(pixels, 10).tissue_mask.any()


def test_image_without_background_is_all_tissue():
    tissue_image = make_slide_image(tissue_box=(0, 0, 640, 512))
    uniform_pink_image = np.full((50, 50, 3), (240, 220, 235), np.uint8)
    for pixels in tissue_image, fade_stain(tissue_image), uniform_pink_image:
        assert segment_tissue_and_ink(pixels, 2).tissue_mask.mean() > 0.99


def test_membrane_mesh_is_segmented_as_adipose_tissue():
    pixels = np.full((512, 640, 3), BACKGROUND_COLOR, np.uint8)
    pixels[96:320:32, 128:384] = pixels[96:320, 128:384:32] = (215, 180, 205)
    assert compute_iou(segment_tissue_and_ink(pixels, 2).tissue_mask, TISSUE_MASK) > 0.75


@pytest.mark.parametrize("color_name", INK_COLORS)
def test_ink_is_detected_over_background_and_tissue(color_name):
    crossing_vertices = [(0.05, 0.3), (0.5, 0.45), (0.9, 0.8)]
    interior_vertices = [(0.25, 0.25), (0.55, 0.55)]
    for vertices in crossing_vertices, interior_vertices:
        pixels, stroke_mask = draw_ink(make_slide_image(), color_name, vertices)
        segmentation = segment_tissue_and_ink(pixels, 10)
        assert segmentation.ink_mask[stroke_mask].mean() > 0.98
        assert segmentation.tissue_mask[TISSUE_MASK & ~dilate_mask(stroke_mask, 8)].mean() > 0.99
    blank_image = make_slide_image(tissue_box=(0, 0, 0, 0))
    ink_only_image, _ = draw_ink(blank_image, color_name, crossing_vertices)
    segmentation = segment_tissue_and_ink(ink_only_image, 10)
    assert segmentation.ink_mask.any()
    assert not segmentation.tissue_mask.any()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("mpp", [0.25, 0.5, 1, 2])
def test_smooth_blue_nuclei_and_glands_are_not_ink(mpp, seed):
    segmentation = segment_tissue_and_ink(make_field_with_nuclei(seed, mpp), mpp)
    assert not segmentation.ink_mask.any()
    assert segmentation.tissue_mask.mean() > 0.99


@pytest.mark.parametrize("color_name", INK_COLORS)
def test_same_pixels_are_ink_only_at_physical_size_of_pen_stroke(color_name):
    pixels, stroke_mask = draw_ink(make_slide_image(), color_name, [(0.25, 0.25), (0.55, 0.55)])
    assert segment_tissue_and_ink(pixels, 20).ink_mask[stroke_mask].mean() > 0.98
    assert not segment_tissue_and_ink(pixels, 1).ink_mask.any()


@pytest.mark.parametrize("color_name", INK_COLORS)
@pytest.mark.parametrize(
    "vertices", [[(0, 0.3), (1, 0.7)], [(0, 0), (1, 0)]], ids=["across_image", "along_edge"]
)
def test_blurred_fringe_of_stroke_on_background_is_not_tissue(color_name, vertices):
    pixels, _ = draw_ink(BLANK_SLIDE_IMAGE, color_name, vertices, width=100, blur_sigma=20)
    noisy_pixels = round_to_uint8(np.random.default_rng(0).normal(pixels, 1))
    assert not segment_tissue_and_ink(noisy_pixels, 4).tissue_mask.any()


@pytest.mark.parametrize("color_name", INK_COLORS)
def test_tissue_under_ink_stays_tissue_without_detect_ink(color_name):
    pixels, _ = draw_ink(make_slide_image(), color_name, [(0.4, 0), (0.4, 1)], width=40)
    segmentation = segment_tissue_and_ink(pixels, 10, detect_ink=False)
    assert not segmentation.ink_mask.any()
    assert segmentation.tissue_mask[TISSUE_MASK].mean() > 0.99


@pytest.mark.parametrize("font_scale", [1, 2.5])
def test_handwritten_case_number_does_not_change_tissue_mask(font_scale):
    pixels = make_slide_image()
    font = cv2.FONT_HERSHEY_SIMPLEX
    cv2.putText(pixels, "S24-1038", (60, 450), font, font_scale, INK_COLORS["blue"], 3)
    segmentation = segment_tissue_and_ink(pixels, 10)
    assert segmentation.ink_mask.any()
    expected_mask = segment_tissue_and_ink(make_slide_image(), 10).tissue_mask
    np.testing.assert_array_equal(segmentation.tissue_mask, expected_mask)


@pytest.mark.parametrize(
    "color", [(185, 40, 55), (45, 20, 95), (110, 65, 35)], ids=["blood", "hematoxylin", "dab"]
)
def test_uniformly_stained_region_is_tissue_and_not_ink(color):
    pixels = cv2.circle(make_slide_image(), (250, 200), 50, color, -1)
    segmentation = segment_tissue_and_ink(pixels, 10)
    assert not segmentation.ink_mask.any()
    assert segmentation.tissue_mask[TISSUE_MASK].all()


@pytest.mark.parametrize("seed", range(12))
def test_masks_are_disjoint_and_within_scanned_mask_at_any_image_size(seed):
    rng = np.random.default_rng(seed)
    height, width = rng.choice([1, 2, 7, 60, 300, 512], 2)
    slide_image = make_slide_image(tissue_box=(0, 0, 320, 512))
    inked_image, _ = draw_ink(slide_image, "green", rng.random((4, 2)))
    pixels = inked_image[:height, :width]
    scanned_mask = np.ones((height, width), bool)
    scanned_mask[: rng.integers(height + 1), : rng.integers(width + 1)] = False
    original_pixels = pixels.copy()
    tissue_mask, ink_mask, _ = segment_tissue_and_ink(pixels, rng.uniform(0.25, 40), scanned_mask)
    assert tissue_mask.shape == ink_mask.shape == scanned_mask.shape
    assert not (tissue_mask & ink_mask).any()
    assert not ((tissue_mask | ink_mask) & ~scanned_mask).any()
    np.testing.assert_array_equal(pixels, original_pixels)


def test_peak_memory_is_bounded_at_maximum_thumbnail_size():
    inked_image, _ = draw_ink(make_slide_image(), "green", [(0.05, 0.3), (0.9, 0.8)], width=40)
    pixels = np.tile(inked_image, (8, 7, 1))[:, :4096]
    tracemalloc.start()
    start_time = time.process_time()
    segmentation = segment_tissue_and_ink(pixels, 10, np.ones(pixels.shape[:2], bool))
    cpu_seconds = time.process_time() - start_time
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    print(f"\n4,096 px: {cpu_seconds:.1f} s of CPU, {peak_bytes / 1e6:.0f} MB")
    assert segmentation.ink_mask.any()
    assert peak_bytes < 350e6


@pytest.mark.parametrize("tint", [BACKGROUND_COLOR, (255, 255, 255), *BACKGROUND_TINTS.values()])
def test_patch_is_blank_above_90_percent_background(tint):
    pixels = round_to_uint8(np.random.default_rng(0).normal(tint, 2, (160, 160, 3)))
    for tissue_row_count in 0, 8, 32, 160:
        pixels[:tissue_row_count] = make_patch(0, 160)[:tissue_row_count]
        assert is_blank(pixels) == (tissue_row_count < 16)


def test_faded_and_black_patches_are_not_blank():
    assert not is_blank(fade_stain(make_patch(0, 160)))
    assert not is_blank(np.zeros((1, 5, 3), np.uint8))


def read_image(path):
    return np.array(Image.open(path).convert("RGB"))


def build_mosaic(paths, grid_size):
    """Returns a square grid of rotated patches, drawn at random from at most 400 of `paths`."""
    sampled_paths = np.random.default_rng(0).permutation(sorted(paths))[:400]
    patches = [read_image(path) for path in sampled_paths]
    index_grid = np.random.default_rng(0).integers(len(patches), size=(grid_size, grid_size))
    rows = [
        np.hstack([np.rot90(patches[index], column) for column, index in enumerate(indices)])
        for indices in index_grid
    ]
    return np.vstack(rows)


@pytest.fixture
def real_thumbnail(real_data):
    """A real slide of skin at 1,024 px, which is `THUMBNAIL_MPP` µm per pixel."""
    with openslide.OpenSlide(real_data / "slides/CMU-1-Small-Region.svs") as slide:
        return np.array(slide.get_thumbnail((1024, 1024)))


@pytest.mark.parametrize(
    ("color_name", "min_recall"), [("green", 0.9), ("black", 0.9), ("red", 0.7)]
)
def test_real_ink_is_detected_at_any_scale(real_data, color_name, min_recall):
    """The images have no resolution metadata, so this tries the plausible values of mpp."""
    pixels = read_image(real_data / f"pen/pen_{color_name}.png")
    true_mask = read_image(real_data / f"pen/pen_{color_name}_mask.png")[..., 0]
    recalls = []
    for max_size, mpp in (600, 45), (1024, 8), (1024, 25), (2048, 12):
        size = [round(length * max_size / max(true_mask.shape)) for length in true_mask.shape[::-1]]
        resized_image = np.array(Image.fromarray(pixels).resize(size))
        resized_mask = np.array(Image.fromarray(true_mask).resize(size)) > 127
        recalls.append(segment_tissue_and_ink(resized_image, mpp).ink_mask[resized_mask].mean())
    print(f"\n{color_name} ink recall: {min(recalls):.1%} to {max(recalls):.1%}")
    assert min(recalls) >= min_recall


def test_fringe_of_real_black_stroke_is_not_tissue(real_data):
    pixels = read_image(real_data / "pen/pen_black.png")
    for mpp in 1, 4:
        assert not segment_tissue_and_ink(pixels, mpp).tissue_mask.any()


@pytest.mark.parametrize("mpp", [0.25, 0.5, 1])
def test_real_fields_with_dark_nuclei_are_tissue_and_not_ink(real_data, mpp):
    paths = sorted(real_data.glob("fields/*.jpg"))
    segmentations = [segment_tissue_and_ink(read_image(path), mpp) for path in paths]
    max_ink_fraction = max(segmentation.ink_mask.mean() for segmentation in segmentations)
    min_tissue_fraction = min(segmentation.tissue_mask.mean() for segmentation in segmentations)
    print(
        f"\nfields: at most {max_ink_fraction:.2%} ink, at least {min_tissue_fraction:.0%} tissue"
    )
    assert max_ink_fraction < 0.002
    assert min_tissue_fraction > 0.5


def test_real_tissue_area_is_stable_under_fading_tints_and_special_stains(real_thumbnail):
    expected_area = segment_tissue_and_ink(real_thumbnail, THUMBNAIL_MPP).tissue_mask.sum()
    variants = {"clean": [real_thumbnail], "faded": [fade_stain(real_thumbnail)]}
    for name, tint in BACKGROUND_TINTS.items():
        variants[name] = make_tinted_variants(real_thumbnail, tint)
    for name, stain_matrix in SPECIAL_STAIN_MATRICES.items():
        variants[name] = [replace_stains(real_thumbnail, stain_matrix)]
    for name, images in variants.items():
        for pixels in images:
            segmentation = segment_tissue_and_ink(pixels, THUMBNAIL_MPP)
            tissue_ratio = segmentation.tissue_mask.sum() / expected_area
            ink_ratio = segmentation.ink_mask.sum() / expected_area
            print(f"{name}: {tissue_ratio:.1%} of the tissue, {ink_ratio:.2%} ink")
            assert tissue_ratio == pytest.approx(1, rel=0.1)
            assert ink_ratio < 0.01


@pytest.mark.parametrize("color_name", INK_COLORS)
@pytest.mark.parametrize("width", [70, 150])
def test_synthetic_ink_is_detected_on_real_slide(real_thumbnail, color_name, width):
    vertices = [(0.05, 0.75), (0.5, 0.6), (0.95, 0.65)]
    pixels, stroke_mask = draw_ink(real_thumbnail, color_name, vertices, width)
    ink_mask = segment_tissue_and_ink(pixels, THUMBNAIL_MPP).ink_mask
    assert ink_mask[stroke_mask].mean() > 0.9
    assert (ink_mask & ~dilate_mask(stroke_mask, 10)).mean() < 0.01


@pytest.mark.parametrize("mpp", [4, 10, 24])
def test_mosaic_of_real_fields_is_not_ink_at_slide_scale(real_data, mpp):
    fields = [downsample_image(read_image(path), mpp / 0.5) for path in real_data.glob("fields/*")]
    for field in fields:
        pixels = pad_with_background(np.tile(field, (mpp // 2, mpp // 2, 1)), 40)
        assert not segment_tissue_and_ink(pixels, mpp).ink_mask.any()


@pytest.mark.parametrize(("pattern", "mpp"), [("pcam/test/*/*", 0.97), ("kather/*/*", 0.495)])
def test_real_patches_are_not_ink(real_data, pattern, mpp):
    paths = sorted(real_data.glob(pattern))
    sampled_paths = paths[:: len(paths) // 115]
    patch_ink_fraction = np.mean(
        [segment_tissue_and_ink(read_image(path), mpp).ink_mask.mean() for path in sampled_paths]
    )
    mosaic = build_mosaic(paths, 20)
    mosaic_ink_fractions = []
    for downsample in (3, 10):
        pixels = pad_with_background(downsample_image(mosaic, downsample), 40)
        ink_mask = segment_tissue_and_ink(pixels, mpp * downsample).ink_mask
        mosaic_ink_fractions.append(ink_mask[40:-40, 40:-40].mean())
    print(
        f"\n{pattern}: {patch_ink_fraction:.2%} ink in single patches, "
        f"at most {max(mosaic_ink_fractions):.2%} in mosaics"
    )
    assert max(patch_ink_fraction, *mosaic_ink_fractions) < 0.01


@pytest.mark.parametrize("downsample", [3, 20])
def test_mosaic_of_real_adipose_patches_is_tissue(real_data, downsample):
    mosaic = build_mosaic(real_data.glob("kather/07_ADIPOSE/*"), 20)
    pixels = pad_with_background(downsample_image(mosaic, downsample), 80)
    mpp = 0.495 * downsample
    tissue_fraction = segment_tissue_and_ink(pixels, mpp).tissue_mask[80:-80, 80:-80].mean()
    print(f"\nadipose tissue at {mpp:.1f} µm per pixel: {tissue_fraction:.1%} tissue")
    assert tissue_fraction > 0.9


def test_real_empty_patches_are_blank_and_solid_tissue_is_not(real_data):
    assert all(is_blank(read_image(path)) for path in real_data.glob("kather/08_EMPTY/*"))
    assert not any(is_blank(read_image(path)) for path in real_data.glob("kather/0[1-6]*/*"))
