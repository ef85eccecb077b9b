"""The `eovsam serve` command."""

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


def serve_model(
    model: options.Model = "lite",
    host: options.Host = "127.0.0.1",
    port: Annotated[
        int, typer.Option(ge=0, le=65535, description="0 selects any free port.")
    ] = 8000,
    token: options.Token = None,
    image_directory: Annotated[
        Path | None,
        typer.Option(
            "--folder", description="A directory whose images clients may reference by path."
        ),
    ] = None,
    classes: options.ClassNames = None,
    classes_file: options.ClassesFile = None,
    bank: Annotated[
        Path | None, typer.Option(description="A concept bank, instead of class names.")
    ] = None,
    max_upload_mb: Annotated[
        int, typer.Option(ge=1, description="Maximum request size, in MB.")
    ] = 64,
    queue: Annotated[
        int, typer.Option(ge=1, description="Maximum number of pending requests.")
    ] = 32,
    size: options.Size = None,
    precision: options.Precision = "auto",
    device: options.Device = None,
    frozen: options.Frozen = None,
    protocol: options.Protocol = "default",
) -> None:
    """Run an HTTP service for segmentation and interactive selection."""
    with options.handle_cli_errors():
        require(*REQUIRED_MODULES)
        check_token(token)
        if not token and not is_loopback(host):
            raise InputError(
                f"--host {host} is not a loopback address, so it requires a token. Set "
                "EOVSAM_TOKEN to a long random string."
            )
        if image_directory and not image_directory.is_dir():
            raise InputError(f"--folder {image_directory} is not a directory.")
        vocabulary = options.parse_class_options(classes, classes_file, None)
        if vocabulary and bank:
            raise InputError("Specify class names (--classes, --classes-file) or --bank, not both.")
        with create_listener(host, [port]) as listener:
            from eovsam.checkpoint.concept_bank.bank import ConceptBank
            from eovsam.server.app import build_app, run_server
            from eovsam.server.model_executor import ModelExecutor

            default_classes = ConceptBank.load(bank) if bank else vocabulary
            segmenter = options.load_segmenter(model, size, precision, device, frozen, protocol)
            executor = ModelExecutor(segmenter)
            if default_classes:  # report a bank that was built for another model at startup
                executor.prepare_classes(default_classes, False)
            service = build_app(
                executor,
                token=token,
                image_directory=image_directory,
                default_classes=default_classes,
                max_upload_mb=max_upload_mb,
                max_queue_size=queue,
            )
            print(f"Serving; see {get_listener_url(listener)}/docs. Ctrl-C stops it.", flush=True)
            run_server(service, listener)
