"""Parsing of input lists and tables."""

from pathlib import Path

import pytest
from PIL import Image

from eovsam.batch.file_lists import read_file_list
from eovsam.errors import InputError

NAMES = "images/a, b.jpg", "images/café.png"


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("lists/images").mkdir(parents=True)


def parse_list(data, name="list.txt"):
    Path("images").mkdir(exist_ok=True)
    for path in NAMES:
        Path(path).touch()
    Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    paths, errors = read_file_list(Path(name))
    return [path.resolve().relative_to(Path.cwd()).as_posix() for path in paths], errors


@pytest.mark.parametrize(
    "data",
    [
        "images/a, b.jpg\nimages/café.png",
        "images/a, b.jpg\0images/café.png\0",
        "images/a, b.jpg\r\n\r\nimages/café.png\r\n".encode("utf-16"),
        '\ufeff"images\\a, b.jpg"\r  ./images/cafe\u0301.png \r',
        'My images\nid,file\n1,"images/a, b.jpg"\n,\n2,images/café.png\n',
        "file;note\nimages/a, b.jpg;images\n# images/old.jpg\nimages/café.png;\n",
    ],
)
def test_read_file_list_any_encoding_or_layout_returns_paths(data):
    assert parse_list(data) == (list(NAMES), [])


def test_read_file_list_resolves_uris_and_list_relative_paths():
    assert parse_list(Path(NAMES[1]).absolute().as_uri())[0] == [NAMES[1]]
    assert parse_list("../images/café.png", "lists/a.txt")[0] == [NAMES[1]]
    assert parse_list("images/café.png", "lists/a.txt")[0] == [NAMES[1]]
    Path("lists", NAMES[1]).touch()
    with pytest.raises(InputError, match="both the working directory and lists"):
        parse_list("images/café.png", "lists/a.txt")


@pytest.mark.parametrize("data", ["", "path\n", "missing.jpg", '"images/a, b.jpg",images/café.png'])
def test_read_file_list_empty_or_ambiguous_raises(data):
    with pytest.raises(InputError):
        parse_list(data)


def test_job_missing_listed_file_is_reported_and_skipped(mocked_command):
    Image.new("RGB", (9, 9)).save("images/unlisted.png")
    arguments = "--classes", "cat", "--output", "out"
    output = mocked_command(
        "--files-from", "-", *arguments, input="missing.jpg\nimages/cat.png\n", exit_code=1
    )
    assert "Line 1 of the list -: 'missing.jpg' does not exist" in output
    assert "1 segmented, 1 listed but missing" in output
    Path("list.txt").write_text("images/cat.png\nimages/cat.png\n")
    assert "\n1 done before" in mocked_command("list.txt", *arguments)
    assert "No inputs" in mocked_command(*arguments, exit_code=2)
