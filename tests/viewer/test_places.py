"""The workbench keeps the user's place, and shows nothing stale. Each test acts as a person does, in JupyterLab."""

import re

import pytest
from support import jupyter
from support.browsing import button, centre, expect, settle, shoot, tab, type_into

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.xdist_group("browser")]

SETUP = """import fxlab, torch
from fxlab import examples
from fxlab.graph._torch import inductor
inductor.missing_compiler = lambda device: "this test has no time for C++"
"""
DEEP = 'lab = fxlab.explore(*examples.llama(layers=32, length=8, width=16, device="cpu"))'
TRAINING = 'lab = fxlab.explore(*examples.llama(layers=2, length=8, width=16, device="cpu"), grad=True)'
WRONG = """x = torch.randn(8)
gate = fxlab.Pattern(lambda x: (x / 4).sigmoid(), lambda x: 1 / (1 + (x / -4).exp()), [x], name="gate")
wave = lambda replacement: fxlab.Pattern(lambda x: x.sin(), replacement, [x], name="wave")
patterns = [gate, wave(lambda x: x.cos())]
lab = fxlab.explore(lambda x: ((x / 4).tanh().sigmoid(), x.sin().exp().sin().abs().sin()), x, patterns=patterns)"""
TIMED = 'lab = fxlab.explore(*examples.llama(layers=3, length=64, width=32, device="cpu"))'


@pytest.fixture
def show(page, served):
    """Opens the workbench of the `lab` that a cell makes."""

    def run(source):
        folder, address = served
        jupyter.write_notebook(folder / "places.ipynb", SETUP, f"{source}\nlab")
        jupyter.open_and_run(page, address("lab/tree/places.ipynb") + "&reset")
        page.locator(".fx-box").first.wait_for()
        page.locator(".fx-app").scroll_into_view_if_needed()
        settle(page)

    return run


def menu(page, name):
    return page.locator(".fx-app").get_by_label(name, exact=True)


def test_a_pass_goes_off_and_on_again_under_the_pointer_and_the_keyboard(page, show):
    show(TRAINING)
    row, graph = page.locator("[data-pass=fuse]").first, page.locator(".fx-place b")
    figure, box = row.locator(".fx-figure"), row.locator("input")
    fused, where, site = figure.inner_text(), centre(box), menu(page, "change").input_value()

    for press in (lambda: page.mouse.click(*where), lambda: page.keyboard.press("Space")):
        press()
        expect(figure).to_have_text("off")
        expect(graph).to_have_text("graph 0 forward")
        assert jupyter.in_kernel(page, 'lab.passes["fuse"]') == "False"
        shoot(page, "training-off")
        press()
        expect(figure).to_have_text(fused)
        expect(menu(page, "change")).to_have_value(site)
        expect(box).to_be_focused()
        assert jupyter.in_kernel(page, 'lab.passes["fuse"]') == "True"
        page.mouse.move(0, 0)


