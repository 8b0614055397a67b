"""Using the viewer in a browser as a person does. Screenshots go to screenshots/, to be looked at."""

from pathlib import Path

SCREENSHOTS = Path(__file__).parents[2] / "screenshots"


def expect(locator):
    from playwright import sync_api

    sync_api.expect.set_options(timeout=10_000 if locator.page.url.startswith("file:") else 30_000)
    return sync_api.expect(locator)


def settle(page):
    page.wait_for_selector(".fx-app:not(.fx-waiting)")


def shoot(page, name):
    settle(page)
    page.screenshot(path=SCREENSHOTS / f"{name}.png", animations="disabled")


def button(page, name):
    return page.locator(".fx-app").get_by_role("button", name=name, exact=True)


def tab(page, name):
    return page.locator(".fx-app").get_by_role("tab", name=name)


def centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def type_into(page, label, text):
    page.locator(".fx-app").get_by_label(label, exact=True).click(click_count=3)
    page.keyboard.type(text)
    page.keyboard.press("Enter")
