"""A driver for the annotation page in a browser."""

import re

from playwright.sync_api import expect


class PageDriver:
    """Simulates one user's input, and asserts on the page. Points are in image pixels."""

    def __init__(self, page):
        self.page, self.press_key = page, page.keyboard.press
        self.object_names = page.locator("#object-list .name")

    def wait_until_idle(self):
        expect(self.page.locator("#save-status")).to_have_text("Saved")
        expect(self.page.locator("#activity")).to_have_text(re.compile(r"\d+ . \d+"))

    def submit_text(self, selector, text):
        self.page.fill(selector, text)
        self.press_key("Enter")

    def assert_text_visible(self, text):
        expect(self.page.get_by_text(text).first).to_be_visible()

    def assert_object_detail(self, text, count=1):
        expect(self.page.locator("#object-list .detail", has_text=text)).to_have_count(count)

    def to_screen_point(self, x, y):
        script = """async ([x, y]) => {
            const { view, canvas } = await import("./renderer.js");
            await new Promise(requestAnimationFrame);
            const { left, top } = canvas.getBoundingClientRect();
            return [left + view.x + x * view.scale, top + view.y + y * view.scale];
        }"""
        return self.page.evaluate(script, [x, y])

    def click_point(self, x, y, **options):
        self.page.mouse.click(*self.to_screen_point(x, y), **options)

    def drag_pointer(self, start, end):
        self.page.mouse.move(*self.to_screen_point(*start))
        self.page.mouse.down()
        self.page.mouse.move(*self.to_screen_point(*end), steps=2)
        self.page.mouse.up()

    def paint_new_object(self, start, end):
        self.press_key("Escape")
        self.press_key("b")
        self.drag_pointer(start, end)
