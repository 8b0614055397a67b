"""`Lab.try_kernel`: the user's kernel for a pattern, judged and timed at each layout that the model has."""

from dataclasses import dataclass, field, replace
from statistics import median

import torch
from torch.fx.experimental.proxy_tensor import make_fx

from fxlab.check.judge import copies_of
from fxlab.check.samples import Samples
from fxlab.errors import RunError, UsageError, WrongTypeError, attempt, brief
from fxlab.graph._torch import graphs, matcher, shapes
from fxlab.graph.region import Region
from fxlab.graph.source import Function
from fxlab.measure import timing
from fxlab.measure.base import Setup
from fxlab.measure.benchmark import effect_of, ratio_columns, require_budget
from fxlab.measure.results import Result
from fxlab.measure.verify import verify
from fxlab.patterns.from_nodes import guard_from, layout_guard
from fxlab.patterns.generated import GeneratedKernel
from fxlab.patterns.user import Pattern, parts_of, with_replacement
from fxlab.trace.records import grouped, type_text

_COLUMNS = ("inputs", "sites", "inductor_ms", "kernel_ms", "speedup", "speedup_low", "speedup_high", "effect")
_ALONE = "Both ran alone. In the model Inductor can also fuse these ops with their neighbours: add it, and ablate()."


@dataclass(frozen=True, repr=False)
class KernelTrial(Result):
    """What `Lab.try_kernel` returns.

    Attributes:
        pattern: The pattern with the kernel as its replacement. Its guard keeps it to the layouts that were checked.
    """

    pattern: Pattern = field(kw_only=True)


def try_kernel(setup: Setup, pattern: Pattern, kernel: Function, seconds: float) -> KernelTrial:
    require_budget(seconds)
    if not isinstance(pattern, Pattern) or not callable(kernel):
        raise WrongTypeError("try_kernel takes a Pattern and a function, as in try_kernel(table.pattern[0], kernel).")
    parts, sites = parts_of(pattern), dict[object, list[object]]()

    def note_site(match: matcher.Match) -> bool:
        if not parts.guard or parts.guard(match):
            arguments = [match.kwargs.get(name) for name in parts.parameters]
            sites[match.output_nodes()[0]] = list(torch.fx.map_arg(arguments, graphs.value_of))
        return False

    setup.compiler.trace(setup.settings.adding([with_replacement(pattern, parts.replace, note_site)], first=True))
    if not sites:
        raise UsageError(f"{pattern.name} fires nowhere in this model. Add it, and ask lab.explain why.")
    inductors, own = GeneratedKernel(parts.variants[0]), GeneratedKernel(parts.variants[0], kernel)
    rows, kinds = [], grouped((repr(list(map(graphs.argument_key, site))), site) for site in sites.values())
    for alike in kinds.values():
        args = _checked(own, alike[0])
        for larger in shapes.at_larger_sizes(alike[0]):
            if _takes(own.function, larger):
                _checked(own, larger)
        calls = {"inductor": inductors.bound_to(args), "kernel": own.bound_to(args)}
        times = setup.time(calls, setup.workload.device(), seconds / len(kinds), lambda: None)
        ratio = timing.speedup(times["inductor"], times["kernel"])
        inputs = ", ".join(_text(arg) if isinstance(arg, torch.Tensor) else repr(arg) for arg in args)
        row = {"inputs": inputs, "sites": len(alike), "effect": effect_of(ratio), **ratio_columns(ratio)}
        rows.append(row | {f"{name}_ms": 1000 * median(each) for name, each in times.items()})
    names = [name for name in parts.parameters if name not in parts.scalars]
    tensors = [[arg for arg in site if isinstance(arg, torch.Tensor)] for site in sites.values()]
    guard = guard_from(layout_guard(names, tensors, ["dtype", "device", "shape", "strides"]), parts.guard)
    changed = with_replacement(pattern, own, guard)
    whole = verify(replace(setup, settings=setup.settings.adding([changed], first=True)))
    if whole.culprit == changed.name:
        raise RunError(f"The kernel is wrong on the model's own values. {' '.join(whole.notes)} Fix it first.")
    verdict = "; ".join(f"{row['speedup']:.2f}× ({row['effect']})" for row in rows)
    notes = [f"Your kernel is right on sample values. Against Inductor's it runs at {verdict}.", _ALONE]
    notes += [] if whole else ["The model as a whole was not found right with it: add it, and verify()."]
    return KernelTrial(setup.measurement("own_kernel", _COLUMNS, rows, notes), pattern=changed)


def _takes(function: Function, fakes: list[object]) -> bool:
    with attempt("calling a search function at larger sizes"):
        return function(*fakes) is not None
    return False


def _checked(op: GeneratedKernel, site: list[object]) -> list[object]:
    """Sample arguments, once the kernel has given on these and others what the search function gives."""
    with graphs.new_fake_mode() as mode:
        fakes = graphs.pytree.tree_map_only(torch.Tensor, lambda tensor: graphs.fake_like(tensor, mode), site)
        graph = make_fx(lambda *args: graphs.pytree.tree_leaves(op.function(*args)))(*fakes).graph
    places = dict(zip(graph.find_nodes(op="placeholder"), site, strict=True))
    region = Region.of((n for n in graph.nodes if n.op == "call_function"), graph.output_node().all_input_nodes)
    samples = Samples(region, float("inf"), runs_custom_ops=True)
    args = list(samples.run(lambda values: [values.get(node, arg) for node, arg in places.items()]))

    def run(arguments: list[object]) -> list[torch.Tensor]:
        return graphs.pytree.tree_leaves(op.bound_to(arguments)())

    try:
        results = run(given := copies_of(args))
        found, wanted = (", ".join(map(_text, side)) for side in (results, samples.expected()))
        problem = f"it returns {found} in place of {wanted}" if found != wanted else ""
        if not all(graphs.same_bits(a, b) for a, b in zip(args, given, strict=True) if isinstance(a, torch.Tensor)):
            problem = "it writes to an argument"
        if not problem and any(a.numel() and a.is_set_to(b) for a, b in zip(results, run(given), strict=True)):
            problem = "it returns the same memory in each call"
        differs = problem or samples.disagreement(lambda v: run([_shifted(v.get(n, x)) for n, x in places.items()]))
    except Exception as error:
        remedy = "It must take the search function's arguments. For Triton, pass the function that launches the kernel."
        raise RunError(f"The kernel raises {brief(error).rstrip('.')}. {remedy}") from error
    if differs:
        raise RunError(f"The kernel does not do what {op.__name__} does: {differs}. Fix it first.")
    return args


def _shifted(value: object) -> object:
    """The same tensor further along in a storage, as Inductor may hand over any part of a buffer."""
    if not isinstance(value, torch.Tensor):
        return value
    storage = value.as_strided([value.untyped_storage().nbytes() // value.itemsize - value.storage_offset()], [1])
    return torch.cat([storage.new_zeros(16), storage])[16:].as_strided(value.shape, value.stride())


def _text(tensor: torch.Tensor | None) -> str:
    if tensor is None:
        return "None"
    strides = "" if tensor.is_contiguous() else f" with strides {list(tensor.stride())}"
    return type_text(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch.")) + strides
