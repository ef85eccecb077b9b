"""Locating the files that an annotation file refers to, often by a path from another machine."""

import re
from collections import defaultdict
from functools import cached_property
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote

from eovsam.data.io.image_discovery import find_image_files

UPLOAD_PREFIX_PATTERN = re.compile(r"^[0-9a-f]{8}-")  # Label Studio adds this to uploaded files


class FileResolver:
    """Resolves the image file names in an annotation file against one directory.

    Args:
        directory: Root of the images.
    """

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self._name_by_matched_path: dict[Path, str] = {}

    @cached_property
    def _paths_by_base_name(self) -> dict[str, list[Path]]:
        paths = defaultdict(list)
        for path in find_image_files(self.directory):
            paths[path.name].append(path)
        return paths

    def _find_by_base_name(self, file_name: str) -> Path | None:
        """Return the only image with this base name. Parent directories break ties."""
        *parents, base_name = PureWindowsPath(file_name).parts
        for name in (base_name, unquote(base_name), UPLOAD_PREFIX_PATTERN.sub("", base_name)):
            matches = self._paths_by_base_name.get(name, [])
            if len(matches) > 1:
                matches = [m for m in matches if (*parents, name)[-len(m.parts) :] == m.parts]
            if len(matches) == 1:
                return self.directory / matches[0]
        return None

    def resolve_path(self, file_name: str) -> Path:
        """Locate one file.

        Args:
            file_name: A path, possibly with backslashes, relative to the directory or to one of
                its parents. An absolute path, a URL, or a path with `..` that leads to no file is
                matched by its base name.

        Returns:
            The path, which may not exist.

        Raises:
            ValueError: If two different file names match the same image by their base name.
        """
        if "/" not in file_name and "\\" not in file_name:
            return self.directory / file_name
        path = self.directory / file_name.replace("\\", "/")
        if path.exists():
            return path
        windows_path = PureWindowsPath(file_name)
        parents = windows_path.parts[:-1]
        if (directory_name := self.directory.absolute().name) in parents:
            start = len(parents) - parents[::-1].index(directory_name)
            path = self.directory.joinpath(*windows_path.parts[start:])
        is_external = bool(windows_path.anchor) or ".." in parents or "://" in file_name
        if path.exists() or not is_external or not (match := self._find_by_base_name(file_name)):
            return path
        if (other_name := self._name_by_matched_path.setdefault(match, file_name)) != file_name:
            raise ValueError(f"the file names {other_name!r} and {file_name!r} both match {match}")
        return match
