"""Parsing class lists from files, Python values and command-line strings."""

import pytest

from eovsam.errors import InputError
from eovsam.structures.vocabulary import to_vocabulary
from eovsam.text.class_list_file import read_class_file

EXPECTED_SYNONYMS = (("dog",), ("sofa", "couch"), ("traffic light",))


@pytest.mark.parametrize(
    "classes",
    [
        "dog, sofa|couch,traffic  light,",
        ["dog", ["sofa", "couch"], "traffic light"],
        (" dog", "sofa | couch", ("traffic light",)),
        *(f"dog{comma}sofa|couch{comma} traffic light" for comma in "\uff0c\u3001\u060c"),
    ],
)
def test_as_vocabulary_accepts_strings_and_sequences(classes):
    assert to_vocabulary(classes).synonyms == EXPECTED_SYNONYMS


@pytest.mark.parametrize(
    "classes", ["", " , ", [], ["dog", ""], ["dog", 3], ["x" * 501], ["x"] * 10_001, None]
)
def test_as_vocabulary_with_invalid_list_raises(classes):
    with pytest.raises(InputError):
        to_vocabulary(classes)


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("dog\nsofa|couch\ntraffic light", None),
        ("\ufeff\r\n# mine\r\ndog \r\nsofa, couch\r\n\r\ntraffic light\r\n\r\n", None),
        ("dog, sofa|couch, traffic light\n", None),
        ("dog;;\nsofa;couch;\n;;\ntraffic light;;\n", None),
        ('Class\ndog\n"sofa, couch"\ntraffic light', None),
        ("My classes:\n- dog\n- sofa|couch\n- traffic light", None),
        ("1. dog\n2. sofa|couch\n3. traffic light", None),
        ('["dog", ["sofa", "couch"], "traffic light"]', None),
        ("dog\uff0csofa|couch\u3001traffic light", None),
        ("dog\nsofa\uff0ccouch\ntraffic light", None),
        ("Labels\nid,name\n1,dog\n2,sofa|couch\n7,traffic light", (1, 2, 7)),
        ("description,class\nA pet,dog\nA seat,sofa|couch\nA signal,traffic light", None),
        ('{"classes": {"10": "traffic light", "0": "dog", "2": "sofa|couch"}}', (0, 2, 10)),
        ("Pixel Value, Class\n0, dog\n1, sofa|couch\n2, traffic light", (0, 1, 2)),
        ("# label:color_rgb\ndog:0,0,0::\nsofa|couch:9,9,9::\ntraffic light:1,2,3::", None),
        ("```\n1,dog\n\n2,sofa|couch\n7,traffic light\n```", (1, 2, 7)),
        ("dog:::\nsofa|couch:::\ntraffic light:::", None),
        ("__ignore__\ndog\nsofa|couch\ntraffic light", None),
        ("-1,dog,0,0,0\n0,sofa|couch,9,9,9\n1,traffic light,1,2,3", (-1, 0, 1)),
        ("64 128 64\tdog\n0 0 0\tsofa|couch\n1 2 3\ttraffic light", None),
        ("label,name,colour\n4,dog,#ff0000\n5,sofa|couch,#00ff00\n6,traffic\tlight,red", (4, 5, 6)),
        ("1 dog\n2 sofa|couch\n7 traffic light", (1, 2, 7)),
        ("0:dog\n1:sofa,couch\n2:traffic light", (0, 1, 2)),
        ("dog\t3\nsofa|couch\t4\ntraffic light\t5", (3, 4, 5)),
        ("Survey;;\n\nID;Name;Synonyms\n1;dog;\n2;sofa;couch\n7;traffic light;", (1, 2, 7)),
        ("Idx\tRatio\tName\n1\t0.5\tdog\n2\t0.3\tsofa, couch\n3\t0.2\ttraffic light", (1, 2, 3)),
    ],
)
def test_supported_file_formats_give_same_classes(tmp_path, text, ids):
    (tmp_path / "names.txt").write_text(text, encoding="utf-8", newline="")
    vocabulary = read_class_file(tmp_path / "names.txt")
    assert (vocabulary.synonyms, vocabulary.ids) == (EXPECTED_SYNONYMS, ids)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("dog".encode("utf-16"), "not UTF-8"),
        (b"\n\n", "class list is empty"),
        (b"Survey\n\ndog\ncat\n", "a title or a class"),
        (b"0 dog\n1 cat\nbird", "'bird' has no integer id"),
        (b"id,name", "class list is empty"),
        (b"1 dog\n1 cat", "Two classes have the id 1"),
        (b"dog 1\ncat 2", "ends 'dog 1' could be an id"),
        (b"30 zone\n50 zone", "30 could be an id"),
        (b"name\nlogo\nphoto", "'name' could be a header or a class"),
        (b"object,color\ndog,red\ncat,blue", "'object, color' could be a header or a class"),
        (b"Survey\nname,color\ndog,red", "'name, color' could be a header or a class"),
        (b"Tier,Farbe\ndog,#ff0000\ncat,#00ff00", "'Tier, Farbe' could be a header"),
        (b"class,label\npet,dog", "'class, label' has several name columns"),
        (b"dog,255,0,0,255\ncat,0,255,0,255", "cannot infer the columns"),
        (b"bottle, glass\nbottle, plastic", "would both be 'bottle'"),
        (b'{"classes": {"dog": 0}}', "'dog' of `classes` is not an integer id"),
        (b'{"classes": "dog"}', "JSON must be a list"),
    ],
)
def test_ambiguous_or_malformed_file_raises(tmp_path, content, message):
    (tmp_path / "names.txt").write_bytes(content)
    with pytest.raises(InputError, match=message):
        read_class_file(tmp_path / "names.txt")


