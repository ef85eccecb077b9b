"""End-to-end tests of the annotation page in Chromium."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps
from playwright.sync_api import expect
from pycocotools import mask as coco_mask

from eovsam import Segmenter
from eovsam.inference.predictors.sam3 import Sam3Predictor
from eovsam.server.annotation.app import build_annotation_app
from eovsam.server.annotation.image_repository import ImageRepository
from eovsam.server.annotation.store import AnnotationStore
from eovsam.server.model_executor import ModelExecutor
from tests.inference.predictors.test_sam3 import predictor  # noqa: F401 (fixture: a tiny SAM 3)
from tests.server.helpers import build_box_object, encode_mask, serve_in_thread

CAT_PATH = Path("cat.jpg")


def test_annotation_workflow_exports_stored_objects(
    server_factory, driver_factory, segmenter, image_directory, store
):
    original_bytes = (image_directory / CAT_PATH).read_bytes()
    with server_factory() as url:
        driver = driver_factory(url)
        page = driver.page
        driver.assert_text_visible("Type names above")
        driver.submit_text("#class-input", " , ")
        driver.assert_text_visible("The class list is empty")
        classes = "bicycle, cat"
        driver.submit_text("#class-input", classes)
        expect(page.locator("#class-list li").first).to_contain_text("bicyclenot found")
        for threshold in (0.95, 0.3):
            page.fill("#threshold", str(threshold))
            result = segmenter(image_directory / CAT_PATH, classes, threshold=threshold)
            expect(driver.object_names).to_have_text([segment.name for segment in result.segments])
        driver.click_point(220, 150)
        for alt_text in ("Attention map", "Similarity map"):
            expect(page.get_by_alt_text(alt_text)).to_be_in_viewport(ratio=1)

        driver.submit_text("#rename-input", "dog")
        driver.assert_object_detail("corrected")
        driver.press_key("Delete")
        driver.assert_text_visible("Restore 1 deleted")
        page.fill("#threshold", "0.25")
        driver.wait_until_idle()
        expect(driver.object_names.filter(has_text=re.compile("cat|dog"))).to_have_count(0)
        driver.press_key("Control+z")
        driver.assert_object_detail("corrected")
        page.get_by_label("Remove dog").click()
        driver.assert_text_visible("not listed")
        page.reload()
        driver.assert_object_detail("corrected")
        expect(page.locator("#threshold-value")).to_have_text("0.25")
        driver.wait_until_idle()

        driver.press_key("Enter")
        expect(page.locator("#image-name")).to_have_text("more/person.tif")
        driver.wait_until_idle()
        driver.press_key("a")
        driver.drag_pointer((150, 15), (300, 180))
        driver.assert_object_detail("added")
        driver.drag_pointer((150, 15), (300, 180))
        driver.assert_text_visible("That object is labelled already.")
        driver.click_point(420, 420, click_count=2)
        driver.assert_object_detail("added", 2)
        driver.click_point(300, 470, button="right")
        driver.press_key("ArrowLeft")
        expect(page.locator("#reopen")).to_be_visible()
        page.click("#show-export")
        with page.expect_download() as download:
            page.click("#export-start")
        coco = json.loads(zipfile.ZipFile(download.value.path()).read("annotations.json"))
    stored_objects = store.load_annotations(CAT_PATH).active_objects
    assert stored_objects[0].name == "dog"
    exported_masks = [entry["segmentation"] for entry in coco["annotations"]]
    assert exported_masks == [item.mask.rle for item in stored_objects]
    assert len(store.load_annotations(Path("more/person.tif")).active_objects) == 2
    assert (image_directory / CAT_PATH).read_bytes() == original_bytes


def test_few_shot_example_yields_suggestions_in_next_image(
    server_factory, driver_factory, image_directory
):
    with Image.open(image_directory / CAT_PATH) as image:
        ImageOps.mirror(image).save(image_directory / "mirrored.jpg")
    with server_factory() as url:
        driver = driver_factory(url)
        driver.wait_until_idle()
        driver.press_key("a")
        driver.drag_pointer((5, 5), (400, 295))
        driver.submit_text("#rename-input", "zq7")
        expect(driver.object_names).to_have_text(["zq7"])
        driver.press_key("t")
        driver.assert_text_visible("1 example")
        driver.press_key("ArrowRight")
        expect(driver.page.locator("#image-name")).to_have_text("mirrored.jpg")
        expect(driver.object_names.first).to_have_text("zq7")
        driver.press_key("Control+z")
        expect(driver.page.locator("#class-list")).not_to_contain_text("example")


def test_concurrent_users_merge_edits_and_report_conflict(server_factory, driver_factory, store):
    with server_factory() as url:
        drivers = driver_factory(url), driver_factory(url)
        for driver, name, y in zip(drivers, ("dog", "bicycle"), (50, 250), strict=True):
            driver.wait_until_idle()
            driver.paint_new_object((20, y), (90, y))
            driver.submit_text("#class-input", name)
        for driver in drivers:
            driver.assert_object_detail("added", 2)
            expect(driver.page.locator("#class-list .remove")).to_have_count(2)

        first_driver, stale_driver = drivers
        stale_driver.page.route("**/project?*", lambda route: route.abort())
        for driver, name in ((first_driver, "dog"), (stale_driver, "bicycle")):
            driver.press_key("v")
            driver.press_key("Escape")
            driver.click_point(50, 50)
            driver.submit_text("#rename-input", name)
            if driver is first_driver:
                expect(driver.object_names.first).to_have_text("dog")
                driver.wait_until_idle()
        stale_driver.assert_text_visible("Someone else has changed that object")
    stored_objects = store.load_annotations(CAT_PATH).active_objects
    assert [item.name for item in stored_objects] == ["dog", "object"]


def test_pending_edit_is_saved_after_restart_with_new_token(server_factory, driver_factory, store):
    with server_factory(token="the-first-long-token") as url:
        driver = driver_factory(f"{url}/#token=the-first-long-token")
        driver.wait_until_idle()
        for object_count, y in enumerate((50, 250), 1):
            driver.paint_new_object((20, y), (90, y))
            driver.assert_object_detail("added", object_count)
        driver.wait_until_idle()
    assert "token" not in driver.page.url
    driver.press_key("Delete")
    driver.drag_pointer((200, 50), (290, 50))
    driver.assert_text_visible("2 edits not saved yet")
    driver.assert_text_visible("eovsam is not answering")
    with server_factory(int(url.rpartition(":")[2]), "the-second-long-token"):
        driver.page.reload()
        driver.assert_text_visible("This page needs its token")
        assert len(store.load_annotations(CAT_PATH).active_objects) == 2
        driver.submit_text("#token-input", f"{url}/#token=the-second-long-token")
        driver.assert_object_detail("added", 2)
        driver.wait_until_idle()
    stored_objects = store.load_annotations(CAT_PATH).active_objects
    assert [coco_mask.decode(item.mask.rle)[50, [50, 250]].tolist() for item in stored_objects] == [
        [1, 0],
        [0, 1],
    ]


def test_pending_edit_in_previous_storage_format_is_saved(server_factory, driver_factory, store):
    item = build_box_object("a", "cat", (10, 10, 90, 90))
    edit = {
        "photo": {"width": 451, "height": 300, "sha256": "0"},
        "changes": [{"before": None, "after": item.model_dump(mode="json")}],
        "checked": None,
    }
    storage_key = f"eovsam-edit:{store.project_id}:1800000000000:a"
    entry = {"key": "cat.jpg", "edit": edit, "slot": storage_key}  # as commit b5579af stored it
    with server_factory() as url:
        driver = driver_factory(url)
        driver.wait_until_idle()
        script = "([key, entry]) => localStorage.setItem(key, JSON.stringify(entry))"
        driver.page.evaluate(script, [storage_key, entry])
        driver.page.reload()
        driver.assert_object_detail("added")
        driver.wait_until_idle()
    assert store.load_annotations(CAT_PATH).objects == (item,)


def test_upload_to_empty_directory_reports_invalid_and_missing_files(
    executor, driver_factory, image_directory, tmp_path
):
    directory, file_name = tmp_path / "empty", "&lt;i&gt; #1.jpg"
    store = AnnotationStore(directory / "labels")
    with serve_in_thread(build_annotation_app(executor, ImageRepository(directory), store)) as url:
        driver = driver_factory(url)
        driver.assert_text_visible("Drop photos here")
        files = {file_name: (image_directory / CAT_PATH).read_bytes(), "<img src=x>.png": b"text"}
        files |= {f"{index}.png": b"text" for index in range(5)}
        uploads = [
            {"name": name, "mimeType": "image/png", "buffer": data} for name, data in files.items()
        ]
        driver.page.set_input_files("#file-input", uploads)
        driver.assert_text_visible("<img src=x>.png was not added. Cannot read the image")
        expect(driver.page.locator("#upload-errors li")).to_have_count(6)
        driver.press_key("Escape")
        expect(driver.page.locator("#image-name")).to_have_text(file_name)
        driver.wait_until_idle()
        (directory / file_name).unlink()
        driver.page.click(".image-row")
        driver.assert_text_visible(f"There is no photo {file_name} in the folder")
        driver.page.set_input_files("#directory-input", image_directory)
        expect(driver.page.locator(".image-row").last).to_have_attribute(
            "title", "images/more/person.tif"
        )


def test_sam3_model_disables_prompts_and_attention_maps(
    predictor,  # noqa: F811
    driver_factory,
    image_directory,
    store,
    monkeypatch,
):
    # The fixture's model has no text encoder to load.
    monkeypatch.setattr(Sam3Predictor, "preload_text_models", lambda _: None)
    executor = ModelExecutor(Segmenter(predictor))
    app = build_annotation_app(executor, ImageRepository(image_directory), store)
    with serve_in_thread(app) as url:
        driver = driver_factory(url)
        driver.wait_until_idle()
        driver.press_key("a")
        driver.assert_text_visible("This model cannot find an object from a click")
        driver.paint_new_object((20, 50), (90, 50))
        driver.assert_object_detail("added")
        driver.press_key("v")
        driver.assert_text_visible("This model has no attention maps.")


def test_outline_path_contains_exactly_the_mask_pixels(server_factory, driver_factory):
    script = """async (mask) => {
        const { resizeMask } = await import("./masks.js");
        const reencoded = resizeMask(mask, { width: mask.size[1], height: mask.size[0] });
        if (reencoded.counts !== mask.counts) throw new Error("The RLE differs from pycocotools'.");
        const { path } = (await import("./mask-outlines.js")).getOutline(mask);
        const context = new OffscreenCanvas(1, 1).getContext("2d");
        const [ys, xs] = mask.size.map((length) => Array.from({ length }, (_, i) => i + 0.5));
        return ys.map((y) => xs.map((x) => context.isPointInPath(path, x, y, "evenodd")));
    }"""
    generator = np.random.default_rng(0)
    with server_factory() as url:
        page = driver_factory(url).page
        for foreground_fraction in (0.01, 0.5, 0.97, 1):
            expected = generator.random((40, 30)) < foreground_fraction
            actual = page.evaluate(script, encode_mask(expected).model_dump(mode="json"))
            assert np.array_equal(actual, expected)


def test_openapi_page_renders_routes(server_factory, driver_factory):
    with server_factory() as url:
        driver_factory(f"{url}/docs").assert_text_visible("/api/segment")
