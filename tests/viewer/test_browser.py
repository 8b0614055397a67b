"""The workbench with a real kernel, in JupyterLab, Notebook 7 and marimo."""

import re

import nbformat
import pytest
from support import jupyter, notebooks
from support.browsing import SCREENSHOTS, button, centre, expect, settle, shoot, tab, type_into

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.xdist_group("browser")]

SETUP = """import fxlab, torch
from fxlab.graph._torch import inductor
inductor.missing_compiler = lambda device: "this test has no time for C++"
model, args = fxlab.examples.llama(layers=4, length=64, width=32, device="cpu")
def capped(q, k, v):
    scores = torch.tanh(q @ k.transpose(-2, -1) / 30) * 30
    return torch.softmax(scores, dim=-1) @ v
"""
LLAMA = "lab = fxlab.explore(model, args)\nlab"
COMPARED = """lab = fxlab.explore(model, args)
fused = lab.trace
lab.patterns["rope"] = False
fxlab.compare(fused, lab)"""
NESTED = """from torch.fx.passes.infra.pass_base import PassBase, PassResult
class Swap(PassBase):
    def call(self, gm):
        for node in gm.graph.find_nodes(op="call_method", target="sin"):
            node.target = "cos"
        return PassResult(gm, True)
class Manager(PassBase):
    def call(self, gm):
        return Swap()(gm)
fxlab.explore(lambda x: x.sin(), torch.ones(4), backend=lambda gm, _: Manager()(gm).graph_module)"""
SOFT_CAPPED = "fxlab.explore(capped, tuple(torch.randn(3, 2, 4, 16, 8)))"
NEAR_MISS = """x = torch.randn(8)
gate = fxlab.Pattern(lambda x: (x / 4).sigmoid(), lambda x: 1 / (1 + (x / -4).exp()), [x], name="gate")
fxlab.explore(lambda x: ((x * 0.25).sigmoid(), x.sin().cos().tanh()), x, patterns=[gate])"""


@pytest.fixture
def workbench(page, served):
    """JupyterLab with a new workbench on a Llama. The tests share one notebook, and so one kernel."""
    folder, address = served
    jupyter.write_notebook(folder / "shared.ipynb", SETUP, LLAMA)
    jupyter.open_and_run(page, address("lab/tree/shared.ipynb") + "&reset")
    expect(page.locator(".fx-pane").last).to_contain_text("scaled_dot_product_attention")
    page.locator(".fx-app").scroll_into_view_if_needed()
    return page


def switches(page):
    boxes = page.locator(".fx-side input").all()
    return {box.get_attribute("aria-label"): box.is_checked() for box in boxes}


def row_places(page):
    return [(row.get_attribute("data-key"), row.bounding_box()["y"]) for row in page.locator(".fx-row").all()]


