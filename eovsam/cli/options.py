"""Options, argument parsers and error handling that several commands use."""

from collections.abc import Generator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from eovsam.errors import EovsamError, InputError
from eovsam.structures.vocabulary import Vocabulary, load_builtin_vocabulary, to_vocabulary
from eovsam.text.class_list_file import read_class_file
from eovsam.utils.progress import console

if TYPE_CHECKING:
    from eovsam.api import Segmenter

ClassNames = Annotated[
    str | None, typer.Option(description='Class names, as in "dog, sofa|couch".')
]
ClassesFile = Annotated[Path | None, typer.Option(description="A file with one class per line.")]
BuiltinVocabulary = Annotated[
    str | None, typer.Option(description="A benchmark's classes, such as ade20k_150.")
]
Bank = Annotated[str | None, typer.Option(description="A concept bank from `eovsam calibrate`.")]
Exhaustive = Annotated[
    bool, typer.Option("--exhaustive", description="Assign a class to every pixel.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", description="Replace existing results.")]
Model = Annotated[
    str, typer.Option(description="lite, eovsam, sam3, a file, a directory or a hub id.")
]
Size = Annotated[
    int | None, typer.Option(description="Longer side of the network input, in pixels.")
]
Precision = Annotated[str, typer.Option(description="auto, fp32, bf16, fp16 or int8.")]
Device = Annotated[
    str | None, typer.Option(description="cpu, cuda[:N] or mps. Default: a GPU if available.")
]
Frozen = Annotated[
    list[str] | None, typer.Option(description="NAME=PATH of a frozen model on disk.")
]
Protocol = Annotated[
    Literal["default", "release"], typer.Option(description="release reproduces the authors' code.")
]
Host = Annotated[
    str, typer.Option(description="Bind address. A non-loopback address requires a token.")
]
Token = Annotated[
    str | None,
    typer.Option(envvar="EOVSAM_TOKEN", description="Bearer token that clients must send."),
]
CLASS_FLAGS = '--classes "dog, sofa|couch", --classes-file, --vocabulary'


def parse_class_options(
    classes: str | None, classes_file: Path | None, builtin_name: str | None
) -> Vocabulary | None:
    """Build the vocabulary from three mutually exclusive options.

    Args:
        classes: The value of `--classes`.
        classes_file: The value of `--classes-file`.
        builtin_name: The value of `--vocabulary`.

    Returns:
        The vocabulary, or None if no option is set.

    Raises:
        InputError: Several options are set, or the classes are invalid.
    """
    match classes, classes_file, builtin_name:
        case None, None, None:
            return None
        case str(), None, None:
            return to_vocabulary(classes)
        case None, Path(), None:
            return read_class_file(classes_file)
        case None, None, str():
            return load_builtin_vocabulary(builtin_name)
    raise InputError(f"Specify exactly one of {CLASS_FLAGS}; got several.")


def parse_frozen_paths(pairs: list[str] | None) -> dict[str, str]:
    """Parse the values of `--frozen`.

    Args:
        pairs: `NAME=PATH` strings.

    Returns:
        The path of each frozen model, by name.

    Raises:
        InputError: A value has no `=`.
    """
    for pair in pairs or ():
        if "=" not in pair:
            raise InputError(
                f"--frozen must be NAME=PATH, as in radio=c-radio_v4-h_half.pth.tar, got {pair!r}."
            )
    return dict(pair.split("=", 1) for pair in pairs or ())


def parse_devices(device_list: str | None) -> list[str | None]:
    """Split a comma-separated `--device` value.

    Args:
        device_list: The value, or None for the default device.

    Returns:
        The device names, or `[None]` for the default device.

    Raises:
        InputError: An element is empty.
    """
    if device_list is None:
        return [None]
    devices = [device.strip() for device in device_list.split(",")]
    if not all(devices):
        raise InputError(f"--device must be a list such as cuda:0,cuda:1, got {device_list!r}.")
    return list(devices)


@contextmanager
def handle_cli_errors() -> Generator[None]:
    """Print an `EovsamError` or `OSError` from the block without a traceback.

    Raises:
        typer.Exit: With status 2, after printing the error.
    """
    try:
        yield
    except (EovsamError, OSError) as error:
        console.print(f"Error: {error}", style="red")
        raise typer.Exit(2) from error


def load_segmenter(
    model: Model,
    size: Size,
    precision: Precision,
    device: Device,
    frozen: Frozen,
    protocol: Protocol,
) -> Segmenter:
    """Call `Segmenter.from_pretrained` with the values of the model options.

    Args:
        model: The value of `--model`.
        size: The value of `--size`.
        precision: The value of `--precision`.
        device: The value of `--device`.
        frozen: The `NAME=PATH` values of `--frozen`.
        protocol: The value of `--protocol`.

    Returns:
        The loaded segmenter.

    Raises:
        InputError: An option is invalid.
        WeightsError: The weights cannot be loaded.
    """
    from eovsam.api import Segmenter  # deferred, because importing PyTorch is slow

    return Segmenter.from_pretrained(
        model,
        device=device,
        size=size,
        precision=precision,
        protocol=protocol,
        frozen=parse_frozen_paths(frozen),
    )
