"""The viewer in a real browser. Screenshots go to screenshots/, to be looked at."""

import re
from pathlib import Path

import pytest
import torch
from support import jupyter
from support.hostile import NAME, Hostile

import fxlab
from fxlab import examples

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.xdist_group("browser")]
SCREENSHOTS = Path(__file__).parents[2] / "screenshots"

LLAMA = """import fxlab
from support import zoo
model, inputs = zoo.llama(4, length=512)
lab = fxlab.explore(model, inputs["input_ids"][:1])
lab"""
SOFT_CAPPED = """import fxlab, torch
def capped(q, k, v):
    scores = torch.tanh(q @ k.transpose(-2, -1) / 30) * 30
    return torch.softmax(scores, dim=-1) @ v
fxlab.explore(capped, tuple(torch.randn(3, 2, 4, 16, 8)))"""


@pytest.fixture(scope="module")
def browser():
    with jupyter.browser() as launched:
        yield launched


@pytest.fixture(scope="module")
def served(tmp_path_factory, browser):
    folder = tmp_path_factory.mktemp("jupyter")
    with jupyter.server(folder) as address:
        yield folder, address


@pytest.fixture
def page(browser):
    context, errors = browser.new_context(viewport={"width": 1080, "height": 1050}), []
    page = context.new_page()
    page.set_default_timeout(180_000)
    page.on("pageerror", lambda error: errors.append(error.stack))
    yield page
    context.close()
    assert not [error for error in errors if "blob:" in error or "file:" in error]


def expect(locator):
    from playwright import sync_api

    sync_api.expect.set_options(timeout=15_000 if locator.page.url.startswith("file:") else 120_000)
    return sync_api.expect(locator)


def shoot(page, name):
    page.wait_for_selector(".fx-app:not(.fx-waiting)")
    page.locator(".fx-app").screenshot(path=SCREENSHOTS / f"{name}.png", animations="disabled")


def button(page, name):
    return page.locator(".fx-app").get_by_role("button", name=name, exact=True)


def test_the_main_job_in_jupyterlab(page, served):
    folder, address = served
    jupyter.write_notebook(folder / "llama.ipynb", LLAMA)
    jupyter.open_and_run(page, address("lab/tree/llama.ipynb"))
    left, right, details = page.locator(".fx-pane").first, page.locator(".fx-pane").last, page.locator(".fx-details")
    expect(right).to_contain_text("scaled_dot_product_attention")
    assert page.locator(".fx-app").bounding_box()["width"] == pytest.approx(900, abs=25)
    shoot(page, "light")

    page.get_by_label("pattern attention").uncheck()
    expect(right).to_contain_text("_softmax")
    shoot(page, "toggled")
    page.get_by_label("pattern attention").check()
    expect(left).to_contain_text("_softmax")

    left.locator(".fx-box", has_text="_softmax").click()
    expect(details).to_contain_text(
        re.compile(r"aten._softmax.*f32\[1,4,512,512\].*layers.0.self_attn.*modeling_llama.py:\d+")
    )
    layer = left.locator("svg > g")
    placed = layer.get_attribute("transform")
    button(page, "Zoom in").click()
    zoomed = layer.get_attribute("transform")
    left.drag_to(left, source_position={"x": 10, "y": 200}, target_position={"x": 60, "y": 100})
    assert len({placed, zoomed, layer.get_attribute("transform")}) == 3

    button(page, "Next change").click()
    expect(right).to_contain_text("+ fxlab.")
    button(page, "clean_up").click()
    expect(page.locator(".fx-caption")).to_contain_text("clean_up")
    page.get_by_role("tab", name="Code").click()
    expect(page.locator(".fx-minus").first).to_be_visible()
    shoot(page, "code")
    page.get_by_role("tab", name="Graph").click()
    button(page, "whole graph").click()
    left.locator(".fx-box", has_text="layers.0–3 ×4").click()
    expect(left).to_contain_text("self_attn")
    page.locator(".fx-app").get_by_label("Search").fill("layers.2.mlp")
    page.keyboard.press("Enter")
    expect(details).to_contain_text("model.layers.2.mlp")
    shoot(page, "search")

    button(page, "Time it").click()
    expect(page.locator(".fx-card .fx-chart svg")).to_contain_text("eager")
    expect(page.locator(".fx-header")).to_contain_text("× eager")
    expect(page.locator(".fx-banner")).to_have_count(0)
    shoot(page, "timing")
    button(page, "attention").click()
    expect(right).to_contain_text("scaled_dot_product_attention")
    shoot(page, "workbench")

    page.get_by_role("tab", name="Timing").click()
    button(page, "Ablate").click()
    button(page, "Stop").click()
    expect(page.locator(".fx-banner")).to_contain_text("Stopped")
    button(page, "dismiss").click()
    jupyter.command(page, "apputils:change-theme", theme="JupyterLab Dark")
    expect(page.locator(".fx-app.fx-dark")).to_be_visible()
    expect(page.locator("#jupyterlab-splash")).to_have_count(0)
    shoot(page, "dark-timing")
    button(page, "rope").click()
    right.locator(".fx-added").click()
    expect(details).to_contain_text("made by rope")
    shoot(page, "dark")
    jupyter.command(page, "apputils:change-theme", theme="JupyterLab Light")
    expect(page.locator(".fx-app.fx-dark")).to_have_count(0)


