"""A seeded random walk through the workbench. For the long one: FXLAB_CLICKS=500 pytest tests/viewer/test_walk.py"""

import ast
import os
import random

import pytest
from support import jupyter
from support.browsing import button, settle, shoot, type_into

pytestmark = [pytest.mark.browser, pytest.mark.slow, pytest.mark.xdist_group("browser")]

SETUP = """import fxlab, torch
from fxlab.graph._torch import inductor
from fxlab.lab.workbench import LabWorkbench
model, args = fxlab.examples.llama(layers=3, length=8, width=16, device="cpu")

def known():
    trace, scene = lab.trace, widget.scene
    number = scene["address"].get("step", "")
    step = trace.steps[int(number)] if number.isdigit() else None
    return repr({
        "switches": {f"{switch.kind} {switch.name}": switch.on for switch in trace.switches},
        "counts": dict(trace.rewrite_counts()),
        "view": scene["address"]["view"],
        "step": step and step.name,
        "after": step and [node.name for node in step.after.nodes],
        "boxes": [[" ".join(box) for box in pane["boxes"]] for pane in scene["panes"]],
        "error": widget.status.get("error"),
    })
"""
LABS = {
    "inference": "lab = fxlab.explore(model, args)\nlab.kernels(seconds=0.01)",
    "training": "lab = fxlab.explore(model, args, grad=True)",
    "inductor": 'lab = fxlab.explore(model, args, backend="inductor")',
}
TABS = {
    "change": "Graph",
    "whole": "Graph",
    "code": "Code",
    "kernels": "Kernels",
    "why": "Why not?",
    "timing": "Timing",
}
CLICKABLE = (
    ".fx-side input",
    ".fx-side [data-pass] button",
    ".fx-side [data-pattern] button, .fx-total",
    "[role=tab]",
    ".fx-stepper button, .fx-crumbs button, .fx-story button, .fx-members button",
    ".fx-modes button:text-matches('changes|whole')",
    ".fx-box",
    "[aria-label=Search]",
)
VIEW = """() => {
    const all = (selector, read, within = document) => [...within.querySelectorAll(selector)].map(read);
    return {
        tab: all(".fx-tab[aria-selected=true]", (tab) => tab.textContent),
        step: all(".fx-current[data-pass]", (row) => row.dataset.pass),
        menus: all(".fx-content select:not([aria-label=kernel])", (menu) => menu.value),
        path: all(".fx-crumbs button", (crumb) => crumb.textContent),
        titles: all(".fx-pane", (pane) => pane.dataset.title),
        boxes: all(".fx-pane", (pane) => all(".fx-box", (box) => box.dataset.nodes, pane)),
        code: all(".fx-content > .fx-code", (code) => code.textContent),
        selected: all(".fx-selected, .fx-found", (each) => each.dataset.nodes ?? each.textContent),
    };
}"""
SIDEBAR = """() => ({
    switches: [...document.querySelectorAll(".fx-side input")].map((box) => [box.ariaLabel, box.checked]),
    counts: [...document.querySelectorAll("[data-pattern]")]
        .map((row) => [row.dataset.pattern, row.lastChild.textContent]),
})"""


def view(page):
    """What is shown, once it agrees with Python."""
    page.wait_for_selector(".fx-app:not(.fx-waiting):not(:has(progress))")
    shown, sidebar = page.evaluate(VIEW), page.evaluate(SIDEBAR)
    known = ast.literal_eval(ast.literal_eval(jupyter.in_kernel(page, "known()")))
    assert page.locator(".fx-status span").all_text_contents() == ([known["error"]] if known["error"] else [])
    assert not known["error"] or "do not freeze" in known["error"]  # the one switch that training refuses
    assert shown["tab"] == [TABS[known["view"]]] and shown["boxes"] == known["boxes"]
    assert [(name, on) for name, on in sidebar["switches"] if known["switches"][name] != on] == []
    for name, figure in sidebar["counts"]:
        count = f"×{known['counts'].get(name, 0)}" if known["switches"][f"pattern {name}"] else "off"
        assert figure.split()[0] == count
    if known["step"] and shown["tab"] != ["Kernels"]:
        assert shown["step"] in ([known["step"]], [])  # while the list holds still, it may lack the step
        nodes = {name for boxes in shown["boxes"][-1:] for box in boxes for name in box.split()}
        assert (
            nodes <= set(known["after"]) or shown["titles"][-1] == "after"
        )  # which may show what a later rewrite took
    return shown


def click_somewhere(page, chance):
    """Returns whether it was a switch."""
    while True:
        selector = chance.choice(CLICKABLE)
        targets = [each for each in page.locator(".fx-app").locator(selector).all() if each.is_enabled()]
        if targets:
            break
    target = chance.choice(targets)
    if selector == "[aria-label=Search]":
        type_into(page, "Search", chance.choice(["mm", "layers.1", "mul", "k7", "no such thing"]))
        page.wait_for_timeout(300)  # for the index
    elif selector == ".fx-box":
        target.press("Enter")  # it may lie outside its pane
    else:
        target.click()
    return selector == ".fx-side input"


@pytest.mark.parametrize("name", LABS)
def test_after_each_click_the_page_agrees_with_python_and_back_undoes_it(name, page, served):
    folder, address = served
    no_cpp = 'inductor.missing_compiler = lambda device: "no time for C++"\n' * (name != "inductor")
    jupyter.write_notebook(folder / f"{name}.ipynb", SETUP, f"{no_cpp}{LABS[name]}\nwidget = LabWorkbench(lab)\nwidget")
    jupyter.open_and_run(page, address(f"lab/tree/{name}.ipynb") + "&reset")
    page.locator(".fx-box").first.wait_for(timeout=240_000)
    page.locator(".fx-app").scroll_into_view_if_needed()
    chance, moves, clicks = random.Random(name), 0, -(-int(os.environ.get("FXLAB_CLICKS", "24")) // len(LABS))
    for _ in range(clicks):
        before = view(page)
        is_switch = click_somewhere(page, chance)
        page.mouse.move(0, 0)
        after = view(page)
        # Back moves the place. It undoes neither a switch nor the choice of a node.
        if not is_switch and after | {"selected": []} != before | {"selected": []}:
            button(page, "Back").click()
            assert view(page) == before
            button(page, "Forward").click()
            assert view(page) == after
            moves += 1
    settle(page)
    shoot(page, f"walk-{name}")
    assert moves > clicks / 5
    page.evaluate("() => window.jupyterapp.shell.currentWidget.sessionContext.shutdown()")
