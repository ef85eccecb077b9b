"""The class list and the summary that `eovsam segment` prints."""

import json

from PIL import Image

from eovsam.cli import options
from eovsam.structures.vocabulary import Vocabulary


def test_class_list_shows_ids_and_synonyms(mocked_command, monkeypatch):
    synonyms = ("sofa", "couch"), ("bottle, glass",), ("tree",)
    labels = "sofa", "bottle, glass", "tree-merged"
    vocabulary = Vocabulary(synonyms, (None, None, False), labels, (4, 0, 9))
    monkeypatch.setattr(options, "parse_class_options", lambda *_: vocabulary)
    assert (
        "3 classes:\n"
        '    0  "sofa" (id 4; also "couch")\n'
        '    1  "bottle, glass" (id 0)\n'
        '    2  "tree-merged" (id 9; stuff; prompted as "tree")\n'
    ) in mocked_command("images")


def test_summary_includes_existing_results_and_absent_classes(mocked_command):
    arguments = "images", "--classes", "bus, dog, cat", "--output", "out"
    assert '"cat": 1 object in 1 image\nNever found: "bus", "dog"\n' in mocked_command(*arguments)
    Image.new("RGB", (8, 8)).save("images/other.png")
    assert '"cat": 2 objects in 2 images\n' in mocked_command(*arguments)


def test_summary_of_847_classes_is_truncated_and_file_is_complete(mocked_command, tmp_path):
    output = mocked_command("images", "--vocabulary", "ade20k_847", "--output", "out")
    assert len(output.splitlines()) < 40
    assert "and 821 more" in output
    counts = json.loads((tmp_path / "out/eovsam-summary.json").read_bytes())
    assert [entry["images"] for entry in counts] == [0] * 846 + [1]
