"""Console output."""

import io

from eovsam.utils.progress import print_safely


def test_print_safely_escapes_unencodable_characters(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "cp1252", write_through=True)
    monkeypatch.setattr("sys.stdout", stream)
    print_safely("é猫")
    assert stream.buffer.getvalue() == b"\xe9\\u732b\n"