@pytest.mark.parametrize(
    "names",
    [
        ("logo", "photo", "name", "signature"),
        ("description", "price", "logo"),
        ("speed limit 30", "speed limit 50"),
        ("speed limit 30", "stop", "speed limit 50"),
        ("7 up", "cola", "water"),
        ("route 66",),
    ],
)
@pytest.mark.parametrize("separator", ["\n", ", "])
def test_names_resembling_headers_or_ids_are_classes(tmp_path, names, separator):
    (tmp_path / "names.txt").write_text(separator.join(names))
    vocabulary = read_class_file(tmp_path / "names.txt")
    assert (vocabulary.labels, vocabulary.ids) == (names, None)


@pytest.mark.parametrize(
    ("file_name", "text", "labels"),
    [
        ("a.txt", "name|\nlogo", ("name", "logo")),
        ("a.csv", "Name\nlogo\nphoto", ("logo", "photo")),
        ("a.txt", "class\nboeing 747\nairbus 380", ("boeing 747", "airbus 380")),
        ("a.txt", "class\n30 zone\n50 zone", ("30 zone", "50 zone")),
        ("a.csv", "name,remarks\nlogo,small", ("logo",)),
        ("a.txt", "30,zone\n50,zone", ("zone", "zone")),
    ],
)
def test_ambiguous_file_parses_after_suggested_fix(tmp_path, file_name, text, labels):
    (tmp_path / file_name).write_text(text)
    assert read_class_file(tmp_path / file_name).labels == labels


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("data.yaml", "names: ['bottle, glass', 'bottle, plastic']"),
        ("a.json", '["bottle, glass", "bottle, plastic"]'),
        (
            "a.json",
            '{"categories": [{"id": 1, "name": "bottle, glass"},'
            '{"id": 2, "name": "bottle, plastic"}]}',
        ),
    ],
)
def test_list_item_keeps_commas(tmp_path, file_name, text):
    (tmp_path / file_name).write_text(text)
    assert read_class_file(tmp_path / file_name).synonyms == (
        ("bottle, glass",),
        ("bottle, plastic",),
    )
    assert to_vocabulary(["dog, cat"]).synonyms == (("dog, cat",),)


def test_spreadsheet_error_suggests_csv(tmp_path):
    (tmp_path / "names.xlsx").write_bytes(b"PK\3\4\0")
    with pytest.raises(InputError, match="Save it as CSV"):
        read_class_file(tmp_path / "names.xlsx")


def test_line_break_inside_cell_raises(tmp_path):
    (tmp_path / "names.csv").write_text('name\n24" monitor\n"traffic\nlight"\n')
    with pytest.raises(InputError, match="'\"traffic' is not closed"):
        read_class_file(tmp_path / "names.csv")