def test_from_a_zero_count_to_the_marked_node_in_notebook_7(page, served):
    folder, address = served
    jupyter.write_notebook(folder / "miss.ipynb", SOFT_CAPPED)
    jupyter.open_and_run(page, address("notebooks/miss.ipynb"))
    page.locator("[data-pattern=attention]").get_by_text("×0 why?").click()
    expect(page.locator(".fx-account")).to_contain_text(re.compile("extra_node.*tanh.*Verified"))
    expect(page.locator("[data-title='the nearest site'] .fx-differs")).to_contain_text("tanh")
    expect(page.locator(".fx-details")).to_contain_text("scores = torch.tanh")
    page.locator("[data-title='the pattern'] .fx-box", has_text="_softmax").hover()
    expect(page.locator("[data-title='the nearest site'] .fx-hover")).to_contain_text("_softmax")
    shoot(page, "why")


def open_offline(page, path):
    requests = []
    page.set_default_timeout(20_000)
    page.context.set_offline(True)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri())
    expect(page.locator(".fx-box").first).to_be_visible()
    return requests


def test_the_html_file_works_offline(page, tmp_path, reference_kernels):
    lab = fxlab.explore(*examples.llama(layers=3, length=16, width=32, device="cpu"))
    lab.benchmark(seconds=0.01)
    requests = open_offline(page, lab.trace.to_html(tmp_path / "trace.html"))
    assert page.locator(".fx-app input[type=checkbox]").count() == 0
    while button(page, "Next change").is_enabled():
        button(page, "Next change").click()
        expect(page.locator(".fx-added").first).to_be_visible()
    page.locator(".fx-fold button").first.click()
    for index in range(page.locator("[data-pass]").count()):
        page.locator("[data-pass] button").nth(index).click()
        expect(page.locator(".fx-box").first).to_be_visible()
    button(page, "whole graph").click()
    page.locator(".fx-repeated").first.click()
    page.locator(".fx-box", has_text="▸ mlp").first.click()
    expect(page.locator(".fx-crumbs")).to_contain_text("mlp")
    page.get_by_label("Search").fill("rope")
    page.keyboard.press("Enter")
    expect(page.locator(".fx-details")).to_contain_text("fxlab.rope")
    page.locator("[data-pattern=merge_linears]").get_by_text("×0 why?").click()
    expect(page.locator(".fx-account")).to_contain_text("freeze=True")
    page.get_by_role("tab", name="Timing").click()
    expect(page.locator(".fx-chart svg")).to_contain_text("eager")
    shoot(page, "offline")
    assert requests == [(tmp_path / "trace.html").as_uri()]


def test_hostile_names_and_source_lines_stay_text(page, tmp_path):
    open_offline(page, fxlab.explore(Hostile(), torch.ones(2, 4)).trace.to_html(tmp_path / "trace.html"))
    page.locator(".fx-added").click()
    expect(page.locator(".fx-details")).to_contain_text(NAME)
    expect(page.locator(".fx-details")).to_contain_text('</script><img src=x onerror="window.hit=1"> {"注意"}')
    button(page, "whole graph").click()
    page.locator(".fx-box", has_text="<script>").first.click()
    expect(page.locator(".fx-crumbs")).to_contain_text(NAME)
    assert page.evaluate("window.hit") is None and page.locator(".fx-app img, .fx-app script").count() == 0
