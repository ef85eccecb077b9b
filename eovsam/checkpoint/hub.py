"""Resolution of weights sources: local paths and `hf://` URIs on the Hugging Face hub."""

import re
from pathlib import Path

from eovsam.errors import WeightsError

HUB_URI_PATTERN = re.compile(r"hf://(?P<repo>[^/]+/[^/@]+)(@(?P<revision>[^/]+))?(/(?P<file>.+))?")
HUB_CACHE_PATH_PATTERN = re.compile(
    r"models--(?P<owner>[^/]+?)--(?P<name>[^/]+)/snapshots/(?P<revision>[0-9a-f]{40})(?P<file>/.+)?$"
)
GENERIC_FILE_NAME = "model.safetensors"  # shared by most models, so it identifies none
MAX_ETAG_TIMEOUT_SECONDS = 24 * 3600


def download_from_hub(repo_id: str, revision: str | None, file_name: str | None) -> Path:
    """Download weights into the Hugging Face cache, unless they are already there.

    Args:
        repo_id: The repository, as `owner/name`.
        revision: A branch, tag or commit hash; None for the default branch.
        file_name: A file in the repository; None for all of its safetensors files.

    Returns:
        The cached file, or the snapshot directory if `file_name` is None.

    Raises:
        WeightsError: If the repository is gated or the download fails.
    """
    from huggingface_hub import constants, errors, hf_hub_download, snapshot_download

    # Some environments set a timeout of years to mean no limit. A value above 24 days overflows
    # the HTTP client's connect timeout.
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, MAX_ETAG_TIMEOUT_SECONDS)
    try:
        if file_name:
            return Path(hf_hub_download(repo_id, file_name, revision=revision))
        return Path(snapshot_download(repo_id, revision=revision, allow_patterns="*.safetensors"))
    except errors.GatedRepoError as error:
        raise WeightsError(
            f"{repo_id} is gated. Request access at https://huggingface.co/{repo_id} and run "
            "`hf auth login`, or pass the path of a local copy."
        ) from error
    except Exception as error:  # huggingface_hub propagates any exception of its transports
        raise WeightsError(
            f"Cannot download {file_name or 'weights'} from https://huggingface.co/{repo_id}. "
            "Check the name, the network connection and the free disk space, and retry; or pass "
            f"the path of a local copy. ({type(error).__name__}: {error})"
        ) from error


def convert_cache_path_to_uri(path: str) -> str | None:
    """Convert a path in the Hugging Face cache to an `hf://` URI that pins its revision.

    Args:
        path: A file or directory, with either path separator. It may be from another machine.

    Returns:
        The URI, or None if `path` does not follow the cache's layout.
    """
    match = HUB_CACHE_PATH_PATTERN.search(path.replace("\\", "/"))
    return match and match.expand(r"hf://\g<owner>/\g<name>@\g<revision>\g<file>")


def resolve_source(source: str, search_directory: Path | None = None) -> Path:
    """Resolve a path or hub URI to a local path, downloading the weights if necessary.

    Args:
        source: A path, or `hf://owner/repo[@revision][/file]`.
        search_directory: If it has a file of the same name, other than `model.safetensors`, that
            file is used instead of a download or of a path that no longer exists.

    Returns:
        An existing file or directory.

    Raises:
        WeightsError: If the path does not exist or the download fails.
    """
    uri_match, path = HUB_URI_PATTERN.fullmatch(source), Path(source).expanduser()
    if not uri_match and path.exists():
        return path
    if (
        search_directory
        and (search_directory / path.name).exists()
        and path.name != GENERIC_FILE_NAME
    ):
        return search_directory / path.name
    if not uri_match:
        raise WeightsError(f"{source} does not exist.")
    return download_from_hub(*uri_match.group("repo", "revision", "file"))
