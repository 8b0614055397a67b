"""The offline page in a real browser. It runs the workbench's own script, so what needs no kernel is tested here."""

import re

import pytest
import torch
from support.browsing import button, centre, expect, shoot, tab, type_into
from support.hostile import NAME, Hostile
from support.viewing import benchmark, recorded_compile, step_number

import fxlab
from fxlab import examples

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.xdist_group("browser")]


class TwoGraphs(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gpt, (self.example,) = examples.gpt(layers=3, length=8, width=16, device="cpu")

    def forward(self, input_ids):
        hidden = self.gpt(input_ids)
        torch._dynamo.graph_break()
        return hidden.softmax(-1).cumsum(-1)


@pytest.fixture(scope="module")
def stock(tmp_path_factory):
    model = TwoGraphs().eval()
    trace = recorded_compile(model, model.example)
    return trace, trace.to_html(tmp_path_factory.mktemp("page") / "stock.html", explain=["_sfdp_*"])


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    trace = fxlab.explore(*examples.llama(layers=4, length=16, width=32, device="cpu")).trace
    trace.measurements = (benchmark(0.8, 0.7, 0.9),)
    return trace.to_html(tmp_path_factory.mktemp("page") / "llama.html")


def open_offline(page, path, place=""):
    requests = []
    page.set_default_timeout(10_000)
    page.context.set_offline(True)
    page.on("request", lambda request: requests.append(request.url))
    page.goto(path.as_uri() + place)
    expect(page.locator(".fx-box").first).to_be_visible()
    return requests


def selected_name(page):
    return page.locator(".fx-details b")


def test_the_html_file_works_offline(page, llama):
    requests = open_offline(page, llama)
    assert page.locator(".fx-app input[type=checkbox]").count() == 0
    where = centre(button(page, "Next change"))
    for number in range(1, page.get_by_label("change", exact=True).locator("option").count()):
        page.mouse.click(*where)
        assert f"number={number}" in page.url and page.locator(".fx-added").first.is_visible()
    page.locator(".fx-fold button").first.click()
    for index in range(page.locator("[data-pass]").count()):
        page.locator("[data-pass] button").nth(index).click()
        expect(page.locator(".fx-box").first).to_be_visible()
    button(page, "whole graph").click()
    button(page, "all").click()
    page.locator(".fx-repeated").first.click()
    page.locator(".fx-box", has_text="▸ mlp").first.click()
    expect(page.locator(".fx-crumbs")).to_contain_text("mlp")
    type_into(page, "Search", "rope")
    expect(page.locator(".fx-details")).to_contain_text("fxlab.rope")
    page.locator("[data-pattern=merge_linears]").get_by_text("×0 why?").click()
    expect(page.locator(".fx-account")).to_contain_text("freeze=True")
    tab(page, "Timing").click()
    expect(page.locator(".fx-chart svg")).to_contain_text("eager")
    expect(page.locator(".fx-header .fx-chip.fx-slow")).to_have_text("0.80× eager · slower")
    assert requests == [llama.as_uri()]


def test_clicks_lead_to_each_site_and_each_layer_and_links_lead_back(page, llama):
    open_offline(page, llama)
    button(page, "attention").click()
    where = centre(button(page, "Next site"))
    page.mouse.dblclick(*where)
    page.locator(".fx-added", has_text="scaled_dot").click()
    expect(page.locator(".fx-details")).to_contain_text("layers.2.")
    name = selected_name(page).text_content()

    button(page, "whole graph").click()
    expect(selected_name(page)).to_have_text(name)
    button(page, "all").click()
    right = page.locator(".fx-pane").last
    right.locator(".fx-repeated").click()
    right.locator(".fx-box", has_text=re.compile(r"▸ attention\d")).click()
    page.get_by_label("layer", exact=True).select_option("2")
    right.locator(".fx-added", has_text="scaled_dot").press("Enter")
    expect(selected_name(page)).to_have_text(name)
    page.get_by_text("made by attention from").click()
    expect(page.get_by_label("site", exact=True)).to_have_value(re.compile(r"^3 of 4 · layers\.2\."))
    expect(selected_name(page)).to_have_text(name)
    expect(right.locator(".fx-selected")).to_contain_text("scaled_dot")


def test_the_url_holds_the_view_and_back_and_reload_keep_it(page, stock):
    trace, path = stock
    number = step_number(trace, "aot_autograd")
    open_offline(page, path, f"#step={number}")
    expect(page.locator(".fx-current")).to_contain_text(f"{number}aot_autograd")
    page.get_by_label("change", exact=True).select_option(label="softmax → amax, sub, exp, sum, div · ×3")
    page.locator(".fx-removed").click()
    shoot(page, "retrace")
    page.reload()
    expect(page.locator(".fx-details")).to_contain_text("traced by aot_autograd into amax")
    tab(page, "Code").click()
    expect(page.locator(".fx-code")).to_contain_text("# from")
    page.go_back()
    expect(page.locator("[data-title=before] .fx-selected")).to_contain_text("softmax")
    page.go_forward()
    expect(page.locator(".fx-code")).to_be_visible()
    page.goto(f"{path.as_uri()}#view=whole&step=9999")
    expect(page.locator(".fx-message")).to_contain_text("no such view")


def test_each_step_has_its_own_title_and_each_graph_its_name(page, stock):
    trace, path = stock
    open_offline(page, path)
    unchanged = [(n, step) for n, step in enumerate(trace.steps) if not step.changed and step.name != "capture"]
    for number, step in unchanged[::3]:
        page.goto(f"{path.as_uri()}#step={number}")
        expect(page.locator(".fx-pane-title")).to_have_text(f"{step.graph} after {step.name}")
        expect(page.locator(".fx-place")).to_contain_text(re.compile(rf"{step.graph} · .*forward.*test_page.py:\d+"))
    expect(page.locator(".fx-reason")).to_contain_text(re.compile(r"Graph break at test_page.py:\d+"))


def test_another_graph_opens_at_its_top(page, stock):
    open_offline(page, stock[1])
    page.locator("[data-pass=capture] button").first.click()
    page.locator(".fx-repeated").click()
    page.locator("[data-pass=capture] button").last.click()
    expect(page.locator(".fx-box", has_text="cumsum")).to_be_visible()


def test_search_reaches_inputs_and_other_graphs_and_keeps_the_caret(page, stock):
    open_offline(page, stock[1])
    for query, shown in (("input_ids", "input_ids"), ("cumsum", "cumsum"), ("output", "output"), ("weight", "weight")):
        type_into(page, "Search", query)
        expect(page.locator(".fx-selected").last).to_contain_text(shown)
    page.keyboard.press("Enter")
    expect(page.locator(".fx-caption")).to_contain_text("“weight”: 2 of")
    page.keyboard.type("s")
    expect(page.get_by_label("Search")).to_have_value("weights")
    page.keyboard.press("Enter")
    expect(page.locator(".fx-caption")).to_contain_text("No node in any graph")


def test_every_why_link_answers_and_a_part_of_a_name_is_enough(page, stock):
    open_offline(page, stock[1])
    page.locator(".fx-fold button").last.click()
    links = page.get_by_text("×0 why?")
    assert 0 < links.count() < page.locator("[data-pattern]").count()
    for link in links.all():
        link.click()
        expect(page.locator(".fx-sentence").first).to_be_visible()
    for part in ("sfdp", "attention"):
        type_into(page, "Pattern", part)
        expect(page.get_by_label("miss", exact=True)).to_have_value(re.compile("^_sfdp_pattern"))
    unexplained = page.locator("[data-pattern] .fx-name").first.text_content()
    type_into(page, "Pattern", unexplained)
    expect(page.locator(".fx-message")).to_contain_text(f"fxlab record --explain '{unexplained}'")
    page.locator(".fx-suggestions button").first.click()
    expect(page.locator(".fx-account")).to_be_visible()


def test_ctrl_and_the_wheel_zoom_at_the_pointer_and_a_drag_pans(page, llama):
    open_offline(page, llama)
    box = page.locator(".fx-removed").nth(1)
    x, y = map(round, centre(box))
    width = box.bounding_box()["width"]
    page.mouse.move(x, y)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -300)
    page.keyboard.up("Control")
    page.wait_for_function("() => document.querySelector('[data-more*=↓]')")
    assert box.bounding_box()["width"] > 1.5 * width and centre(box) == pytest.approx((x, y), abs=2)
    page.mouse.down()
    page.mouse.move(x + 50, y + 30, steps=3)
    page.mouse.up()
    assert centre(box) == pytest.approx((x + 50, y + 30), abs=2)


