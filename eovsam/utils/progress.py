"""Console output: progress bars and diagnostics on stderr, results on stdout."""

import sys
from collections.abc import Generator, Iterable

from rich import progress
from rich.console import Console

console = Console(stderr=True, markup=False, highlight=False, emoji=False, soft_wrap=True)


def track_progress[Item](
    items: Iterable[Item], description: str, total: int | None = None, transient: bool = False
) -> Generator[Item]:
    """Iterate over `items` while showing a progress bar on stderr.

    Args:
        items: The iterable to wrap.
        description: Text shown before the bar.
        total: Item count, for iterables without a length.
        transient: Erase the bar on completion, and hide it if stderr is not a terminal.

    Yields:
        Each item of `items`.
    """
    columns = (
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.MofNCompleteColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
    )
    disable = transient and not console.is_terminal
    with progress.Progress(*columns, console=console, transient=transient, disable=disable) as bar:
        yield from bar.track(items, total, description=description)


def create_byte_progress() -> progress.Progress:
    """Create a progress display on stderr for tasks that count bytes.

    Returns:
        The display, which is shown while it is used as a context manager.
    """
    return progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.DownloadColumn(),
        progress.TransferSpeedColumn(),
        progress.TimeRemainingColumn(elapsed_when_finished=True),
        console=console,
    )


def print_safely(text: str) -> None:
    """Print to stdout, backslash-escaping the characters that its encoding cannot represent.

    On Windows, a redirected stdout uses a legacy code page, in which `print` would raise.

    Args:
        text: The text to print.
    """
    encoding = sys.stdout.encoding or "utf-8"
    print(text.encode(encoding, "backslashreplace").decode(encoding))
