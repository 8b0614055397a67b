"""Where in a wrong graph the values first depart from those of the graph before it."""

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import fx

from fxlab.check.changes import Change, changes_between, counterparts_in
from fxlab.check.float64 import InFloat64
from fxlab.check.judge import Judge
from fxlab.check.observed import copies_of
from fxlab.errors import brief
from fxlab.graph._torch import graphs
from fxlab.graph.region import Values
from fxlab.graph.state import GraphState
from fxlab.measure.rerun import Reference, module_to_run
from fxlab.trace.records import Node, Snapshot

log = logging.getLogger(__name__)

_MOST_RIVALS = 3  # old values to try in the place of one new one


class NodeError(NamedTuple):
    node: Node
    error: float  # the largest, relative to the largest value
    wrong: bool


Compare = Callable[[str, torch.Tensor, str], NodeError]  # a new node's name and value, and the old node's name


def node_errors(reference: Reference, before: GraphState, after: GraphState, later: Reference) -> list[NodeError]:
    """For each node of `after` that has a counterpart in `before`, in order. `later` has the inputs of `after`."""
    old, new = module_to_run(before), module_to_run(after)
    counterparts = {node.name: was.name for node, was in counterparts_in(old.graph, new.graph).items()}
    if later is not reference:
        counterparts = _traced_from(before.snapshot, after.snapshot)

    @functools.cache
    def values(lean: int | None) -> dict[str, torch.Tensor]:
        kept: dict[str, torch.Tensor] = {}

        def keep(node: fx.Node, value: object) -> None:
            if node.op.startswith("call") and isinstance(value, torch.Tensor):
                with graphs.real_tensors():
                    kept[node.name] = value.to("cpu", copy=True)  # the device may have no room for all of them

        reference.run(before, None if lean is None else InFloat64(lean), keep)
        return kept

    def compare(name: str, value: torch.Tensor, counterpart: str) -> NodeError:
        expected = values(None)[counterpart]
        (finding,) = Judge({counterpart: expected}, values).compare({counterpart: value.cpu()})
        sizes = (expected if expected.is_complex() else expected.double()).abs().nan_to_num(0, 0, 0)
        scale = float(sizes.max()) if sizes.numel() else 0.0
        return NodeError(after.snapshot.by_name[name], finding.max_abs_error / (scale or 1), finding.ok is False)

    def note(node: fx.Node, value: object) -> None:
        counterpart = counterparts.get(node.name, "")
        if counterpart in expected and isinstance(value, torch.Tensor) and "empty" not in str(node.target):
            errors.append(compare(node.name, value, counterpart))

    expected, errors = values(None), list[NodeError]()
    try:
        later.run(after, on_node=note)
    except Exception as error:  # a graph that raises has still shown its values up to there
        log.info("Values were compared only until the graph raised %s", brief(error))
    first = next((at for at, error in enumerate(errors) if error.wrong), None)
    if first is not None and later is reference:
        for change in changes_between(old.graph, new.graph):
            if change.new.outputs[0].name == errors[first].node.name and len(change.new.nodes) > 1:
                real = reference.values_of(before, {node.name for node in change.old.inputs})
                errors[first:first] = _earlier(change, {node: real[node.name] for node in change.old.inputs}, compare)
                break
    return errors


def _earlier(change: Change, inputs: Values, compare: Compare) -> list[NodeError]:
    """A new node inside a site has no counterpart by name. It departs if an old value in its place puts all right."""
    (result,), (wanted,) = change.new.outputs, change.old.outputs

    def new_values(given: Values) -> Values:
        values = change.new_inputs(dict(zip(inputs, copies_of(list(inputs.values())), strict=True))) | given
        change.new.compute([result], values)
        return values

    try:
        with graphs.real_tensors():
            change.old.compute([wanted], olds := dict(zip(inputs, copies_of(list(inputs.values())), strict=True)))
            for node, value in new_values({}).items():
                if node is result or node not in change.new.nodes or not isinstance(value, torch.Tensor):
                    continue
                alike = [was for was in change.old.nodes if _kind(olds[was]) == _kind(value)]
                rivals = sorted(((compare(node.name, value, was.name), was) for was in alike), key=lambda r: r[0].error)
                for error, was in rivals[:_MOST_RIVALS] if all(error.wrong for error, _ in rivals) else ():
                    if not compare(result.name, new_values({node: olds[was]})[result], wanted.name).wrong:
                        return [error]
    except Exception as error:
        log.info("The values inside the site cannot be compared: %s", brief(error))
    return []


def _kind(value: object) -> object:
    return (value.shape, value.dtype) if isinstance(value, torch.Tensor) else None


def _traced_from(before: Snapshot, after: Snapshot) -> dict[str, str]:
    """Of the nodes that one op was split into, the last of its type has its value."""
    last = {
        origin: node.name
        for node in after.nodes
        for origin in node.origins
        if origin in before.by_name and node.type == before.by_name[origin].type
    }
    return {name: origin for origin, name in last.items()}
