"""Tests of saving edits, including conflicting and concurrent ones."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from eovsam.errors import EovsamError
from eovsam.server.annotation.schemas import AnnotationUpdate, ImageFingerprint
from eovsam.server.annotation.store import AnnotationStore
from tests.server.helpers import build_box_object

IMAGE_PATH = Path("a/cat.jpg")
FINGERPRINT = ImageFingerprint(width=451, height=300, sha256="0")
CAT = build_box_object("a", "cat", (10, 10, 90, 90))


def save_update(store, edit_id, base_revision, objects):
    update = AnnotationUpdate(
        edit_id=edit_id,
        base_revision=base_revision,
        photo=FINGERPRINT,
        checked=False,
        objects=objects,
    )
    return store.save_annotations(IMAGE_PATH, update)


def test_stale_or_repeated_update_is_not_written(store):
    assert not store.directory.exists()
    saved = save_update(store, "first", 0, [CAT])
    assert (saved.revision, saved.edit_ids, saved.objects) == (1, ("first",), (CAT,))
    assert save_update(store, "stale", 0, []) == saved
    assert save_update(store, "first", 1, []) == saved
    assert AnnotationStore(store.directory).load_annotations(IMAGE_PATH) == saved


@pytest.mark.parametrize("other", [CAT, build_box_object("b", "cat", (0, 0, 5, 5), (9, 9))])
def test_update_with_duplicate_id_or_other_mask_size_is_invalid(store, other):
    with pytest.raises(ValueError, match=r"unique ids|photo's size"):
        save_update(store, "first", 0, [CAT, other])


def test_concurrent_updates_are_all_saved(store):
    objects = [build_box_object(str(index), "cat", (index, index, 50, 50)) for index in range(8)]

    def insert_object(item):
        own_store = AnnotationStore(store.directory)
        latest = own_store.load_annotations(IMAGE_PATH)
        while item.id not in latest.edit_ids:
            latest = save_update(own_store, item.id, latest.revision, [*latest.objects, item])

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(insert_object, objects))
    assert set(store.load_annotations(IMAGE_PATH).objects) == set(objects)


@pytest.mark.parametrize("content", ['{"format": 3}', '{"format": 1, "obj', "", "[]"])
def test_newer_or_invalid_file_is_not_overwritten(store, content):
    save_update(store, "first", 0, [CAT])
    path = store.directory / "photos/a/cat.jpg.json"
    path.write_text(content)
    with pytest.raises(EovsamError, match=r"Upgrade|damaged"):
        save_update(store, "second", 1, [])
    assert path.read_text() == content


def test_format_1_files_load_with_all_fields(store):
    mask = {"size": [2, 2], "counts": "13"}
    item = {
        "id": "a",
        "name": "dog",
        "mask": mask,
        "score": 0.5,
        "origin": {"name": "cat", "mask": mask},
        "removed": False,
    }
    annotations = {
        "format": 1,
        "revision": 3,
        "photo": {"width": 2, "height": 2, "sha256": "0"},
        "checked": True,
        "objects": [item],
    }
    entry = {"name": "dog", "synonyms": ["dog", "pup"], "is_thing": True, "id": 7, "colour": 2}
    entry["examples"] = [{"photo": "a/cat.jpg", "id": "a"}]
    settings = {"format": 1, "classes": [entry], "threshold": 0.3}
    (store.directory / "photos/a").mkdir(parents=True)
    (store.directory / "photos/a/cat.jpg.json").write_text(json.dumps(annotations))
    (store.directory / "project.json").write_text(json.dumps(settings))
    loaded = store.load_annotations(IMAGE_PATH).model_dump(mode="json", exclude_unset=True)
    assert loaded == annotations | {"format": 2}
    assert store.load_settings().model_dump(mode="json") == settings
