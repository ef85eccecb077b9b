"""Export in labelme format."""

import json


def test_labelme_writes_each_component_with_smaller_objects_last(result_saver):
    content = json.loads((result_saver("labelme") / "images/a.json").read_bytes())
    assert [(shape["label"], shape["group_id"]) for shape in content["shapes"]] == [
        *(("sky", 300), ("sky", 300), ("person", 3), ("shirt", 7))
    ]
    assert (content["imagePath"], content["imageData"]) == ("a.png", None)
