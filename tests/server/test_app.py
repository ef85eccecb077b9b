"""Tests of application startup, directly and through `eovsam serve` and `eovsam app`."""

import re
import warnings

import pytest
from typer.testing import CliRunner

from eovsam import Segmenter
from eovsam.cli import app as app_command
from eovsam.cli.main import app
from eovsam.server.app import build_app, build_server
from eovsam.server.sockets import create_listener
from tests.server.helpers import create_client, create_page_client


def test_startup_and_openapi_page_emit_no_warnings(executor, image_directory):
    with warnings.catch_warnings(record=True, action="always") as caught_warnings:
        api_client = create_client(build_app(executor, token="a-long-enough-token"))
        for client in (api_client, create_page_client(executor, image_directory)):
            build_server(client.app).config.load()
            with client:
                for path in ("/docs", "/openapi.json"):
                    client.get(f"http://127.0.0.1{path}").raise_for_status()
    # The garbage collector may emit a ResourceWarning for another test's objects at any time.
    assert [str(item) for item in caught_warnings if item.category is not ResourceWarning] == []


def test_openapi_page_loads_only_local_assets(executor):
    client = create_client(build_app(executor))
    links = re.findall(r'(?:src|href)="([^"]+)"', client.get("/docs").text)
    assert links and all(link[0] == "/" and client.get(link).is_success for link in links)
    paths = client.get("/openapi.json").json()["paths"]
    assert "multipart/form-data" in paths["/api/segment"]["post"]["requestBody"]["content"]


@pytest.fixture
def command_runner(segmenter, monkeypatch, tmp_path):
    """A function that runs a command, and returns its output and a client for its application."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("EOVSAM_TOKEN", raising=False)
    monkeypatch.setattr(Segmenter, "from_pretrained", lambda *_, **__: segmenter)

    def run_command(*arguments):
        served_apps = []
        monkeypatch.setattr(
            "eovsam.server.app.run_server", lambda served_app, _: served_apps.append(served_app)
        )
        output = CliRunner().invoke(app, arguments, catch_exceptions=False).output
        return output, create_client(served_apps[0]) if served_apps else None

    return run_command


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["serve", "--host", "0.0.0.0"], "EOVSAM_TOKEN"),
        (["serve", "--token", "short"], "16 or more"),
        (["serve", "--folder", "absent"], "not a directory"),
        (["app", "absent"], "does not exist"),
        (["app", "images", "--labels", "images/cat.jpg/labels"], "--labels"),
    ],
)
def test_command_with_invalid_options_does_not_start(
    command_runner, image_directory, arguments, message
):
    output, client = command_runner(*arguments)
    assert message in output and client is None


def test_serve_command_reports_port_in_use(command_runner):
    with create_listener("127.0.0.1", [0]) as listener:
        assert "in use" in command_runner("serve", "--port", str(listener.getsockname()[1]))[0]


def test_app_command_on_public_host_generates_token(command_runner, image_directory, monkeypatch):
    monkeypatch.setattr(
        app_command, "create_listener", lambda *_: create_listener("127.0.0.1", [0])
    )
    arguments = "app", "images/cat.jpg", "--host", "0.0.0.0", "--classes", "cat"
    output, client = command_runner(*arguments)
    assert client.get("/api/page/project").status_code == 401
    client.headers["Authorization"] = "Bearer " + re.search(r"#token=(\S+)", output)[1]
    project = client.get("/api/page/project").json()
    assert [entry["name"] for entry in project["classes"] + project["images"]] == ["cat", "cat.jpg"]
    assert client.get("/api/page/preview?image_key=more/person.tif").status_code == 404
