"""Whether the nodes that a user chose can be a pattern, and if not, why."""

import operator
from collections.abc import Iterable

from torch import fx

from fxlab.errors import UsageError
from fxlab.graph import nodes
from fxlab.graph.region import Region
from fxlab.patterns.chains import is_free, region_of, without_outer_views


def selected_region(chosen: Iterable[fx.Node]) -> Region:
    """The views between the chosen nodes join them, and those at the edge are left out."""
    members = set(chosen)
    for node in sorted(members):
        _require_fusable(node)
    between = _between(members)
    if obstacle := next((node for node in between if not is_free(node)), None):
        raise refusal(
            f"{obstacle.name} lies between them, so they cannot run as one op", "Select it too, or fewer nodes"
        )
    members = without_outer_views(members | set(between))
    if not members:
        raise refusal("they are only views, which move no data", "Select nodes that compute")
    _require_connected(members)
    region = region_of(members)
    if not any(map(nodes.is_tensor, region.inputs)):
        raise refusal("they read no tensor", "Select the node that uses their result too")
    _require_own_memory(region)
    return region


def refusal(cause: str, remedy: str) -> UsageError:
    return UsageError(f"These nodes cannot be a pattern: {cause}. {remedy}.")


def _require_fusable(node: fx.Node) -> None:
    if node.op != "call_function":
        kind = {"placeholder": "an input", "get_attr": "a constant"}.get(node.op, "the graph's output")
        raise refusal(f"{node.name} is {kind}, and no op", "Select only ops: what they read becomes the parameters")
    if not nodes.is_pure(node):
        if nodes.written_by(node):
            problem = "writes to a tensor"
        elif nodes.namespace_of(node.target) == "aten":
            problem = "may give another result each time, or has a side effect"
        else:
            problem = "is no tensor op of torch's or fxlab's, so no kernel can be generated for it"
        raise refusal(f"{node.name} {problem}", "Leave it out")


def _between(members: set[fx.Node]) -> list[fx.Node]:
    """The other nodes that depend on one member, and that another member depends on."""
    after, node, last = set(members), min(members), max(members)
    while node < last:
        node = node.next
        if not after.isdisjoint(node.all_input_nodes):
            after.add(node)
    needed = set(members)
    for node in sorted(after, reverse=True):
        if not needed.isdisjoint(node.users):
            needed.add(node)
    return sorted(needed - members)


def _require_connected(members: set[fx.Node]) -> None:
    """Nodes that read the same tensor count as connected: one kernel reads it once."""
    reached = [max(members)]
    for node in reached:
        siblings = (user for used in node.all_input_nodes if nodes.is_tensor(used) for user in used.users)
        near = {*node.all_input_nodes, *node.users, *siblings}
        reached += sorted((near & members) - set(reached))
    if apart := members - set(reached):
        cause = f"{min(apart).name} and {max(members).name} share no value"
        raise refusal(cause, "Select the nodes of one site: the pattern finds the equal ones by itself")


def _require_own_memory(region: Region) -> None:
    """An op's results may not share memory."""
    owners: dict[fx.Node, fx.Node] = {}
    for output in region.outputs:
        if not nodes.is_tensor(output) and output.target is not operator.getitem:
            raise refusal(f"{output.name} gives something other than a tensor", "Leave it out")
        if (first := owners.setdefault(nodes.base_of(output), output)) is not output:
            cause = f"{first.name} and {output.name} share memory, and both are used outside them"
            raise refusal(cause, "Select the users of one of them too")
