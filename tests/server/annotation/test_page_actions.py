"""Browser tests of what each action applies to. A mock predicts the objects."""

from pathlib import Path

import pytest
from PIL import Image
from playwright.sync_api import expect

from eovsam.server.annotation.schemas import PredictedObject
from eovsam.server.annotation.suggestions import ObjectSuggester
from tests.server.helpers import build_box_object, save_objects

CAT_PATH = Path("cat.jpg")


@pytest.fixture(autouse=True)
def mock_predictions(monkeypatch):
    """Predict one square for each class, in `cat.jpg` only."""

    def predict_squares(_, image_file, classes, __):
        boxes = [(30 * index, 10, 30 * index + 25, 35) for index in range(len(classes))]
        return [
            PredictedObject(name=entry.name, mask=build_box_object("a", "a", box).mask, score=0.9)
            for entry, box in zip(classes, boxes, strict=True)
            if image_file.relative_path == CAT_PATH
        ]

    monkeypatch.setattr(ObjectSuggester, "predict_all_classes", predict_squares)


@pytest.fixture
def driver(server_factory, driver_factory, client):
    client.post("/classes", json={"text": "cat, dog"})
    with server_factory() as url:
        page_driver = driver_factory(url)
        page_driver.page.route("**/model/attention?*", lambda route: route.abort())
        expect(page_driver.object_names).to_have_text(["cat", "dog"])
        yield page_driver


def defer_requests(page, url_pattern):
    """Return a list that collects the matching requests, which stay unanswered."""
    routes = []
    page.route(url_pattern, lambda route: routes.append(route))
    return routes


def test_undo_from_another_image_restores_suggestion(driver, store):
    for key in ("ArrowDown", "Delete", "ArrowRight"):
        driver.press_key(key)
    driver.assert_text_visible("512 × 512")  # noqa: RUF001
    driver.press_key("Control+z")
    expect(driver.object_names).to_have_text(["cat", "dog"])
    driver.wait_until_idle()
    driver.page.dblclick("#mark-checked")
    expect(driver.page.locator("#checked-summary")).to_have_text("1 of 2 checked")
    assert [item.name for item in store.load_annotations(CAT_PATH).objects] == ["cat", "dog"]


def test_actions_during_prompt_apply_to_what_was_shown(driver, store):
    routes = defer_requests(driver.page, "**/model/select?*")
    driver.press_key("ArrowDown")
    driver.press_key("a")
    with driver.page.expect_request("**/model/select?*"):
        driver.click_point(200, 200, click_count=2)
    driver.press_key("Delete")
    driver.press_key("Enter")
    driver.assert_text_visible("The masks are not ready yet")
    found = build_box_object("a", "object", (150, 150, 250, 250))
    routes[0].fulfill(json=found.model_dump(mode="json", include={"name", "mask"}))
    expect(driver.object_names).to_have_text(["object", "dog"])
    driver.press_key("1")
    expect(driver.object_names).to_have_text(["cat", "dog"])
    driver.wait_until_idle()
    assert len(routes) == 1 and not store.load_annotations(CAT_PATH).checked


def test_rename_undo_removes_its_class_and_row_keeps_focus(driver):
    page = driver.page
    page.locator("#object-list .row").last.press("Enter")
    expect(page.locator("#object-list .row[aria-pressed=true]")).to_be_focused()
    driver.submit_text("#rename-input", "<b>person</b>")
    expect(page.locator("#class-list .remove")).to_have_count(3)
    expect(page.locator("#class-list .name").last).to_have_text("<b>person</b>")
    driver.press_key("Control+z")
    expect(page.locator("#class-list .name")).to_have_text(["cat", "dog"])


def test_new_class_and_selected_row_stay_in_view(server_factory, driver_factory, client):
    names = [
        "bench",
        "bird",
        "boat",
        "book",
        "bottle",
        "bowl",
        "bus",
        "cake",
        "car",
        "cat",
        "chair",
        "clock",
        "cow",
    ]
    client.post("/classes", json={"text": ",".join(names)})
    with server_factory() as url:
        driver = driver_factory(url)
        page = driver.page
        page.set_viewport_size({"width": 1280, "height": 800})
        driver.submit_text("#class-input", "dog")
        expect(driver.object_names).to_have_count(14)
        expect(page.locator("#class-list li").last).to_be_in_viewport(ratio=0.9)
        driver.press_key("ArrowUp")
        expect(page.get_by_alt_text("Similarity map")).to_be_in_viewport(ratio=1)
        expect(page.locator("#object-list li").last).to_be_in_viewport(ratio=0.9)


def test_changed_image_needs_a_decision_before_any_edit(
    server_factory, driver_factory, client, image_directory, store
):
    save_objects(client, "cat.jpg", [build_box_object("a", "cat", (10, 20, 50, 40))], checked=True)
    with Image.open(image_directory / CAT_PATH) as image:
        enlarged = image.resize((902, 600))
    enlarged.save(image_directory / CAT_PATH)
    with server_factory() as url:
        driver = driver_factory(f"{url}/?photo=cat.jpg")
        driver.assert_text_visible("Do the masks still fit?")
        driver.page.click("#reopen")
        driver.assert_text_visible("First keep or remove")
        driver.page.click("#keep-masks")
        driver.wait_until_idle()
        expected = build_box_object("a", "cat", (20, 40, 100, 80), (600, 902))
        assert store.load_annotations(CAT_PATH).objects == (expected,)

        enlarged.rotate(90, expand=True).save(image_directory / CAT_PATH)
        driver.page.reload()
        driver.assert_text_visible("rotated or cropped")
        driver.page.click("#remove-masks")
        driver.wait_until_idle()
    annotations = store.load_annotations(CAT_PATH)
    assert (annotations.checked, annotations.objects) == (False, ())
