"""Encoding label maps as GeoTIFFs with the georeference of their source image."""

import importlib.util
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from eovsam.data.io import tiff
from eovsam.data.io.images import TRANSPOSE_BY_EXIF_ORIENTATION, read_applied_orientation
from eovsam.errors import InputError
from eovsam.export.label_images import compute_pixel_checksum
from eovsam.visualization.colors import build_palette

JP2_GEO_SIGNATURES = (b"\xb1\x4b\xf8\xbd\x08\x3d\x4b\x43", b"gml.data")  # GeoJP2 and GMLJP2
INVERSE_TRANSPOSE_BY_EXIF_ORIENTATION = TRANSPOSE_BY_EXIF_ORIENTATION | {
    6: TRANSPOSE_BY_EXIF_ORIENTATION[8],
    8: TRANSPOSE_BY_EXIF_ORIENTATION[6],
}


def can_write_geotiff() -> bool:
    """Check for the `geo` extra without importing it.

    Returns:
        Whether rasterio is installed.
    """
    return importlib.util.find_spec("rasterio") is not None


def find_world_file(path: Path) -> Path | None:
    """Find the sidecar file that holds an image's affine transform.

    Args:
        path: Image file.

    Returns:
        The path of the world file, such as `a.jgw` or `a.wld` for `a.jpg`, if there is one.
    """
    suffix = path.suffix.lower()
    world_suffixes = (f"{suffix[:2]}{suffix[-1:]}w", f"{suffix}w", ".wld")
    names = (path.stem + s for s in (*world_suffixes, *map(str.upper, world_suffixes)))
    return next((path.with_name(name) for name in names if path.with_name(name).exists()), None)


def may_be_georeferenced(path: Path) -> bool:
    """Look for georeferencing without GDAL, so that ordinary images avoid its slow import.

    Args:
        path: Image file.

    Returns:
        Whether the file has geographic tags, a world file or an `.aux.xml` sidecar.
    """
    if find_world_file(path) or path.with_name(f"{path.name}.aux.xml").exists():
        return True
    with open(path, "rb") as file:
        if path.suffix.lower() == ".jp2":
            header = file.read(1 << 16)
            return any(signature in header for signature in JP2_GEO_SIGNATURES)
        tags = tiff.read_tags(file)
    return tags is not None and tiff.is_georeferenced(tags)


