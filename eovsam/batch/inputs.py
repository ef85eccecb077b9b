"""Expansion of command-line paths into input files, each with unique output paths."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path, PureWindowsPath

from eovsam.data.io.image_discovery import find_image_files, raise_directory_error
from eovsam.data.io.video import VIDEO_SUFFIXES
from eovsam.errors import InputError
from eovsam.export.file_names import StemAllocator, append_suffix, normalize_stem
from eovsam.export.result_files import (
    MAP_DIRECTORY_NAMES,
    RESULT_MARKER_NAME,
    VISUALIZATION_DIRECTORY_NAMES,
    ResultFiles,
)


@dataclass(frozen=True)
class InputFile:
    """An input image or video, and the location of its outputs.

    Attributes:
        path: The absolute path of the input.
        output_directory: The job's output directory.
        stem: The outputs' path relative to `labels/`, `segments/` and so on, without a suffix.
    """

    path: Path
    output_directory: Path
    stem: Path

    @property
    def is_video(self) -> bool:
        """Whether the input has a video suffix."""
        return self.path.suffix.lower() in VIDEO_SUFFIXES

    def get_visualization_path(self, subdirectory: str) -> Path:
        """Get the path of the input's overlay or blurred copy.

        Args:
            subdirectory: "overlays" or "blurred".

        Returns:
            A `.jpg` path for an image, or an `.mp4` path for a video.
        """
        suffix = ".mp4" if self.is_video else ".jpg"
        return append_suffix(self.output_directory / subdirectory / self.stem, suffix)

    @cached_property
    def result_files(self) -> ResultFiles:
        """The result paths of the image, or of the video's first frame."""
        if self.is_video:
            return self.get_frame_files(0)
        return ResultFiles.from_stem(self.output_directory, self.stem)

    def get_frame_files(self, frame_index: int) -> ResultFiles:
        """Get the result paths of a video frame.

        Args:
            frame_index: Zero-based frame index.

        Returns:
            The paths, which need not exist.
        """
        frame_stem = append_suffix(self.stem, ".mp4") / f"{frame_index:06d}"
        return ResultFiles.from_stem(self.output_directory, frame_stem)

    def list_result_files(self) -> list[ResultFiles]:
        """List the result paths of every frame.

        Returns:
            One element for an image. For a video, one per frame up to the last that has a file.
        """
        if not self.is_video:
            return [self.result_files]
        directories = self.result_files.label_path.parent, self.result_files.metadata_path.parent
        stems = (path.stem for directory in directories for path in directory.glob("??????.*"))
        last_index = max((int(stem) for stem in stems if stem.isdecimal()), default=0)
        return [self.get_frame_files(index) for index in range(last_index + 1)]

    def has_matching_result(self) -> bool:
        """Compare the input's file name with the one in the result JSON at `stem`.

        Returns:
            Whether the JSON exists and the names are equal.
        """
        metadata = self.result_files.read_metadata()
        # PureWindowsPath splits at both slashes and backslashes.
        name = PureWindowsPath(str(metadata["origin"].get("image"))).name if metadata else None
        return name == PureWindowsPath(self.path.name).name


def find_common_directory(input_paths: Sequence[Path]) -> Path:
    """Find the deepest directory that contains all inputs.

    Args:
        input_paths: Files and directories.

    Returns:
        An absolute path with symlinks resolved.

    Raises:
        InputError: The inputs are on different Windows drives.
    """
    directories = [(path if path.is_dir() else path.parent).resolve() for path in input_paths]
    try:
        return Path(os.path.commonpath(directories))
    except ValueError as error:
        drives = ", ".join(sorted({directory.drive for directory in directories}))
        raise InputError(
            f"The inputs are on several drives ({drives}). Run one job per drive."
        ) from error


def _is_result_file(directory: Path, relative_path: Path) -> bool:
    """Return whether `directory / relative_path` is an output of an earlier job.

    Directories that eovsam creates have a marker file and are skipped during the search. This
    function detects outputs in directories that already existed, and so have no marker.
    """
    parts = relative_path.parts
    for depth, part in enumerate(parts[:-1]):
        if part in MAP_DIRECTORY_NAMES + VISUALIZATION_DIRECTORY_NAMES:
            stem = Path(*parts[depth + 1 :]).with_suffix("")
            result_files = ResultFiles.from_stem(directory.joinpath(*parts[:depth]), stem)
            is_visualization = (
                part in VISUALIZATION_DIRECTORY_NAMES and relative_path.suffix == ".jpg"
            )
            is_output_path = is_visualization or directory / relative_path in result_files.map_paths
            if is_output_path and (
                result_files.read_metadata() or result_files.is_metadata_corrupt()
            ):
                return True
    return False


def _find_input_files(
    input_paths: Sequence[Path], on_error: Callable[[OSError], None]
) -> dict[Path, Path]:
    """Map the absolute path of each input file to its relative output name, with its suffix."""
    names: dict[Path, Path] = {}
    for input_path in input_paths:
        if not input_path.exists():
            raise InputError(f"The input {input_path} does not exist.")
        if input_path.is_dir():
            directory = input_path.resolve()
            prefix = Path(directory.name if len(input_paths) > 1 else "")
            for relative_path in find_image_files(directory, RESULT_MARKER_NAME, on_error):
                if not _is_result_file(directory, relative_path):
                    names[directory / relative_path] = prefix / relative_path
        else:
            names[input_path.parent.resolve() / input_path.name] = Path(input_path.name)
    if not names:
        directories = ", ".join(map(str, input_paths))
        raise InputError(
            f"No images in {directories}. Directories are not searched for videos: pass each "
            "video's path."
        )
    if len(set(names.values())) < len(names):  # disambiguate by the parent directories
        input_root = find_common_directory(input_paths)
        return {path: path.relative_to(input_root) for path in names}
    return names


def plan_inputs(
    input_paths: Sequence[Path],
    output_directory: Path,
    on_error: Callable[[OSError], None] = raise_directory_error,
) -> list[InputFile]:
    """Find the input files and assign each a unique output stem.

    Outputs mirror the input directory tree. They drop the input's suffix, unless two inputs
    differ only in it.

    Args:
        input_paths: Images, videos, and directories to search recursively for images.
        output_directory: The job's output directory.
        on_error: Called for each directory that cannot be listed. The default raises.

    Returns:
        The input files, without duplicates.

    Raises:
        InputError: A path does not exist, there is no input, or an output would replace an input.
    """
    output_directory = output_directory.resolve()
    names = _find_input_files(input_paths, on_error)
    stem_counts = Counter(normalize_stem(name.with_suffix("")) for name in names.values())
    stems = StemAllocator()
    files = []
    for path, name in names.items():
        short_stem = name.with_suffix("")
        # An input with a result keeps its stem when a file of the same stem is added or removed.
        if stem_counts[normalize_stem(short_stem)] > 1:
            drops_suffix = InputFile(path, output_directory, short_stem).has_matching_result()
        else:
            drops_suffix = not InputFile(path, output_directory, name).has_matching_result()
        stem = stems.allocate_stem(short_stem, name) if drops_suffix else stems.allocate_stem(name)
        file = InputFile(path, output_directory, stem)
        visualization_paths = map(file.get_visualization_path, VISUALIZATION_DIRECTORY_NAMES)
        for output_path in (*visualization_paths, *file.result_files.map_paths):
            if output_path in names:
                raise InputError(
                    f"{output_path} is an input, and would be overwritten. Choose another --output."
                )
        files.append(file)
    return files
