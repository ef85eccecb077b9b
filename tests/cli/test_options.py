"""Parsing and validation of command-line arguments."""

import pytest
from PIL import Image
from typer.testing import CliRunner

from eovsam import Segmenter
from eovsam.cli.main import app
from eovsam.errors import InputError


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["images"], "Specify exactly one of"),
        (["images", "--classes", "a", "--vocabulary", "voc20"], "Specify exactly one of"),
        (["images", "--vocabulary", "voc"], "voc20"),
        (["absent", "--classes", "a"], "does not exist"),
        (["images/deep", "--classes", "a"], "No images"),
    ],
)
def test_segment_invalid_arguments_print_cause(segment_command, arguments, message):
    assert message in segment_command(*arguments, exit_code=2)


@pytest.mark.parametrize("command", [["segment", "a.png"], ["export"], ["app"], ["serve"]])
def test_protocol_option_is_validated_by_every_command(command, tmp_path, monkeypatch):
    def abort_loading(model, protocol, **_):
        raise InputError(f"Loading with {protocol}")

    def run_command(protocol):
        flags = ["--classes", "cat"] if command[0] in ("segment", "export") else ["--port", "0"]
        return CliRunner().invoke(app, [*command, *flags, "--protocol", protocol]).output

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(Segmenter, "from_pretrained", abort_loading)
    Image.new("RGB", (8, 8)).save("a.png")
    assert "Loading with release" in run_command("release")
    assert "Loading" not in run_command("paper")