def test_layer_17_stays_through_switches_tabs_and_searches(page, show):
    show(DEEP)
    left, right, caption = page.locator(".fx-pane").first, page.locator(".fx-pane").last, page.locator(".fx-caption")
    button(page, "attention").click()
    menu(page, "site").select_option(index=17)

    def expect_layer_17(text):
        expect(right).to_contain_text(text)
        expect(menu(page, "site")).to_have_value(re.compile(r"layers\.17\b"))

    menu(page, "pattern attention").click()
    expect_layer_17("_softmax")
    shoot(page, "layer-17-off")
    tab(page, "Code").click()
    tab(page, "Graph").click()
    expect_layer_17("now, without it")
    menu(page, "pattern attention").click()
    expect_layer_17("+ scaled_dot")
    menu(page, "pattern silu_mul").click()
    expect_layer_17("silu")
    button(page, "Back").click()
    expect_layer_17("+ scaled_dot")

    tab(page, "Code").click()
    found = page.locator(".fx-found")
    expect(found).to_contain_text("scaled_dot")
    expect(found).to_be_in_viewport()
    name = found.inner_text()[1:].partition(":")[0]
    shoot(page, "layer-17-code")
    type_into(page, "Search", "fxlab.rope")
    page.keyboard.press("Enter")
    expect(caption).to_contain_text("2 of 64")
    expect(found).to_be_in_viewport()
    tab(page, "Graph").click()
    expect_layer_17("+ scaled_dot")

    button(page, "whole graph").click()
    expect(menu(page, "layer")).to_have_value("17")
    expect(page.locator(".fx-details b")).to_have_text(name)
    shoot(page, "layer-17-whole")
    button(page, "changes").click()
    expect_layer_17("+ scaled_dot")
    button(page, "Back").click()
    button(page, "all").click()
    left.locator(".fx-repeated").click()
    expect(menu(page, "layer").locator("option")).to_have_count(32)

    # One is in this step's graph, and the other only before it.
    for query, shown in (("layers.17", "layers.17"), ("_softmax", "_softmax")):
        type_into(page, "Search", query)
        expect(page.locator(".fx-details")).to_contain_text(shown)
        expect(page.locator(".fx-current")).to_contain_text("fuse")

    menu(page, "pattern rope").click()
    settle(page)
    type_into(page, "Search", "fxlab.rope")
    page.keyboard.type(" and more")
    expect(caption).to_contain_text("No node in any graph")
    expect(menu(page, "Search")).to_have_value("fxlab.rope and more")
    menu(page, "pattern rope").click()
    expect(page.locator("[data-pattern=rope] .fx-figure")).to_have_text("×64")
    expect(caption).not_to_contain_text("No node")


def test_nothing_outlives_what_it_was_about(page, show):
    show(WRONG)
    page.locator("[data-pattern=gate]").get_by_text("×0 why?").click()
    button(page, "Apply a repair").click()
    expect(page.locator(".fx-status")).to_contain_text("does not compute")
    tab(page, "Timing").click()
    expect(page.locator(".fx-banner")).to_have_count(0)

    button(page, "Verify").click()
    card = page.locator("[data-kind=verify]")
    named = re.findall(r"has rewritten (\w+)|to depart is (\w+)", card.inner_text())
    shoot(page, "wrong")
    button(page, "Show it in the graph").click()
    shown = [page.locator(f".fx-{role}").get_attribute("data-nodes") for role in ("removed", "added")]
    assert shown == [named[0][0], named[1][1]]

    button(page, "Back").click()
    expect(card.locator(".fx-bad").first).to_be_visible()
    jupyter.in_kernel(page, "lab.add(wave(lambda x: (x - torch.pi / 2).cos()))")
    expect(card).to_contain_text("stale")
    expect(card.locator(".fx-bad")).to_have_count(0)


def test_the_kernels_open_on_the_slowest_and_lead_to_their_nodes(page, show):
    show(TIMED)
    tab(page, "Kernels").click()
    button(page, "Generate and time them").click()
    title = page.locator(".fx-kernel-details b")
    expect(title).to_be_visible()
    ranking = "lab.trace.kernels().sort_values('ms', ascending=False, kind='stable').kernel.iloc"
    first, second = (jupyter.in_kernel(page, f"{ranking}[{rank}]").strip("'") for rank in (0, 1))
    expect(title).to_have_text(first)
    shoot(page, "slowest")
    button(page, "Next kernel").click()
    expect(title).to_have_text(second)

    type_into(page, "Search", "k17")
    expect(title).to_have_text(re.compile("^k17 "))
    nodes = page.locator(".fx-members button")
    assert str(nodes.all_inner_texts()) == jupyter.in_kernel(page, "list(lab.trace.kernels().nodes[17])")
    name = nodes.last.inner_text()
    nodes.last.click()
    expect(page.locator(".fx-details b")).to_have_text(name)
    tab(page, "Kernels").click()
    expect(title).to_have_text(re.compile("^k17 "))
