"""Builds GasHisSDB for TensorFlow Datasets (TFDS), with the images and split that training uses."""

import io
import os
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from PIL import Image

from lgffn_jax.data import tf_setup  # noqa: F401  Must run before TFDS imports TensorFlow.
from lgffn_jax.data.discovery import get_tfds_directory, to_absolute_path
from lgffn_jax.data.manifest import TEST, TRAIN, VAL
from lgffn_jax.data.parallel_read import read_files_or_raise
from lgffn_jax.data.sources.gashissdb import CLASS_COUNTS_BY_SUBSET, CLASSES, read_gashissdb
from lgffn_jax.data.splits import assign_splits
from lgffn_jax.imaging.decoding import UnreadableImageError, decode_image
from lgffn_jax.system.cache import get_file_signature
from lgffn_jax.system.serialization import compute_digest

# isort: split
import tensorflow_datasets as tfds


class GasHisSDB(tfds.core.GeneratorBasedBuilder):
    """Gastric histopathology patches, Normal or Abnormal, split 6:2:2 as in LGFFN-GHI."""

    name = "gashissdb"
    VERSION = tfds.core.Version("1.0.0")
    BUILDER_CONFIGS: ClassVar = [
        tfds.core.BuilderConfig(name=str(subset)) for subset in CLASS_COUNTS_BY_SUBSET
    ]

    def __init__(
        self,
        source: str | os.PathLike[str] | None,
        subset: int = 160,
        split_seed: int = 0,
        data_dir: str | os.PathLike[str] | None = None,
    ) -> None:
        """Locates the images and assigns them to splits.

        Args:
            source: The extracted directory or the RAR archive. None downloads the archive (4 GB).
            subset: The patch size in pixels: 160, 120 or 80.
            split_seed: The seed of the split, as in data.split_seed.
            data_dir: The TFDS data directory. The default is `$TFDS_DATA_DIR`, or else
                `~/tensorflow_datasets`.

        Raises:
            UserError: If `source` lacks the subset, or the download or extraction fails.
        """
        manifest = read_gashissdb(
            None if source is None else to_absolute_path(Path(source)), subset
        )
        self._rows = assign_splits(manifest, split_seed).rows
        self._image_size = manifest.gashissdb_subset
        # TFDS reuses any dataset prepared under the same config name, so the name includes a
        # fingerprint of the files and the split.
        fingerprint = compute_digest(
            [*map(get_file_signature, self._rows["path"]), *self._rows["split"]]
        )
        config = tfds.core.BuilderConfig(name=f"{self._image_size}_{fingerprint[:12]}")
        super().__init__(config=config, data_dir=data_dir or get_tfds_directory())

    def _info(self) -> tfds.core.DatasetInfo:
        """Returns the dataset's features, citation and license."""
        features = {
            "image": tfds.features.Image(
                shape=(self._image_size, self._image_size, 3), encoding_format="png"
            ),
            "label": tfds.features.ClassLabel(names=CLASSES),
            "file_name": tfds.features.Text(),
        }
        return tfds.core.DatasetInfo(
            builder=self,
            description=self.__doc__,
            features=tfds.features.FeaturesDict(features),
            supervised_keys=("image", "label"),
            homepage="https://doi.org/10.6084/m9.figshare.15066147",
            citation="Hu et al. 2022, GasHisSDB, doi:10.6084/m9.figshare.15066147",
            license="CC BY 4.0",
        )

    def download_and_prepare(self, **options: Any) -> None:
        """Writes the dataset to `data_dir`, by default without checking Google Cloud Storage.

        Args:
            **options: The keyword arguments of `tfds.core.DatasetBuilder.download_and_prepare`.

        Raises:
            UserError: If an image is unreadable or doesn't have the subset's size.
        """
        options.setdefault("download_config", tfds.download.DownloadConfig(try_download_gcs=False))
        super().download_and_prepare(**options)

    def _split_generators(self, _: tfds.download.DownloadManager) -> dict[str, Iterator[Any]]:
        """Returns the example generator of each TFDS split."""
        split_by_tfds_name = {"train": TRAIN, "validation": VAL, "test": TEST}
        return {name: self._generate_examples(split) for name, split in split_by_tfds_name.items()}

    def _generate_examples(self, split: str) -> Iterator[tuple[int, dict[str, Any]]]:
        """Yields (manifest row index, example) for each image of `split`."""
        rows = self._rows[self._rows["split"] == split]
        images = read_files_or_raise(self._encode_png, list(rows["path"]), f"Encoding {split}")
        for image, row in zip(images, rows.itertuples(), strict=True):
            yield row.Index, {"image": image, "label": row.label, "file_name": Path(row.path).name}

    def _encode_png(self, path: str) -> bytes:
        """Decodes an image as training does, and encodes its pixels as PNG.

        TFDS can encode arrays itself, but slowly and on one core.
        """
        patch = decode_image(path)
        size = self._image_size
        if patch.shape[:2] != (size, size):
            raise UnreadableImageError(
                path, f"{patch.shape[1]} x {patch.shape[0]} px, but its subset is {size} x {size}"
            )
        buffer = io.BytesIO()
        Image.fromarray(patch).save(buffer, "PNG", compress_type=zlib.Z_HUFFMAN_ONLY)
        return buffer.getvalue()
