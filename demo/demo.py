"""A wrapper of `eovsam segment` that also accepts the flags of detectron2's demos.

python demo/demo.py images/ --classes "dog, sofa|couch" --output out/
python demo/demo.py images/ --model output/my_run    # with the classes it was trained on
python demo/demo.py --config-file eovsam_lite.yaml --input a.jpg b.jpg --opts MODEL.WEIGHTS lite
"""

import argparse
import glob
import json
import sys
import tempfile
from pathlib import Path

from eovsam.cli.main import app
from eovsam.errors import EovsamError, InputError

CLASS_LIST_FLAGS = ("--classes", "--classes-file", "--vocabulary", "--bank")


def build_parser() -> argparse.ArgumentParser:
    """Build the parser of detectron2's demo flags.

    Returns:
        The parser. Arguments that it does not know are passed on to `eovsam segment`.
    """
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="`eovsam segment --help` lists the other options.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--config-file", "--config", help="a config with the model and DATASETS.TEST's classes")
    add("--input", "--video-input", nargs="+", default=[], help="files, directories or globs")
    add("--confidence-threshold", help="the same as --threshold")
    add("--opts", nargs=argparse.REMAINDER, default=[], help="KEY VALUE overrides; put them last")
    return parser


def convert_config_to_flags(args: argparse.Namespace, classes_file: Path | None) -> list[str]:
    """Translate a detectron2 config into flags of `eovsam segment`.

    Args:
        args: The parsed command line, with `config_file` and `opts`.
        classes_file: The JSON file to write the classes of the first test set to, or None if the
            command line already gives the classes.

    Returns:
        The flags that select the config's model and classes. Without a test set, `eovsam segment`
        uses the classes that the model was trained on.

    Raises:
        InputError: If the config is invalid, or MODEL.WEIGHTS is empty.
    """
    from eovsam.engine.catalog import get_dataset_names, get_vocabulary
    from eovsam.engine.config import get_frozen_sources, load_config

    default_opts = [] if args.config_file else ["DATASETS.TEST", "[]"]
    cfg = load_config(args.config_file or "base.yaml", [*default_opts, *args.opts])
    if not cfg.MODEL.WEIGHTS:
        raise InputError("MODEL.WEIGHTS is empty. Add --opts MODEL.WEIGHTS lite, or another model.")
    flags = ["--model", cfg.MODEL.WEIGHTS, "--precision", cfg.MODEL.PRECISION]
    flags += ["--protocol", cfg.MODEL.PROTOCOL]
    if cfg.MODEL.DEVICE != "auto":
        flags += ["--device", cfg.MODEL.DEVICE]
    if cfg.MODEL.COMPILE:
        flags.append("--compile")
    if cfg.INPUT.MAX_SIZE_TEST:
        flags += ["--size", str(cfg.INPUT.MAX_SIZE_TEST)]
    for model, source in get_frozen_sources(cfg).items():
        flags += ["--frozen", f"{model}={source}"]
    if classes_file and (test_set_names := get_dataset_names(cfg, "TEST")):
        vocabulary = get_vocabulary(test_set_names[0])
        markers = {True: ["thing"], False: ["stuff"], None: []}
        classes = [
            [*names, *markers[is_thing]]
            for names, is_thing in zip(vocabulary.synonyms, vocabulary.is_thing, strict=True)
        ]
        classes_file.write_text(json.dumps(classes))
        flags += ["--classes-file", str(classes_file)]
    return flags


def expand_pattern(pattern: str) -> list[str]:
    """Expand a glob pattern.

    Args:
        pattern: A path or a glob pattern.

    Returns:
        The sorted matches. Without any, the pattern itself, so that `eovsam segment` reports it.
    """
    if Path(pattern).exists():
        return [pattern]
    return sorted(glob.glob(str(Path(pattern).expanduser()))) or [pattern]  # noqa: PTH207


def main() -> None:
    """Translate the command line, and run `eovsam segment`."""
    args, flags = build_parser().parse_known_args()
    if args.confidence_threshold:
        flags += ["--threshold", args.confidence_threshold]
    inputs = [path for pattern in args.input for path in expand_pattern(pattern)]
    with tempfile.TemporaryDirectory() as directory:
        if args.config_file or args.opts:
            has_class_list = any(flag.partition("=")[0] in CLASS_LIST_FLAGS for flag in flags)
            classes_file = None if has_class_list else Path(directory) / "classes.json"
            try:
                # Explicit flags come last, so that they override the config's.
                flags = convert_config_to_flags(args, classes_file) + flags
            except EovsamError as error:
                sys.exit(f"Error: {error}")
        app(["segment", *flags, *inputs])


if __name__ == "__main__":
    main()
