"""The manual's links resolve, and its examples run. Those that need weights or data are parsed."""

import re
import shlex
from fnmatch import fnmatch
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
import typer
from PIL import Image
from skimage import data
from typer.testing import CliRunner

from eovsam.checkpoint.safetensors_format import save_checkpoint
from eovsam.checkpoint.stored_model import build_untrained_model
from eovsam.cli.main import app
from eovsam.data.io.video import VideoFrame
from eovsam.engine import default_argument_parser
from eovsam.engine.config import DEFAULTS, flatten_config, load_config
from eovsam.export.video import write_video
from tests.engine import user_project  # noqa: F401 (registers the backbone "patch-embedding")
from tests.engine.helpers import reset_loggers
from tests.tiny_model import ARCHITECTURE
from tools.generate_api_reference import OUTPUT_PATH, generate_api_reference

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "datasets/README.md", *sorted(ROOT.glob("docs/*.md"))]
SPLITS = "train", "test", "support"
SHORT_RUN_OPTIONS = ["SOLVER.MAX_ITER", "2", "INPUT.IMAGE_SIZE", "64", "INPUT.MAX_SIZE_TEST", "64"]
parametrize_pages = pytest.mark.parametrize(
    "page", PAGES, ids=lambda page: str(page.relative_to(ROOT))
)


@parametrize_pages
def test_links(page):
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / (target or page.name)
        assert path.exists()
        if anchor:
            titles = re.findall(r"^#+ (.+)", path.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


@pytest.fixture
def pairs(tmp_path, monkeypatch):
    """Create the files that the examples use, and return the `pairs` that they refer to."""
    monkeypatch.chdir(tmp_path)
    image, labels = Image.fromarray(data.chelsea()), np.zeros((300, 902), np.uint8)
    image = image.resize((902, 300))  # a wide image has fewer tokens
    labels[:, 760:] = 1
    for directory in ("photos", *(f"{a}/{b}" for a in ("images", "labels") for b in SPLITS)):
        Path(directory).mkdir(parents=True)
    for name in ("photo.jpg", "photos/a.jpg", "tile.png"):
        image.save(name)
    for angle, split in enumerate(SPLITS):
        image.rotate(angle).save(f"images/{split}/a.jpg")
        Image.fromarray(labels).save(f"labels/{split}/a.png")
    image.resize((700, 300)).save("aerial.tif")
    write_video([VideoFrame(image, Fraction(0), Fraction(25))], "clip.mp4")
    for name in ("names.txt", "classes.txt"):
        Path(name).write_text("cat\nwall\n")
    return [(image, labels)]


def check_command_flags(argv):
    """Check that a command that is not run (it serves, installs or is slow) has its flags."""
    flags = {word.partition("=")[0] for word in argv if word.startswith("--")}
    if argv[0] == "eovsam":
        command = typer.main.get_command(app).commands[argv[1]]
        assert flags <= {flag for parameter in command.params for flag in parameter.opts}
    elif argv[0] == "python" and argv[1] != "demo/demo.py":
        script = ROOT / argv[1]
        source = "".join(p.read_text() for p in (script, *script.parent.glob("benchmarks/*.py")))
        assert [flag for flag in flags if f'"{flag}"' not in source] == []
    else:
        assert argv[0] in {"python", "pip", "hf", "curl", "quickstart", "test"}


def save_tiny_model(directory):
    """Save an untrained model with the size and text embeddings of `lite`; return its path."""
    fields = {"backbone": "patch-embedding", "size": 416, "templates": "photo"}
    architecture = ARCHITECTURE.model_copy(update=fields)
    path = Path(directory, "model.safetensors")
    save_checkpoint(build_untrained_model(architecture, {}).to_checkpoint(), path)
    return path


def invoke_cli(arguments):
    try:
        result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    finally:
        reset_loggers()
    assert result.exit_code == 0, result.output


def run_command(line):
    argv = shlex.split(re.sub(r"\[--resume.*", "", line), comments=True)
    if not argv:  # a comment or an empty line
        return
    argv = argv[argv[:1] == ["./run"] :]
    if "tools/train_net.py" in argv:
        argv = ["eovsam", "train", *argv[argv.index("tools/train_net.py") + 1 :]]
    if argv[:1] != ["eovsam"] or argv[1] in ("app", "serve"):
        check_command_flags(argv)
    elif argv[1] in ("segment", "score", "export"):
        if argv[1] == "export":  # tests/export/test_onnx.py exports lite, which takes minutes
            argv += ["--model", save_tiny_model("tiny_model")]
        invoke_cli(argv[1:])
    elif "DATASETS.OWN.CLASSES" in argv:
        invoke_cli([*argv[1:], *SHORT_RUN_OPTIONS])
    else:
        arguments = default_argument_parser().parse_args(argv[2:])
        cfg = load_config(arguments.config_file, arguments.opts)
        assert cfg.MODEL.WEIGHTS or argv[1] != "evaluate"


@pytest.mark.parametrize(
    "page",
    # test_docs_training.py runs the commands of these two pages.
    [page for page in PAGES if page.name not in ("train.md", "evaluate.md")],
    ids=lambda page: str(page.relative_to(ROOT)),
)
def test_examples(page, pairs):
    for language, code in re.findall(r"^```(sh|python)\n(.*?)^```", page.read_text(), re.M | re.S):
        if language == "python":
            exec(code, {"pairs": pairs})
        else:
            for line in re.split("\n|&&", code.replace("\\\n", "")):
                run_command(line)


def test_configuration_page_lists_every_key():
    main_table, network_table = (ROOT / "docs/configuration.md").read_text().split("## `MODEL.NET")
    patterns = []
    for table, prefix in ((main_table, ""), (network_table, "MODEL.NETWORK.")):
        for key in re.findall(r"`([A-Z_\d]+(?:\.[A-Z_*{},\d]+)*)`", table):
            stem, choices = re.fullmatch(r"([^{]*)\{?([^}]*)\}?", key).groups()
            patterns += [prefix + stem + choice for choice in choices.split(",")]
    keys = dict(flatten_config(DEFAULTS))
    assert [key for key in keys if not any(fnmatch(key, pattern) for pattern in patterns)] == []


def test_api_reference_is_up_to_date():
    assert OUTPUT_PATH.read_text() == generate_api_reference()