def test_the_height_follows_the_window_and_can_be_dragged(page, llama):
    open_offline(page, llama)
    for height in (720, 500, 1000):
        page.set_viewport_size({"width": 820, "height": height})
        details = page.locator(".fx-details").bounding_box()
        assert height - 80 < details["y"] + details["height"] < height
    assert page.evaluate("document.documentElement.scrollWidth") == 820
    box = page.locator(".fx-app").bounding_box()
    before, x, y = box["height"], box["x"] + box["width"] - 5, box["y"] + box["height"] - 5
    page.mouse.move(x, y)
    page.mouse.down()
    page.mouse.move(x, y - 200, steps=3)
    page.mouse.up()
    assert page.locator(".fx-app").bounding_box()["height"] == pytest.approx(before - 200, abs=2)
    page.locator(".fx-title").dblclick()
    assert page.locator(".fx-app").bounding_box()["height"] == before


def test_wide_pictures_go_one_above_the_other_in_a_narrow_window(page, llama):
    open_offline(page, llama)
    button(page, "add_rms_norm").click()
    before, after = page.locator(".fx-pane").all()
    assert before.bounding_box()["y"] == after.bounding_box()["y"]
    page.set_viewport_size({"width": 560, "height": 900})
    expect(page.locator(".fx-stacked")).to_be_visible()
    assert before.bounding_box()["y"] < after.bounding_box()["y"]
    for box in page.locator(".fx-box").all():
        expect(box).to_be_in_viewport(ratio=1)


