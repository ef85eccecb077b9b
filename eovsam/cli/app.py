"""The `eovsam app` command."""

import secrets
from pathlib import Path
from typing import Annotated

import typer

from eovsam.cli import options
from eovsam.errors import InputError, require
from eovsam.server.sockets import (
    REQUIRED_MODULES,
    check_token,
    create_listener,
    get_listener_url,
    is_loopback,
)
from eovsam.utils.progress import print_safely

DEFAULT_IMAGE_DIRECTORY = Path("eovsam-photos")
DEFAULT_LABEL_DIRECTORY_NAME = "eovsam-labels"
DEFAULT_PORTS = range(7860, 7960)


def run_annotation_app(
    images: Annotated[
        Path | None,
        typer.Argument(description=f"An image or a directory. Default: {DEFAULT_IMAGE_DIRECTORY}."),
    ] = None,
    labels: Annotated[
        Path | None,
        typer.Option(
            description=f"Annotation directory. Default: {DEFAULT_LABEL_DIRECTORY_NAME} in the "
            "image directory."
        ),
    ] = None,
    classes: options.ClassNames = None,
    classes_file: options.ClassesFile = None,
    model: options.Model = "lite",
    host: options.Host = "127.0.0.1",
    port: Annotated[
        int | None,
        typer.Option(ge=0, le=65535, description="Default: the first free port from 7860."),
    ] = None,
    token: options.Token = None,
    size: options.Size = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
    frozen: options.Frozen = None,
    protocol: options.Protocol = "default",
) -> None:
    """Label images on a web page: enter class names, correct the masks, and export a dataset."""
    with options.handle_cli_errors():
        require(*REQUIRED_MODULES)
        check_token(token)
        if not token and not is_loopback(host):
            token = secrets.token_urlsafe(24)
        if images and not images.exists():
            raise InputError(f"The input {images} does not exist.")
        vocabulary = options.parse_class_options(classes, classes_file, None)
        from eovsam.server.annotation.app import build_annotation_app
        from eovsam.server.annotation.class_list import convert_to_project_classes, merge_classes
        from eovsam.server.annotation.image_repository import ImageRepository
        from eovsam.server.annotation.store import AnnotationStore
        from eovsam.server.app import run_server
        from eovsam.server.model_executor import ModelExecutor

        repository = ImageRepository(images or DEFAULT_IMAGE_DIRECTORY)
        store = AnnotationStore(labels or repository.directory / DEFAULT_LABEL_DIRECTORY_NAME)
        store.load_settings()  # report a corrupt project file before the model is loaded
        with create_listener(host, DEFAULT_PORTS if port is None else [port]) as listener:
            segmenter = options.load_segmenter(model, size, precision, device, frozen, protocol)
            if images is None:
                DEFAULT_IMAGE_DIRECTORY.mkdir(mode=0o700, exist_ok=True)  # uploads are private
            if vocabulary:
                store.update_classes(
                    lambda stored: merge_classes(stored, convert_to_project_classes(vocabulary))
                )
            application = build_annotation_app(ModelExecutor(segmenter), repository, store, token)
            url = get_listener_url(listener) + (f"/#token={token}" if token else "")
            print_safely(f"Images: {repository.directory}\nLabels: {store.directory}")
            print(f"Open {url} in a browser. Ctrl-C stops it.", flush=True)
            run_server(application, listener)