def test_the_main_job_in_jupyterlab(workbench):
    page = workbench
    left, right, details = page.locator(".fx-pane").first, page.locator(".fx-pane").last, page.locator(".fx-details")
    expect(page.locator(".fx-saved")).to_be_hidden()
    expect(page.locator(".fx-header")).to_be_in_viewport(ratio=1)
    expect(details).to_be_in_viewport(ratio=1)
    shoot(page, "light")

    # Off and on again without moving the mouse, and then five clicks that do not wait for the kernel.
    where, states, places = centre(page.get_by_label("pattern attention")), switches(page), row_places(page)
    page.mouse.click(*where)
    expect(right).to_contain_text("_softmax")
    assert row_places(page) == places
    shoot(page, "toggled")
    page.mouse.click(*where)
    expect(left).to_contain_text("_softmax")
    assert switches(page) == states
    for _ in range(5):
        page.mouse.click(*where, delay=30)
    settle(page)
    expect(page.locator("[data-pattern=attention] .fx-figure")).to_have_text("off")
    assert switches(page) == states | {"pattern attention": False} and row_places(page) == places
    page.mouse.click(*where)
    expect(page.locator("[data-pattern=attention] .fx-figure")).to_have_text("×4")

    left.locator(".fx-box", has_text="_softmax").click()
    expect(details).to_contain_text(re.compile(r"aten._softmax.*f32\[.*64,64\].*layers.0.*examples.py:\d+"))
    page.mouse.dblclick(*centre(button(page, "Next site")))
    expect(page.get_by_label("site", exact=True)).to_have_value(re.compile("^3 of 4"))
    button(page, "Next change").click()
    expect(right).to_contain_text("+ fxlab.")
    button(page, "clean_up").click()
    expect(page.locator(".fx-caption")).to_contain_text("clean_up")
    tab(page, "Code").click()
    expect(page.locator(".fx-minus").first).to_be_visible()
    tab(page, "Graph").click()
    button(page, "whole graph").click()
    button(page, "all").click()
    left.locator(".fx-repeated").click()
    expect(left).to_contain_text("mlp")
    type_into(page, "Search", "layers.2.mlp")
    expect(details).to_contain_text("layers.2.mlp")
    page.keyboard.type(".")
    expect(page.locator(".fx-app").get_by_label("Search")).to_have_value("layers.2.mlp.")
    tab(page, "Why not?").click()
    type_into(page, "Pattern", "norm")
    page.locator(".fx-suggestions").get_by_text("add_layer_norm").click()
    expect(page.locator(".fx-app").get_by_label("Pattern", exact=True)).to_have_value("add_layer_norm")
    type_into(page, "Pattern", "atention")
    page.locator(".fx-message .fx-suggestions").get_by_text("attention").click()
    expect(page.locator(".fx-account")).to_contain_text("rewrote 4 sites")

    button(page, "Time it").click()
    expect(page.locator(".fx-card .fx-chart svg")).to_contain_text("eager")
    expect(page.locator(".fx-header")).to_contain_text("× eager")
    expect(page.locator(".fx-banner")).to_have_count(0)
    page.get_by_label("baseline").select_option("reduce-overhead")
    expect(page.get_by_role("checkbox", name="reduce-overhead")).to_be_checked()
    button(page, "Time it").click()
    expect(page.locator(".fx-banner")).to_contain_text("reduce-overhead cannot run here")
    page.get_by_role("checkbox", name="reduce-overhead").click()
    expect(page.get_by_label("baseline")).to_have_value("eager")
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
    jupyter.command(page, "apputils:change-theme", theme="JupyterLab Light")
    expect(page.locator(".fx-app.fx-dark")).to_have_count(0)


def test_from_a_zero_count_to_the_marked_node_in_notebook_7(page, served):
    folder, address = served
    jupyter.write_notebook(folder / "shared.ipynb", SETUP, SOFT_CAPPED)
    jupyter.open_and_run(page, address("notebooks/shared.ipynb"))
    page.locator("[data-pattern=attention]").get_by_text("×0 why?").click()
    expect(page.locator(".fx-account")).to_contain_text(re.compile("extra_node.*tanh.*flex_attention"))
    expect(page.locator("[data-title='the nearest site'] .fx-differs")).to_contain_text("tanh")
    expect(page.locator(".fx-details")).to_contain_text("scores = torch.tanh")
    page.locator("[data-title='the pattern'] .fx-box", has_text="_softmax").hover()
    expect(page.locator("[data-title='the nearest site'] .fx-hover")).to_contain_text("_softmax")
    shoot(page, "why")
    tab(page, "Timing").click()
    button(page, "Verify").click()
    expect(page.locator("[data-kind=verify]")).to_contain_text("equal eager's")


def test_a_comparison_shows_the_two_side_by_side(page, served):
    folder, address = served
    jupyter.write_notebook(folder / "shared.ipynb", SETUP, COMPARED)
    jupyter.open_and_run(page, address("notebooks/shared.ipynb"))
    left, right = page.locator("[data-title='rope on']"), page.locator("[data-title='rope off']")
    left.locator(".fx-removed", has_text="fxlab.rope").first.click()
    expect(right.locator(".fx-added", has_text="neg").first).to_be_visible()
    expect(page.locator(".fx-current")).to_contain_text("fuse")
    expect(page.locator("[data-setting=rope]")).to_contain_text("on → off")
    expect(page.locator(".fx-details")).to_contain_text("fxlab.rope")
    shoot(page, "compared")
    button(page, "whole graph").click()
    button(page, "all").click()
    left.locator(".fx-repeated").click()
    expect(right).to_contain_text("mlp")
    tab(page, "Code").click()
    expect(page.locator(".fx-minus", has_text="fxlab.rope").first).to_be_visible()
    page.get_by_text("×8 → ×0 why?").click()
    expect(page.locator(".fx-account")).to_contain_text(re.compile("rope rewrote less in “rope off”.*not_run"))
    tab(page, "Summary").click()
    expect(page.locator(".fx-cards")).to_contain_text(re.compile("The two part at fuse.*fxlab.rope"))


