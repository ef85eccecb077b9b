"""Fixtures for the annotation page's tests."""

import re
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from eovsam.server.annotation.app import build_annotation_app
from eovsam.server.annotation.image_repository import ImageRepository
from eovsam.server.annotation.store import AnnotationStore
from tests.server.annotation.page_driver import PageDriver
from tests.server.helpers import create_page_client, serve_in_thread


@pytest.fixture
def client(executor, image_directory):
    with create_page_client(executor, image_directory) as page_client:
        yield page_client


@pytest.fixture
def store(image_directory):
    return AnnotationStore(image_directory / "eovsam-labels")


@pytest.fixture(scope="module")
def browser():
    if not (chromium_path := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium_path, args=["--disable-gpu"])


@pytest.fixture
def driver_factory(browser):
    """Opens each page in a new browser context. Fails on script errors and external requests."""
    script_errors, request_urls = [], []

    def open_page(url):
        page = browser.new_page()
        page.on("pageerror", lambda error: script_errors.append(error.stack))
        page.on("request", lambda request: request_urls.append(request.url))
        page.goto(url)
        return PageDriver(page)

    yield open_page
    for context in browser.contexts:
        context.close()
    assert script_errors == []
    assert all(re.match(r"data:|(blob:)?http://127\.0\.0\.1:", url) for url in request_urls)


@pytest.fixture
def server_factory(executor, image_directory, store):
    def start_server(port=0, token=None):
        app = build_annotation_app(executor, ImageRepository(image_directory), store, token)
        return serve_in_thread(app, port)

    return start_server
