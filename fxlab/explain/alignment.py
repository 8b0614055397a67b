"""A pattern laid on one site, checked for what a tree cannot see: repeated inputs, outside users, further outputs."""

from collections.abc import Iterator, Sequence
from functools import cached_property

import torch
from torch import fx

from fxlab.explain.aligner import EXTRA_VIEW, NOTHING, REPEATED, SLIP, Aligner, Fit, agrees, is_call, plain
from fxlab.explain.tree import Items, Op, Tree, Wildcard, ops_in
from fxlab.graph import ops
from fxlab.graph._torch import matcher
from fxlab.graph._torch.graphs import value_of

AGREEING = ("same", "swapped", "form")
_QUIET = ("same", "passed", "wildcard", "equal", "items", "again")


class Alignment:
    """A pattern laid on one site: a fit for each of its outputs, with wildcards bound and users counted."""

    def __init__(self, fits: Sequence[Fit], aligner: Aligner) -> None:
        self._aligner = aligner
        self.cost = sum(fit.cost for fit in fits)
        self.bound: dict[object, Fit] = {}
        self._claimed: list[object] = []
        self._readers: dict[fx.Node, set[fx.Node | None]] = {}
        self._skipped: set[fx.Node] = set()
        self.outputs = [self._resolve(fit, None) for fit in fits]
        self.fits = [part for output in self.outputs for part in output.walk()]
        self.nodes = list(dict.fromkeys(f.value for f in self.fits if _owns_node(f)))
        self.outside_users: list[tuple[Fit, list[fx.Node]]] = []  # a node of the site, and its users outside it
        self.underused: list[tuple[Fit, int]] = []  # a node, and how many more users the pattern wants
        self._count_users()

    @property
    def root(self) -> fx.Node:
        return self.outputs[0].value

    @cached_property
    def drawn_names(self) -> dict[int, str]:
        """The name of each part of the pattern in `Miss.pattern_nodes`, by the id of its fit."""
        return {id(fit): f"p{index}" for index, fit in enumerate(self.fits)}

    @cached_property
    def findings(self) -> list[Fit]:
        """The fits at which the graph differs, in the order in which the graph runs."""
        differing = (fit for fit in self.fits if fit.kind not in _QUIET)
        # An extra node can be reached by two paths, and a part of the pattern by several items of a list.
        return list({(fit.kind, id(fit.value if fit.kind == "extra" else fit.tree)): fit for fit in differing}.values())

    @property
    def is_exact(self) -> bool:
        return not (self.findings or self.outside_users or self.underused)

    @property
    def reads_symbolic_sizes(self) -> bool:
        return any(isinstance(value_of(used), torch.SymInt) for node in self.nodes for used in node.all_input_nodes)

    @property
    def credit(self) -> float:
        """The weight of the ops on which pattern and site agree."""
        credit = 0.0
        for fit in self.fits:
            if isinstance(fit.tree, Op) and fit.kind in AGREEING:
                credit += fit.tree.weight
            elif isinstance(fit.tree, Op) and fit.kind == "different":
                credit += fit.tree.weight * ops.kinship(fit.tree.target, matcher.extract_target(fit.value))
        return credit

    @property
    def is_near(self) -> bool:
        """Whether more of the pattern is there than is not. Anything less is a coincidence."""
        wanted = [(fit.op, fit.kind) for fit in self.fits if fit.op]
        if 2 * sum(kind == "missing" for _, kind in wanted) > len(wanted):
            return False
        padding = sum(ops.weight(f.value.target) for f in self.findings if f.kind == "extra")
        conflicts = sum(f.kind == "conflict" for f in self.findings)
        # Exactly half will do in a larger pattern if a related op makes it up: addmm for mm and add.
        related = len(wanted) > 2 and self.credit > sum(op.weight for op, kind in wanted if kind in AGREEING)
        needed = sum(op.weight for op, _ in wanted) / 2 + (-1e-6 if related else 1e-6)
        return self.credit > needed and padding + conflicts <= self.credit + 1e-6

    def _resolve(self, fit: Fit, reader: fx.Node | None) -> Fit:
        if isinstance(fit.tree, Wildcard):
            return self._resolve_wildcard(fit, fit.tree, reader)
        if isinstance(fit.value, fx.Node) and fit.kind not in ("missing", "unequal"):
            self._readers.setdefault(fit.value, set()).add(reader)
            reader = fit.value
        if fit.kind == "extra":
            self._skipped.add(fit.value)
        children = []
        for child in fit.children:
            outer = dict(self.bound)
            children.append(self._resolve(child, reader))
            if isinstance(fit.tree, Items) and fit.tree.repeats:  # each item binds afresh
                self.bound = outer
        resolved = fit._replace(children=tuple(children))
        if fit.op:
            self.bound[id(fit.op.expr)] = resolved
        return resolved

    def _resolve_wildcard(self, fit: Fit, wildcard: Wildcard, reader: fx.Node | None) -> Fit:
        first, value = self.bound.get(wildcard.key), fit.value
        if first is None or (first.value is NOTHING and isinstance(first.tree, Wildcard)):
            self.bound[wildcard.key] = fit
            if wildcard.exclusive and value in self._claimed:
                self.cost += REPEATED
                return fit._replace(kind="shared")
            if wildcard.exclusive:
                self._claimed.append(value)
            return fit
        chain = [value]
        while len(chain) < 5 and self._is_detour(chain[-1], first):
            chain.append(chain[-1].all_input_nodes[0])
        if self._aligner.may_be_one(value, first.value) and isinstance(first.tree, Wildcard):
            return fit._replace(kind="again")
        if value is NOTHING or plain(chain[-1]) == plain(first.value):
            for node, user in zip(chain, [reader, *chain], strict=False):
                if isinstance(node, fx.Node):
                    self._readers.setdefault(node, set()).add(user)
            resolved = fit._replace(kind="again", value=chain[-1])
            for node in reversed(chain[:-1]):
                self.cost += EXTRA_VIEW * (node not in self._skipped)
                resolved = Fit("extra", wildcard, node, children=(resolved,))
            return resolved
        self.cost += REPEATED
        return fit._replace(kind="conflict")

    def _is_detour(self, node: object, first: Fit) -> bool:
        """Whether a later use of a wildcard may reach the `first` one's value through this node."""
        if node is first.value or not is_call(node) or not node.all_input_nodes:
            return False
        return node in self._skipped or ops.is_view_or_cast(node.target) or isinstance(first.tree, Op)

    def _count_users(self) -> None:
        def visit(fit: Fit, above: list[fx.Node]) -> None:
            if fit.kind == "extra":
                return visit(fit.children[0], [*above, fit.value])
            limited = fit.kind == "passed" or (isinstance(fit.tree, Op) and fit.tree.users is not None)
            if limited and _owns_node(fit):
                # Once the extra nodes above it are gone, their users are this node's.
                others = [u for node in (fit.value, *above) for u in node.users if u not in self._readers.get(node, ())]
                allowed = max((fit.tree.users or 0) - fit.tree.readers, 0) if isinstance(fit.tree, Op) else 0
                if len(others) > allowed:
                    self.outside_users.append((fit, others[allowed:]))
                    self.cost += SLIP * (fit.kind != "passed")
                elif len(others) < allowed:
                    self.underused.append((fit, allowed - len(others)))
                    self.cost += SLIP
            for child in fit.children:
                visit(child, [])

        for output in self.outputs:
            # Where the pattern's last op is missing, the users of the node before it would be that op's.
            while output.kind == "missing" and (below := [c for c in output.children if c.value is output.value]):
                output = below[0]
            for child in output.children if output.kind not in ("extra", "bridge") else [output]:
                visit(child, [])


