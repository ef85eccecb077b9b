"""Candidate phrases from files, the built-in lists and a mock OpenAI-compatible endpoint."""

import http.server
import json
import threading
from functools import partial
from types import SimpleNamespace

import pytest

from eovsam.calibration.candidate_phrases import add_generated_phrases, add_listed_phrases
from eovsam.data.datasets.benchmarks import BENCHMARKS
from eovsam.engine.config import CONFIG_DIRECTORY, load_config
from eovsam.errors import InputError
from eovsam.structures.vocabulary import load_builtin_vocabulary, to_vocabulary

CLASSES = to_vocabulary("road, low vegetation, road")
EXPECTED_SYNONYMS = (("road", "street", "lane"), ("low vegetation", "grass"), ("road", "track"))


@pytest.mark.parametrize(
    "text",
    [
        "road, street, lane # mine\n\nlow vegetation, grass,,\nroad, track",
        '\ufeffLow Vegetation: ["grass"]\r\nRoad -> street | lane; Street\r\nroad\ttrack\r\n',
        "road;street;lane\nlow vegetation;grass;\nroad;track;\n;;",
    ],
)
def test_phrase_file_formats_give_same_synonyms(tmp_path, text):
    (tmp_path / "phrases.txt").write_text(text, encoding="utf-8", newline="")
    assert add_listed_phrases(CLASSES, str(tmp_path / "phrases.txt")).synonyms == EXPECTED_SYNONYMS


def test_unknown_names_match_by_position_only_in_complete_file(tmp_path):
    (tmp_path / "phrases.txt").write_text("street, lane\ngrass\ntrack")
    assert add_listed_phrases(CLASSES, str(tmp_path / "phrases.txt")).synonyms == EXPECTED_SYNONYMS
    (tmp_path / "phrases.txt").write_text("raod, lane")
    with pytest.raises(InputError, match="'raod', which is not a class"):
        add_listed_phrases(CLASSES, str(tmp_path / "phrases.txt"))


def test_builtin_lists_cover_all_benchmark_classes():
    configs = [
        cfg
        for cfg in map(load_config, (CONFIG_DIRECTORY / "conceptbank").iterdir())
        if cfg.DATASETS.TRAIN
    ]
    assert len(configs) == 12
    for cfg in configs:
        vocabulary = load_builtin_vocabulary(BENCHMARKS[cfg.DATASETS.TRAIN[0]].vocabulary)
        labels_only = to_vocabulary(label.split(",") for label in vocabulary.labels)
        extended = add_listed_phrases(labels_only, cfg.CALIBRATION.PHRASES)
        assert [names for names in extended.synonyms if len(names) < 3] == []
        assert cfg.CALIBRATION.BACKGROUND in ("", *vocabulary.labels)


def build_response(content, **choice):
    return {"choices": [{"message": {"content": content}} | choice]}


@pytest.fixture
def endpoint():
    """A mock that returns `response`, or status 400 for `rejected_options`, as OpenAI does."""
    state = SimpleNamespace(requests=[], rejected_options=(), response=build_response('["lane"]'))

    class MockEndpointHandler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.requests.append((self.path, str(self.headers), body))
            rejected = [option for option in state.rejected_options if option in body]
            self.send_response(400 if rejected else 200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            error = {"error": {"message": f"Unsupported parameter: {rejected[:1]}"}}
            self.wfile.write(json.dumps(error if rejected else state.response).encode())

    with http.server.HTTPServer(("127.0.0.1", 0), MockEndpointHandler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/v1"
        state.generate_phrases = partial(
            add_generated_phrases, to_vocabulary("road, car"), url, "small"
        )
        yield state
        server.shutdown()


def test_request_has_class_names_and_no_openai_credentials(endpoint, monkeypatch):
    for variable in ("OPENAI_API_KEY", "OPENAI_ORG_ID", "OPENAI_PROJECT_ID"):
        monkeypatch.setenv(variable, "secret")
    endpoint.response = build_response(
        '<think>Not "tarmac".</think>Sure:\n'
        '```json\n{"phrases": ["Lane", "lane", "Road", "car", "path", "third"]}```'
    )
    assert endpoint.generate_phrases("Dashcam.", count=2).synonyms[0] == ("road", "Lane", "path")
    path, headers, body = endpoint.requests[0]
    assert path == "/v1/chat/completions"
    assert "secret" not in headers
    assert "road; car.\nDashcam." in body["messages"][0]["content"]
    assert body["temperature"] == 0


@pytest.mark.parametrize(
    ("rejected_options", "request_count"),
    [(["max_tokens"], 2), (["max_tokens", "temperature"], 3), (["max_completion_tokens"], 3)],
)
def test_rejected_option_is_sent_only_once(endpoint, rejected_options, request_count):
    endpoint.rejected_options = rejected_options
    assert endpoint.generate_phrases().synonyms[0] == ("road", "lane")
    assert len(endpoint.requests) == request_count


@pytest.mark.parametrize(
    ("response", "message"),
    [
        ({"choices": []}, "no choices"),
        ({"error": {"message": "Out of credit"}}, "no choices.*Out of credit"),
        ({"choices": [{}]}, "is empty"),
        (build_response(None), "is empty"),
        (build_response("", finish_reason="length"), "finish reason: length"),
        (build_response("I cannot help."), "no new phrase.*I cannot help"),
    ],
)
def test_response_without_phrases_raises(endpoint, response, message):
    endpoint.response = response
    with pytest.raises(InputError, match=message):
        endpoint.generate_phrases()
