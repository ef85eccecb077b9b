"""The `eovsam segment` command."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from eovsam.cli import options
from eovsam.errors import InputError, require
from eovsam.utils.progress import console, print_safely


def segment_files(
    inputs: Annotated[
        list[Path] | None,
        typer.Argument(
            description="Images, videos, image directories, and .txt or .csv lists of them."
        ),
    ] = None,
    files_from: Annotated[
        Path | None,
        typer.Option(description="A file with one input path per line; - is standard input."),
    ] = None,
    classes: options.ClassNames = None,
    classes_file: options.ClassesFile = None,
    vocabulary: options.BuiltinVocabulary = None,
    bank: options.Bank = None,
    output: Annotated[Path, typer.Option(description="The output directory.")] = Path(
        "output/segment"
    ),
    format: Annotated[
        list[str] | None,
        typer.Option(
            description="Also write any of coco_panoptic, coco_instances, yolo, labelme, cutouts, "
            "csv and geojson."
        ),
    ] = None,
    overlays: Annotated[bool, typer.Option(description="Draw the results over each image.")] = True,
    boxes: Annotated[
        bool, typer.Option("--boxes", description="Draw boxes in the overlays.")
    ] = False,
    scores: Annotated[
        bool, typer.Option("--scores", description="Draw scores in the overlays.")
    ] = False,
    legend: Annotated[bool, typer.Option(description="Draw a legend in the overlays.")] = True,
    blur: Annotated[
        bool,
        typer.Option(
            "--blur",
            description="Write blurred copies, and blur the objects in every other output image.",
        ),
    ] = False,
    model: Annotated[
        str | None,
        typer.Option(
            description="lite (the default), eovsam, sam3, a file, a directory or a hub id."
        ),
    ] = None,
    exhaustive: options.Exhaustive = False,
    instances: Annotated[
        bool, typer.Option("--instances", description="Add instance masks to the JSON.")
    ] = False,
    tile: Annotated[
        int | None,
        typer.Option(description="Split large images into square tiles of this size in pixels."),
    ] = None,
    threshold: Annotated[
        float | None,
        typer.Option(description="Minimum object score, from 0 to 1. Lower detects more."),
    ] = None,
    multiscale: Annotated[
        bool | None,
        typer.Option(
            description="Also run on crops, for small objects. Default: as --high-recall."
        ),
    ] = None,
    high_recall: Annotated[
        bool | None,
        typer.Option(
            description="Default to --multiscale and half the threshold. Default: as --blur."
        ),
    ] = None,
    min_area: Annotated[int, typer.Option(description="Minimum object area, in pixels.")] = 0,
    overwrite: options.Overwrite = False,
    size: options.Size = None,
    precision: options.Precision = "auto",
    device: Annotated[
        str | None,
        typer.Option(
            description="cpu, cuda, or several: cuda:0,cuda:1. Default: a GPU if available."
        ),
    ] = None,
    compile: Annotated[
        bool, typer.Option("--compile", description="Compile the network, for long GPU jobs.")
    ] = False,
    frozen: options.Frozen = None,
    protocol: options.Protocol = "default",
) -> None:
    """Segment images or videos, and write overlays, label PNGs, JSON and datasets."""
    from PIL import Image

    from eovsam.batch.dataset_export import check_formats
    from eovsam.batch.file_lists import expand_file_lists
    from eovsam.batch.inputs import plan_inputs
    from eovsam.batch.job import BatchJob
    from eovsam.batch.lazy_model import LazyModel, SegmentOptions
    from eovsam.batch.overlays import OverlayRenderer
    from eovsam.cli.messages import (
        format_class_counts,
        format_class_list,
        format_outcome,
        format_unblurred_inputs,
    )
    from eovsam.export.datasets import parse_format_name
    from eovsam.structures.result import check_filter_limits

    unreadable_directories = []

    def report_unreadable_directory(error: OSError) -> None:
        console.print(f"Cannot read the directory {error.filename}: {error.strerror}", style="red")
        unreadable_directories.append(error.filename)

    # The image reader enforces a pixel limit itself.
    warnings.simplefilter("ignore", Image.DecompressionBombWarning)
    with options.handle_cli_errors():
        class_list = options.parse_class_options(classes, classes_file, vocabulary)
        if model and class_list is None and bank is None:
            from eovsam.checkpoint.stored_model import read_training_vocabulary

            class_list = read_training_vocabulary(model)
        if (class_list is None) == (bank is None):
            raise InputError(f"Specify exactly one of {options.CLASS_FLAGS}, --bank.")
        formats = {parse_format_name(name) for value in format or () for name in value.split(",")}
        check_filter_limits(threshold or 0, min_area)
        first_device, *extra_devices = options.parse_devices(device)
        input_paths, list_errors = expand_file_lists(inputs or (), files_from)
        for message in list_errors:
            console.print(message, style="red")
        files = plan_inputs(input_paths, output, report_unreadable_directory)
        if any(file.is_video for file in files):
            require("av")
        check_formats(formats, files)
        segment_options = SegmentOptions(
            class_list,
            bank,
            model,
            size=size,
            precision=precision,
            protocol=protocol,
            compile=compile,
            frozen=options.parse_frozen_paths(frozen),
            exhaustive=exhaustive,
            instances=instances,
            tile=tile,
            threshold=threshold,
            min_area=min_area,
            multiscale=multiscale,
            high_recall=blur if high_recall is None else high_recall,
        )
        lazy_model = LazyModel(segment_options, first_device)
        lazy_model.load_setup_cache(output)
        console.print(format_class_list(lazy_model.vocabulary))
        renderer = OverlayRenderer(overlays, blur, boxes, scores, legend)
        job = BatchJob(lazy_model, renderer, overwrite, extra_devices)
        outcome = job.run(files, input_paths, sorted(formats))
        if outcome.failed_count < len(files):
            class_names = lazy_model.vocabulary.labels
            print_safely(format_class_counts(outcome.class_counts, class_names, output))
        if blur and outcome.empty_inputs:
            print_safely(format_unblurred_inputs(outcome.empty_inputs))
    print_safely(format_outcome(outcome, len(unreadable_directories), len(list_errors), output))
    if outcome.failed_count or outcome.export_failures or unreadable_directories or list_errors:
        raise typer.Exit(1)