@dataclass(frozen=True)
class Georeference:
    """The mapping from an image's pixels to geographic coordinates.

    Attributes:
        profile: The rasterio arguments `crs`, `transform`, `gcps` and `rpcs`, where present.
        area_or_point: GDAL's AREA_OR_POINT tag: whether coordinates are pixel corners or centers.
        orientation: The EXIF orientation that `read_image` applied.
        no_data: [H, W] mask of no-data pixels, with that orientation applied.
    """

    profile: dict[str, Any]
    area_or_point: str
    orientation: int | None
    no_data: NDArray[np.bool_] | None

    @staticmethod
    def from_file(path: Path, no_data: NDArray[np.bool_] | None) -> Georeference | None:
        """Read an image's georeference with GDAL.

        Args:
            path: Image file.
            no_data: The `info["no_data"]` mask from `read_image`, if any.

        Returns:
            The georeference, or None if the file has no transform, control points or RPCs.
        """
        import rasterio

        with (
            warnings.catch_warnings(
                action="ignore", category=rasterio.errors.NotGeoreferencedWarning
            ),
            rasterio.open(path.absolute()) as dataset,
        ):
            profile = {"rpcs": dataset.rpcs} if dataset.rpcs else {}
            control_points, control_point_crs = dataset.gcps
            if not dataset.transform.is_identity:
                profile |= {"crs": dataset.crs, "transform": dataset.transform}
            elif control_points:
                profile |= {"crs": control_point_crs or rasterio.CRS(), "gcps": control_points}
            area_or_point = dataset.tags().get("AREA_OR_POINT", "Area")
        if not profile:
            return None
        return Georeference(profile, area_or_point, read_applied_orientation(path), no_data)

    def to_stored_coordinates(self, points: NDArray, size: tuple[int, int]) -> NDArray:
        """Undo the EXIF orientation on points.

        Args:
            points: [N, 2] (x, y) pixel coordinates in the oriented image.
            size: The oriented image's (width, height).

        Returns:
            [N, 2] (x, y) coordinates in the stored pixel grid.
        """
        x, y = points.T
        if self.orientation in (2, 3, 6, 7):
            x = size[0] - x
        if self.orientation in (3, 4, 7, 8):
            y = size[1] - y
        return np.column_stack((y, x) if self.orientation in (5, 6, 7, 8) else (x, y))

    def _build_upright_profile(self, size: tuple[int, int]) -> dict[str, Any]:
        """Return `profile` for the oriented image, whose (width, height) is `size`."""
        from rasterio import Affine
        from rasterio.control import GroundControlPoint

        if self.orientation is None:
            return self.profile
        if "rpcs" in self.profile:
            raise InputError(
                f"The image has RPCs and the EXIF orientation {self.orientation}, and RPCs cannot "
                "be rotated. Remove the orientation, and segment the image again."
            )
        origin, x_unit, y_unit = self.to_stored_coordinates(np.eye(3, 2, -1), size)
        to_stored = Affine(*np.column_stack([x_unit - origin, y_unit - origin, origin]).ravel())
        if "transform" in self.profile:
            return self.profile | {"transform": self.profile["transform"] @ to_stored}
        control_points = []
        for point in self.profile["gcps"]:
            column, row = ~to_stored @ (point.col, point.row)
            control_points.append(GroundControlPoint(row, column, point.x, point.y, point.z))
        return self.profile | {"gcps": control_points}

    def encode_upright_image(self, image: Image.Image) -> bytes:
        """Encode the oriented image as a lossless GeoTIFF that covers the same ground.

        Args:
            image: An RGB image, with `orientation` applied.

        Returns:
            The file's content, with `no_data` as its mask.

        Raises:
            InputError: The image has both RPCs and an orientation.
        """
        import rasterio

        with rasterio.MemoryFile() as file:
            with file.open(
                driver="GTiff",
                width=image.width,
                height=image.height,
                count=3,
                dtype="uint8",
                compress="deflate",
                **self._build_upright_profile(image.size),
            ) as dataset:
                dataset.update_tags(AREA_OR_POINT=self.area_or_point)
                dataset.write(np.moveaxis(np.asarray(image), 2, 0))
                if self.no_data is not None:
                    dataset.write_mask(~self.no_data)
            return file.read()

    def encode_geotiff(
        self, values: NDArray[np.int32], value_count: int, no_data_value: int
    ) -> bytes:
        """Encode an index map as a GeoTIFF with this georeference and a pixel checksum.

        Args:
            values: [H, W] indices in the oriented image.
            value_count: Exclusive upper bound of `values`, which sets the unsigned output dtype.
            no_data_value: The value of unlabeled and no-data pixels. -1 is the dtype's maximum.

        Returns:
            The file's content.
        """
        import rasterio

        if self.no_data is not None:
            values = np.where(self.no_data, np.int32(no_data_value), values)
        # Geographic coordinates refer to the stored pixel grid.
        if self.orientation in INVERSE_TRANSPOSE_BY_EXIF_ORIENTATION:
            transpose = INVERSE_TRANSPOSE_BY_EXIF_ORIENTATION[self.orientation]
            values = np.asarray(Image.fromarray(values).transpose(transpose))
        pixels = values.astype(np.min_scalar_type(value_count))
        with rasterio.MemoryFile() as file:
            with file.open(
                driver="GTiff",
                width=pixels.shape[1],
                height=pixels.shape[0],
                count=1,
                dtype=pixels.dtype,
                nodata=no_data_value % (np.iinfo(pixels.dtype).max + 1),
                compress="deflate",
                tiled=True,
                **self.profile,
            ) as dataset:
                dataset.update_tags(
                    AREA_OR_POINT=self.area_or_point,
                    TIFFTAG_IMAGEDESCRIPTION=compute_pixel_checksum(pixels),
                )
                if pixels.dtype == np.uint8:
                    colors = map(tuple, build_palette(value_count).tolist())
                    dataset.write_colormap(1, dict(enumerate(colors)))
                dataset.write(pixels, 1)
            return file.read()