def test_steps_stand_inside_their_pass_whose_switch_stays_under_the_pointer(page, served):
    folder, address = served
    jupyter.write_notebook(folder / "shared.ipynb", SETUP, NESTED)
    jupyter.open_and_run(page, address("notebooks/shared.ipynb"))
    page.locator(".fx-fold button").first.click()
    names = page.locator(":is([data-pass], [data-outer]):not(.fx-gone) > :is(.fx-link, .fx-name)")
    expect(names).to_have_text(["capture", "Manager", "Swap", "rest of Manager"])
    assert names.nth(1).bounding_box()["x"] < names.nth(2).bounding_box()["x"] == names.nth(3).bounding_box()["x"]
    where = centre(page.get_by_label("pass Manager"))
    page.mouse.click(*where)
    expect(names).to_have_text(["capture", "Manager"])
    page.mouse.click(*where)
    expect(page.locator("[data-pass=Swap]:not(.fx-gone) .fx-figure")).to_have_text("~")
    assert switches(page) == {"pass Manager": True, "pass Swap": True}


def test_a_repair_and_a_pattern_of_selected_nodes(page, served):
    folder, address = served
    jupyter.write_notebook(folder / "shared.ipynb", SETUP, NEAR_MISS)
    jupyter.open_and_run(page, address("notebooks/shared.ipynb"))
    graph = page.locator(".fx-pane").last
    page.locator("[data-pattern=gate]").get_by_text("×0 why?").click()
    expect(button(page, "Apply a repair")).to_be_visible()
    shoot(page, "repair-offered")
    button(page, "Apply a repair").click()
    expect(graph).to_contain_text("exp")
    button(page, "show its code").click()
    expect(page.locator(".fx-written")).to_contain_text("name='gate_repaired'")
    shoot(page, "repaired")

    button(page, "whole graph").click()
    graph.locator(".fx-box", has_text="sin").click()
    graph.locator(".fx-box", has_text="tanh").click(modifiers=["Shift"])
    button(page, "make a pattern").click()
    expect(page.locator(".fx-status")).to_contain_text("cos lies between them")
    graph.locator(".fx-box", has_text="cos").click(modifiers=["Shift"])
    expect(graph.locator(".fx-chosen")).to_have_count(3)
    shoot(page, "selected")
    button(page, "make a pattern").click()
    expect(graph).to_contain_text("+ fxlab.sin_cos_tanh")
    expect(button(page, "make a pattern")).to_have_count(0)
    shoot(page, "made")
    button(page, "Time it now").click()
    expect(page.locator(".fx-header")).to_contain_text("× eager")


def expect_the_saved_picture(page):
    picture = page.locator(".jp-Notebook:visible .jp-OutputArea img")
    expect(page.locator(".jp-Notebook:visible")).to_contain_text("Run this cell again")
    picture.scroll_into_view_if_needed()
    expect(picture).to_be_in_viewport(ratio=0.5)
    assert picture.evaluate("image => image.naturalWidth") > 500