def test_the_dark_page_is_dark_all_over(page, llama):
    open_offline(page, llama)
    page.emulate_media(color_scheme="dark")
    expect(page.locator(".fx-app.fx-dark")).to_be_visible()
    expect(page.locator("html")).to_have_css("background-color", "rgb(13, 15, 18)")
    shoot(page, "offline-dark")


def test_hostile_names_and_source_lines_stay_text(page, tmp_path):
    open_offline(page, fxlab.explore(Hostile(), torch.ones(2, 4)).trace.to_html(tmp_path / "trace.html"))
    page.locator(".fx-added").click()
    expect(page.locator(".fx-details")).to_contain_text(NAME)
    expect(page.locator(".fx-details")).to_contain_text('</script><img src=x onerror="window.hit=1"> {"注意"}')
    button(page, "whole graph").click()
    page.reload()
    expect(page.locator(".fx-crumbs")).to_contain_text(NAME)
    assert page.evaluate("window.hit") is None and page.locator(".fx-app img, .fx-app script").count() == 0


def test_a_link_brings_its_step_into_view_and_can_be_copied(page, stock):
    trace, path = stock
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    page.set_viewport_size({"width": 1000, "height": 420})
    open_offline(page, path, f"#step={len(trace.steps) - 1}")
    expect(page.locator(".fx-current")).to_be_in_viewport(ratio=1)
    assert page.locator(".fx-side").evaluate("list => list.scrollTop") > 0
    page.locator(".fx-box").last.press("Enter")
    button(page, "copy link").click()
    expect(button(page, "copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == page.url and "=output" in page.url
    tab(page, "Code").click()
    expect(button(page, "copy link")).to_be_visible()
    page.go_back()
    expect(page.locator(".fx-selected")).to_be_visible()


def test_search_stays_in_a_step_that_has_only_a_part_of_a_word(page, tmp_path):
    x = torch.ones(4, 4)
    open_offline(page, recorded_compile(lambda x: torch.addmm(x, x, x), x).to_html(tmp_path / "addmm.html"))
    button(page, "capture").click()
    for query in ("addmm", "add"):
        type_into(page, "Search", query)
        expect(page.locator(".fx-details")).to_contain_text("torch.addmm")
        expect(page.locator(".fx-current")).to_contain_text("capture")


def test_a_backward_graph_follows_its_forward_graph_and_a_node_leads_across_the_split(page, tmp_path):
    def model(x):
        x = x.exp().sin()
        torch._dynamo.graph_break()
        return x.cos()

    with fxlab.record(codegen=False) as trace:
        torch.compile(model)(torch.ones(4, requires_grad=True)).sum().backward()
    open_offline(page, trace.to_html(tmp_path / "training.html"))
    parts = ("", " forward", " backward")
    expect(page.locator(".fx-graph-name b")).to_have_text([f"graph {n}{part}" for n in (0, 1) for part in parts])
    page.locator("[data-pass=aot_autograd] button").first.click()
    type_into(page, "Search", "aten.cos")
    button(page, "goes on in graph 0 backward").click()
    expect(page.locator(".fx-place b")).to_have_text("graph 0 backward")
    expect(page.locator(".fx-selected")).to_contain_text("cos")
    button(page, "comes from graph 0").click()
    expect(page.locator(".fx-story")).to_contain_text("aot_autograd")


def test_long_names_and_source_lines_can_be_read_in_full(page, tmp_path):
    def model(x):
        return (x * 0.25).sigmoid()  # a line that is a good deal longer than the room for it in a narrow notebook cell

    name, x = "a_pattern_with_a_name_that_is_much_longer_than_the_list_is_wide", torch.randn(8)
    soft = fxlab.Pattern(lambda x: (x / 4).sigmoid(), lambda x: 1 / (1 + (x / -4).exp()), [x], name=name)
    lab = fxlab.explore(model, x, patterns=[soft])
    lab.add(lab.explain(name).misses[0].repair())
    page.set_viewport_size({"width": 700, "height": 600})
    open_offline(page, lab.trace.to_html(tmp_path / "long.html"))
    page.locator(".fx-removed").last.click()
    for text in (button(page, name), page.locator(".fx-line", has_text="narrow notebook cell")):
        assert text.evaluate("text => text.scrollWidth <= text.clientWidth && text.clientHeight > 25")
    assert "<written" not in page.locator(".fx-app").inner_html().replace("&lt;", "<")
    shoot(page, "long")
