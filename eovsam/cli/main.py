"""The `eovsam` command and its subcommands. Slow imports are deferred until a subcommand runs."""

import importlib.util
import sys
from typing import Annotated

import typer

from eovsam import __version__
from eovsam.cli.app import run_annotation_app
from eovsam.cli.export import export_model
from eovsam.cli.score import score_predictions
from eovsam.cli.segment import segment_files
from eovsam.cli.serve import serve_model

app = typer.Typer(
    description="Name any classes; get semantic, panoptic and instance masks.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
# Forwards all arguments, including --help, to the engine's parser.
PASS_THROUGH = {"allow_extra_args": True, "ignore_unknown_options": True, "help_option_names": []}


def _run_engine(arguments: list[str]) -> None:
    if importlib.util.find_spec("detectron2") is None:
        sys.exit(
            "Error: this command needs detectron2, which is not on PyPI. Use ./run in a checkout "
            "of eovsam, which installs it; or build detectron2 from its source, and install "
            "eovsam with its `train` extra."
        )
    from eovsam.engine.main import main

    main(arguments)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"eovsam {__version__}")
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, description="Show the version and exit."
        ),
    ] = False,
) -> None:
    pass


app.command("segment")(segment_files)
app.command("score")(score_predictions)
app.command("app")(run_annotation_app)
app.command("serve")(serve_model)
app.command("export")(export_model)


@app.command("train", context_settings=PASS_THROUGH)
def train_model(context: typer.Context) -> None:
    """Train or fine-tune: --config FILE, then KEY VALUE settings."""
    _run_engine(context.args)


@app.command("evaluate", context_settings=PASS_THROUGH)
def evaluate_model(context: typer.Context) -> None:
    """Evaluate a model: --config FILE MODEL.WEIGHTS NAME, then KEY VALUE settings."""
    _run_engine(["--eval-only", *context.args])


@app.command("calibrate", context_settings=PASS_THROUGH)
def calibrate_model(context: typer.Context) -> None:
    """Adapt a model to a few labeled images: --bank FILE, then KEY VALUE settings."""
    _run_engine(["--calibrate", "--config", "calibrate.yaml", *context.args])