def test_a_reload_a_restart_and_a_fresh_clone(workbench, served):
    page, (folder, address) = workbench, served
    page.evaluate("() => window.jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    button(page, "rope").click()
    expect(page.locator(".fx-pane").last).to_contain_text("fxlab.rope")

    page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.restartKernel()")
    button(page, "attention").click()
    expect(page.locator(".fx-banner")).to_contain_text("Run this cell again")
    expect(page.locator(".fx-waiting")).to_have_count(0)
    shoot(page, "restarted")

    page.reload()
    expect(page.get_by_text("model not found")).to_be_attached()
    expect_the_saved_picture(page)
    expect(page.get_by_text("model not found")).to_be_hidden()
    page.screenshot(path=SCREENSHOTS / "reopened.png")

    # Jupyter trusts only notebooks that it has signed, and nobody has signed a lesson in a fresh clone.
    nbformat.write(notebooks.keep_static_outputs(nbformat.read(folder / "shared.ipynb", 4)), folder / "lesson.ipynb")
    page.goto(address("notebooks/lesson.ipynb"))
    expect_the_saved_picture(page)
    assert not page.evaluate("() => [...window.jupyterapp.shell.currentWidget.model.cells].every(c => c.trusted)")


def test_a_lab_is_freed_when_its_last_view_goes(page, served):
    folder, address = served
    setup = """import fxlab, torch, weakref
weights = []
def new_lab():
    model = fxlab.examples.GatedMLP(8)
    weights.append(weakref.ref(model.gate.weight))
    return fxlab.explore(model, torch.ones(2, 8))"""
    jupyter.write_notebook(folder / "freed.ipynb", setup, "new_lab()", *["# filler" + "\n" * 40] * 8)
    jupyter.open_and_run(page, address("lab/tree/freed.ipynb") + "&reset")
    notebook = "window.jupyterapp.shell.currentWidget.content"

    def go_to(cell):
        page.evaluate(f"async () => {{ {notebook}.activeCellIndex = {cell}; await {notebook}.scrollToItem({cell}) }}")

    def expect_alive(*alive):
        for _ in range(60):
            page.wait_for_timeout(500)
            if (found := jupyter.in_kernel(page, "[weight() is not None for weight in weights]")) == str(list(alive)):
                return
        raise AssertionError(found)

    def expect_it_to_work():
        page.wait_for_timeout(2000)  # by when a view that closed has said so
        page.get_by_label("pattern silu_mul").last.click()
        expect(page.locator(".fx-caption").last).to_contain_text("silu_mul is off")
        page.get_by_label("pattern silu_mul").last.click()
        expect(page.locator(".fx-pane").last).to_contain_text("+ fxlab.silu_mul")

    expect_alive(True)
    for runs in (1, 2):
        go_to(1)
        expect(page.locator(".fx-app")).to_be_visible()
        jupyter.command(page, "notebook:run-cell")
        expect_alive(*[False] * runs, True)

    go_to(9)
    page.wait_for_timeout(2000)
    go_to(1)
    jupyter.command(page, "notebook:move-cell-up")
    jupyter.command(page, "notebook:move-cell-down")
    expect_it_to_work()

    page.evaluate("() => window.jupyterapp.shell.currentWidget.context.save()")
    page.reload()
    expect_it_to_work()

    go_to(1)
    jupyter.command(page, "notebook:create-output-view")
    expect(page.locator(".fx-app")).to_have_count(2)
    page.evaluate(
        "() => [...window.jupyterapp.shell.widgets('main')].find(w => w.title.label == 'Output View').close()"
    )
    expect(page.locator(".fx-app")).to_have_count(1)
    expect_it_to_work()
    page.screenshot(path=SCREENSHOTS / "still-alive.png")

    go_to(1)
    jupyter.command(page, "notebook:clear-cell-output")
    expect_alive(False, False, False)


def do_the_main_job(page, name):
    """Step to a site, switch its pattern, read its code, search, go back, ask why, and time."""
    right, site = page.locator(".fx-pane").last, page.get_by_label("site", exact=True)
    button(page, "Next site").click()
    page.get_by_label("pattern attention").click()
    expect(page.locator(".fx-caption")).to_contain_text("attention is off")
    expect(site).to_have_value(re.compile(r"layers\.1\."))
    shoot(page, name)
    page.get_by_label("pattern attention").click()
    expect(right).to_contain_text("+ scaled_dot")
    tab(page, "Code").click()
    expect(page.locator(".fx-found")).to_contain_text("scaled_dot")
    tab(page, "Graph").click()
    type_into(page, "Search", "layers.2.mlp")
    expect(page.locator(".fx-details")).to_contain_text("layers.2.mlp")
    button(page, "Back").click()
    expect(site).to_have_value(re.compile(r"layers\.1\."))
    page.locator("[data-pattern=merge_linears]").get_by_text("×0 why?").click()
    expect(page.locator(".fx-account")).to_contain_text("freeze")
    button(page, "Time it").click()
    expect(page.locator(".fx-header")).to_contain_text("× eager")
    expect(page.locator(".fx-banner")).to_have_count(0)


def test_the_main_job_in_notebook_7(page, served):
    folder, address = served
    jupyter.write_notebook(folder / "shared.ipynb", SETUP, LLAMA)
    jupyter.open_and_run(page, address("notebooks/shared.ipynb"))
    do_the_main_job(page, "notebook-7")


def test_the_main_job_in_marimo(page, tmp_path):
    pytest.importorskip("marimo")
    with jupyter.marimo_app(tmp_path, SETUP + LLAMA) as address:
        page.goto(address)
        do_the_main_job(page, "marimo")
