"""The pieces into which a backend cut one graph, with `split_module` or the like, joined again."""

from functools import cached_property

from torch import fx

from fxlab._torch import graphs
from fxlab.explain.joined import JoinedSubject
from fxlab.explain.subject import Subject


def is_next_piece(pieces: list[Subject], subject: Subject) -> bool:
    """Whether a graph is another piece of the graph that `pieces` come from, and no later state of one of them."""
    if any(word in part.label for part in (pieces[-1], subject) for word in ("backward", "subgraph")):
        return False
    if _reads_a_result(pieces, subject):
        return True
    origin = subject.state.describer.origin
    if not origin.function or origin is not pieces[-1].state.describer.origin:
        return False
    return not {id(value) for value in _inputs(subject)} <= {id(value) for value in _inputs(pieces[-1])}


def _reads_a_result(pieces: list[Subject], subject: Subject) -> bool:
    results = {id(graphs.value_of(node)) for piece in pieces for node in _results(piece)}
    return any(id(value) in results for value in _inputs(subject))


def _graph(subject: Subject) -> fx.Graph:
    return next(iter(subject.nodes.values())).graph


def _inputs(subject: Subject) -> list[object]:
    values = map(graphs.value_of, _graph(subject).find_nodes(op="placeholder"))
    return [value for value in values if isinstance(value, graphs.FakeTensor)]


def _results(subject: Subject) -> list[fx.Node]:
    return [node for node in _graph(subject).output_node().all_input_nodes if node.op != "placeholder"]


class CutSubject(JoinedSubject):
    is_cut = True

    @cached_property
    def bridges(self) -> dict[fx.Node, list[fx.Node]]:
        """Splitting leaves one fake tensor on both sides of a cut. Where the pieces were traced anew, types tell."""
        bridges: dict[fx.Node, list[fx.Node]] = {}
        earlier: list[tuple[fx.Node, object]] = []  # results and inputs, with their values before the join
        for primes, part in self._parts.items():
            inputs = [node for node in _graph(part).find_nodes(op="placeholder") if part.record(node).dtype]
            for node in inputs:
                record, value = part.record(node), graphs.value_of(node)
                same = [old for old, old_value in earlier if old_value is value]
                alike = [old for old, _ in earlier if self.record(old).type == record.type]
                shares_values = any(old_value is graphs.value_of(other) for _, old_value in earlier for other in inputs)
                if sources := same if shares_values else alike:
                    bridges[self.nodes[node.name + primes]] = sources[::-1]
            earlier += [(self.nodes[node.name + primes], graphs.value_of(node)) for node in (*inputs, *_results(part))]
        return bridges