def _owns_node(fit: Fit) -> bool:
    return is_call(fit.value) and fit.kind in (*AGREEING, "different", "extra", "passed")


def align_at(trees: Sequence[Tree], node: fx.Node, aligner: Aligner, budget: float) -> Alignment | None:
    """The nearest way in which the pattern lies with its first output at `node`."""
    first = aligner.at_root(trees[0], node, budget) if isinstance(trees[0], Op) else None
    if first is None:
        return None
    fits = [first]
    for tree in trees[1:]:
        left = budget - sum(fit.cost for fit in fits)
        if isinstance(tree, Op):
            owned = {part.value for fit in fits for part in fit.walk() if _owns_node(part)}
            found = [aligner.at_root(tree, near, left) for near in _downstream(fits, owned, len(ops_in([tree])) + 2)]
            # An output that shares only an input with the others is not downstream if that input differs.
            beside = (near for near in _beside(node) if near not in owned and agrees(tree, near))
            found += [aligner.at_root(tree, near, 0.0) for near in beside]
            options = [fit for fit in (*found, aligner.fit(tree, NOTHING, left)) if fit]
            if not options:
                return None
            fits.append(min(options, key=lambda option: Alignment([*fits, option], aligner).cost))
    site = Alignment(fits, aligner)
    if any(fit.kind == "conflict" for fit in site.fits):
        # Two inputs look alike to the aligner, so only their other uses can show that they are swapped.
        for index, fit in enumerate(fits):
            for swapped in _with_inputs_swapped(fit):
                site = min(site, Alignment([*fits[:index], swapped, *fits[index + 1 :]], aligner), key=lambda s: s.cost)
    return site if site.cost <= budget + 1e-6 else None


def _downstream(fits: Sequence[Fit], owned: set[fx.Node], depth: int) -> list[fx.Node]:
    frontier = [part.value for fit in fits for part in fit.walk() if isinstance(part.value, fx.Node)]
    seen = dict.fromkeys(frontier)
    for _ in range(depth):
        frontier = [user for node in frontier for user in list(node.users)[:8] if user not in seen and is_call(user)]
        seen.update(dict.fromkeys(frontier))
    return [node for node in seen if is_call(node) and node not in owned][:200]


def _beside(node: fx.Node, reach: int = 24) -> Iterator[fx.Node]:
    earlier = later = node
    for _ in range(reach):
        earlier, later = earlier.prev, later.next
        yield from (later, earlier)


def _with_inputs_swapped(fit: Fit) -> Iterator[Fit]:
    parts = fit.children
    if fit.kind == "same" and len(parts) == 2 and all(isinstance(part.tree, Wildcard) for part in parts):
        swapped = (parts[0]._replace(value=parts[1].value), parts[1]._replace(value=parts[0].value))
        yield fit._replace(kind="swapped", cost=fit.cost + SLIP, children=swapped)
    for index, child in enumerate(parts):
        for changed in _with_inputs_swapped(child):
            yield fit._replace(cost=fit.cost + SLIP, children=(*parts[:index], changed, *parts[index + 1 :]))
