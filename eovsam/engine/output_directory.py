"""The files in OUTPUT_DIR. A later command never overwrites one without keeping a backup."""

import itertools
import logging
from pathlib import Path

import yaml
from detectron2.config import CfgNode
from detectron2.utils import comm

from eovsam.checkpoint.stored_model import find_last_checkpoint
from eovsam.errors import InputError
from eovsam.utils.atomic_files import write_atomically

logger = logging.getLogger(__name__)


def _find_numbered_path(path: Path, content: bytes) -> Path:
    """Return the first of `name_1.ext`, `name_2.ext`, ... that is absent or holds `content`."""
    candidates = (path.with_stem(f"{path.stem}_{number}") for number in itertools.count(1))
    return next(
        candidate
        for candidate in candidates
        if not candidate.exists() or candidate.read_bytes() == content
    )


def find_run_checkpoint(cfg: CfgNode) -> Path | None:
    """Find the latest checkpoint in OUTPUT_DIR. Every rank must call this.

    Args:
        cfg: The config.

    Returns:
        The checkpoint's path, or None if there is none.

    Raises:
        InputError: If the ranks find different checkpoints.
    """
    path = find_last_checkpoint(Path(cfg.OUTPUT_DIR))
    if len(set(comm.all_gather(path and path.name))) > 1:
        raise InputError(
            f"The hosts have different checkpoints in OUTPUT_DIR {cfg.OUTPUT_DIR}. Put that "
            "directory on a shared file system."
        )
    return path


def check_output_directory_unused(cfg: CfgNode) -> None:
    """Check that a new run would not overwrite an earlier one. Every rank must call this.

    Args:
        cfg: The config.

    Raises:
        InputError: If OUTPUT_DIR contains a checkpoint.
    """
    if find_run_checkpoint(cfg):
        raise InputError(
            f"OUTPUT_DIR {cfg.OUTPUT_DIR} already contains a run. Add --resume, or choose another "
            "OUTPUT_DIR."
        )


def read_run_reference_world_size(cfg: CfgNode) -> int | None:
    """Read the number of processes that the run in OUTPUT_DIR scaled its schedule to.

    Args:
        cfg: The config.

    Returns:
        SOLVER.REFERENCE_WORLD_SIZE of the run's config.yaml, which is 0 if the run is not scaled.
        None if OUTPUT_DIR has no checkpoint or no config.yaml.

    Raises:
        InputError: If config.yaml is malformed.
    """
    path = Path(cfg.OUTPUT_DIR) / "config.yaml"
    if not (find_last_checkpoint(path.parent) and path.exists()):
        return None
    try:
        return int(yaml.safe_load(path.read_bytes())["SOLVER"].get("REFERENCE_WORLD_SIZE", 0))
    except (yaml.YAMLError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"Cannot read SOLVER.REFERENCE_WORLD_SIZE from {path}: {error}") from error


def save_config(cfg: CfgNode, is_resumed: bool) -> None:
    """Save the config, such that OUTPUT_DIR/config.yaml is the one that the run started with.

    Args:
        cfg: The config.
        is_resumed: Whether the run is resumed. If so, a changed config is saved as
            config_<n>.yaml. Otherwise a different config.yaml is first renamed to that.
    """
    path, content = Path(cfg.OUTPUT_DIR) / "config.yaml", cfg.dump().encode()
    if path.exists() and path.read_bytes() != content:
        if is_resumed:
            path = _find_numbered_path(path, content)
            logger.info("The settings differ from config.yaml, and are saved as %s.", path)
        else:  # the file is the user's, or is from a run that saved no checkpoint
            path.replace(_find_numbered_path(path, path.read_bytes()))
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(content)


class BackedUpFile:
    """Writes one evaluation's `name.ext`, and renames an earlier one to `name_<n>.ext`.

    Args:
        path: The file.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self._has_written = False

    def write_content(self, content: bytes) -> None:
        """Write the file atomically, replacing what this object wrote before.

        Args:
            content: The file's whole content.
        """
        if not self._has_written and self.path.exists():
            previous_content = self.path.read_bytes()
            if previous_content != content:
                backup_path = self.path.replace(_find_numbered_path(self.path, previous_content))
                logger.info("Moved the previous %s to %s.", self.path.name, backup_path)
        with write_atomically(self.path) as temporary_path:
            temporary_path.write_bytes(content)
        self._has_written = True
