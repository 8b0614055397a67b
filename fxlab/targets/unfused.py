"""The kernels of a target that fuses nothing itself: one for each op, and one for each engine."""

from collections.abc import Sequence

from fxlab.errors import RunError
from fxlab.explain.kernels import Terms, library_code, title_of, working_nodes
from fxlab.graph._torch.inductor import kernels_in
from fxlab.graph.history import History
from fxlab.targets.base import Program, Target
from fxlab.trace.cost import format_bytes
from fxlab.trace.kernels import Boundary, KernelKind, Meeting, Schedule, ScheduledKernel, meetings
from fxlab.trace.records import Node, Snapshot, engine_of, grouped


def schedule_of_program(
    program: Program, label: str, history: History, target: Target, args: Sequence[object]
) -> Schedule:
    """Call this after the program has run on `args`."""
    if program.schedules:
        return program.schedules[0]
    if program.unseen:
        raise RunError(f"With this torch, fxlab could not see {program.unseen[0]}. Use generated_code() to read them.")
    snapshot = program.steps[-1].after if program.steps else history.state.snapshot
    made_by = "aten" if target.name == "inductor" else target.name  # Inductor did not run, as the program's notes say
    sources, terms = program.node_code(args), Terms(snapshot, label)
    working = [node for node in snapshot.nodes if engine_of(node.partition) or working_nodes([node])]
    members = list(grouped((n.partition if engine_of(n.partition) else n.name, n) for n in working).values())
    reads = [_reads(nodes, snapshot) for nodes in members]
    outputs = set(_reads(snapshot.nodes[-1:], snapshot))
    needed = outputs.union(*reads)
    writes = [_writes(nodes, needed, snapshot) for nodes in members]
    kernels = []
    for nodes, read, written in zip(members, reads, writes, strict=True):
        engine = engine_of(nodes[0].partition)
        code = kernels_in(sources[nodes[0].name]) if nodes[0].name in sources else ""
        title, operation = (nodes[0].partition,) * 2 if engine else (title_of(nodes), nodes[0].name)
        kind: KernelKind = "generated" if code else "library"
        code = code or "\n".join(library_code("", node, snapshot) for node in working_nodes(nodes))
        names, nbytes = tuple(node.name for node in nodes), (sum(read.values()), sum(written.values()))
        kernels.append(ScheduledKernel(title, kind, names, *nbytes, code=code, operations=(operation,)))
    boundaries = (_boundary(meeting, members, terms, made_by) for meeting in meetings(reads, writes, outputs))
    return Schedule(label, made_by, tuple(kernels), tuple(boundaries))


def _stored(node: Node, snapshot: Snapshot) -> Node:
    """The node whose memory this one's value lies in. An item of a tuple has memory of its own."""
    while node.kind == "view" and node.inputs and node.target != "operator.getitem" and not engine_of(node.partition):
        node = snapshot.by_name[node.inputs[0]]
    return node


def _reads(nodes: Sequence[Node], snapshot: Snapshot) -> dict[str, int]:
    own, reads = {node.name for node in nodes}, dict[str, int]()
    for name in dict.fromkeys(name for node in nodes for name in node.inputs):
        view = snapshot.by_name[name]
        stored = _stored(view, snapshot)
        if stored.name not in own and stored.nbytes:
            reads[stored.name] = min(reads.get(stored.name, 0) + view.nbytes, stored.nbytes)
    return reads


def _writes(nodes: Sequence[Node], needed: set[str], snapshot: Snapshot) -> dict[str, int]:
    if engine_of(nodes[0].partition):
        return {node.name: node.nbytes for node in nodes if node.name in needed}
    items = [user for user in snapshot.users.get(nodes[0].name, ()) if user.target == "operator.getitem"]
    return {node.name: node.nbytes for node in items or nodes}


def _boundary(meeting: Meeting, members: Sequence[Sequence[Node]], terms: Terms, target: str) -> Boundary:
    first, second, value = members[meeting.first], members[meeting.second], meeting.main_value
    reader, size = terms.op(terms.reader(second, value)), format_bytes(meeting.nbytes)
    if meeting.passed:
        met = f"{reader} reads {terms.value(value)}"
    else:
        met = f"{terms.op(terms.reader(first, value))} and {reader} both read {terms.value(value)}"
    left_out = [nodes[0] for nodes in (first, second) if not engine_of(nodes[0].partition)]
    if not left_out:
        why = "they are in two engines"
    elif left_out[0].partition and left_out[0].note:
        why = f"`{left_out[0].label}` stayed in torch ({left_out[0].note})"
    else:
        why = f"the target {target} runs each op by itself"
    reason = f"{met}, but {why}, so {size} go through memory."
    return Boundary(meeting.first, meeting.second, meeting.nbytes, "library_call", reason, value, bool(meeting.passed))
