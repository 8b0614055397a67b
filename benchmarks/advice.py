"""Is explain's advice right? Spoil a pattern and a model that match, follow the advice as it is worded, and look.

    python benchmarks/advice.py [--pairs 150] [--seed 0] [--held-out] [--only WAY ...] [-v]

A case is Python source with a few settings. The follower knows nothing of how it was spoilt: it reads the sentences of
the first miss, once. The case is cured if the pattern or its repair then fires, and the compiled model gives what the
spoilt model gave in eager mode. A way that changes what the model computes has no cure, and must not read "Verified".
Inductor runs all its FX passes and generates no code, as the matcher's work ends before that.
"""

import argparse
import contextlib
import itertools
import random
import re
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.decomposition import select_decomp_table
from torch._inductor.pattern_matcher import PatternMatcherPass, fwd_only, register_replacement

import fxlab
from fxlab.graph._torch.inductor import without_codegen
from fxlab.graph.source import execute

Input = tuple[tuple[int, ...], torch.dtype, tuple[int, ...] | None]  # shape, dtype and strides


@dataclass(frozen=True)
class Case:
    """`site` is the model's lines for the place, and the last of them is its result."""

    compiler: str
    search: str
    replacement: str
    inputs: dict[str, Input]
    site: tuple[str, ...]
    examples: tuple[dict[str, Input], ...]
    before: tuple[str, ...] = ()
    also: str = ""  # another result of the model
    guard: str = ""
    tracing: str = ""  # "plain" is with fwd_only and no more, and "undecomposed" without Inductor's decompositions
    hook: str = "post_grad_custom_post_pass"
    rival: str = ""  # the search function of another pattern
    off: tuple[str, ...] = ()
    options: dict[str, object] = field(default_factory=dict)
    has_cure: bool = True


def tensor(*shape: int) -> Input:
    return shape, torch.float32, None


PAIRS = {
    "gate": ("(x / 4.0).sigmoid() * y", "y / (1 + (x / -4.0).exp())", {"x": tensor(6, 8), "y": tensor(6, 8)}),
    "norm": (
        "w * (x.float() * (x.float().pow(2).mean(-1, keepdim=True) + 1e-06).rsqrt()).to(x.dtype)",
        "F.rms_norm(x, x.shape[-1:], None, 1e-06) * w",
        {"x": tensor(6, 8), "w": tensor(8)},
    ),
    "dense": (
        "F.linear(x, w).tanh() * y",
        "y * (2 * (2 * (x @ w.T)).float().sigmoid() - 1).to(y.dtype)",
        {"x": tensor(6, 8), "w": tensor(5, 8), "y": tensor(5)},
    ),
    "swiglu": (
        "(F.silu(x) * y).clamp(-3.0, 3.0)",
        "(x.float() * y * x.float().sigmoid()).clamp(-3.0, 3.0).to(x.dtype)",
        {"x": tensor(6, 8), "y": tensor(6, 8)},
    ),
    "biased": (
        "(x @ w + y).relu()",
        "torch.addmm(y, x.flatten(0, -2), w).unflatten(0, x.shape[:-1]).clamp_min(0)",
        {"x": tensor(6, 8), "w": tensor(8, 5), "y": tensor(5)},
    ),
    "scores": (
        "(x * 0.5 + y).softmax(-1)",
        "torch.add(y, x, alpha=0.5).float().log_softmax(-1).exp().to(x.dtype)",
        {"x": tensor(6, 8), "y": tensor(8)},
    ),
}


def matching(name: str, compiler: str) -> Case:
    search, replacement, inputs = PAIRS[name]
    # Inductor makes one op of a matmul and a bias before its last hook.
    hook = "post_grad_custom_pre_pass" if name == "biased" else Case.hook
    return Case(compiler, search, replacement, inputs, (search,), (inputs,), hook=hook)


Way = Callable[[Case], Case | None]  # None where it does not apply


def written(*pairs: str, **changes: object) -> Way:
    """The model has the second text of a pair in place of the first. A text may be several lines."""

    def spoil(case: Case) -> Case | None:
        source = "\n".join(case.site)
        for old, new in zip(pairs[::2], pairs[1::2], strict=True):
            if old in source:
                *first, last = new.split("\n")
                lines = source.replace(old, last, 1).split("\n")
                at = next(index for index, line in enumerate(source.split("\n")) if old in line)
                return replace(case, site=(*lines[:at], *first, *lines[at:]), **changes)
        return None

    return spoil


def typed(inputs: dict[str, Input], dtype: torch.dtype) -> dict[str, Input]:
    return {name: (shape, dtype, strides) for name, (shape, _, strides) in inputs.items()}


def batched(case: Case) -> Case:
    is_rows = {name: shape[:1] == (6,) for name, (shape, _, _) in case.inputs.items()}
    inputs = {n: ((2, 3, *s[1:]), d, None) if is_rows[n] else (s, d, t) for n, (s, d, t) in case.inputs.items()}
    return replace(case, inputs=inputs)


def one_row(case: Case) -> Case | None:
    if "flatten" in case.replacement:  # which raises for a vector
        return None
    return replace(case, inputs={n: (s[1:] if s[0] == 6 else s, d, t) for n, (s, d, t) in case.inputs.items()})


def transposed(case: Case) -> Case | None:
    """Pattern and model both take batches, and the model's are stored in another order."""
    if "F.linear" not in case.search:
        return None
    case = batched(case)
    examples = tuple(each | {"x": ((2, 3, 8), each["x"][1], None)} for each in case.examples)
    inputs = case.inputs | {"x": ((2, 3, 8), case.inputs["x"][1], (24, 1, 3))}
    return replace(case, inputs=inputs, examples=examples, hook="joint_custom_post_pass")


def option(**options: object) -> Way:
    return lambda case: replace(case, options=case.options | options)


def shared(*parts: str) -> Way:
    ways = [written(part, f"inner = {part}\ninner", also="inner.sum()") for part in parts]
    return lambda case: next(filter(None, (way(case) for way in ways)), None)


def only(compiler: str, way: Way) -> Way:
    return lambda case: way(case) if case.compiler == compiler else None


WAYS: dict[str, Way] = {
    "swapped": written(
        "(x / 4.0).sigmoid() * y", "y * (x / 4.0).sigmoid()", "F.silu(x) * y", "y * F.silu(x)", "x @ w + y", "y + x @ w"
    ),
    "reciprocal": written("x / 4.0", "x * 0.25", "x * 0.5", "x / 2.0"),
    "square": written("x.float().pow(2)", "(x.float() * x.float())"),
    "silu_written_out": written("F.silu(x)", "(x * x.sigmoid())"),
    "wider_inside": written(".sigmoid()", ".double().sigmoid().to(x.dtype)", ".tanh()", ".double().tanh().to(x.dtype)"),
    "flattened_inside": written(
        ".sigmoid()",
        ".flatten().sigmoid().view(x.shape)",
        ".clamp(-3.0, 3.0)",
        ".flatten().clamp(-3.0, 3.0).view(x.shape)",
    ),
    "other_epsilon": written("1e-06", "1e-05"),
    "outside_user": shared("F.silu(x)", "(x / 4.0)", "F.linear(x, w)", "(x * 0.5 + y)", "(x @ w + y)"),
    "strided_input": transposed,
    "half_model": lambda case: replace(case, inputs=typed(case.inputs, torch.bfloat16)),
    "half_examples": lambda case: replace(case, examples=(typed(case.examples[0], torch.bfloat16),)),
    "batched_model": lambda case: None if case.inputs["x"][2] else batched(case),
    "dynamic": lambda case: option(dynamic=True)(case),
    "guard": lambda case: replace(case, guard="match.kwargs['x'].meta['val'].shape[-1] % 64 == 0"),
    "graph_break": written(
        "F.silu(x)",
        "part = F.silu(x)\ntorch._dynamo.graph_break()\npart",
        "(x / 4.0)",
        "part = (x / 4.0)\ntorch._dynamo.graph_break()\npart",
    ),
    "switched_off": lambda case: replace(case, off=(*case.off, "mine")),
    "taken_by_another": lambda case: replace(case, rival=case.site[-1] + ".cos()") if len(case.site) == 1 else None,
    "other_decompositions": lambda case: replace(case, tracing="plain" if case.compiler == "fxlab" else "undecomposed"),
    "training": only("inductor", option(grad=True)),
    "last_hook": only("inductor", lambda case: replace(case, hook=Case.hook)),
    "other_activation": written("F.silu(x)", "F.gelu(x)", ".tanh()", ".sigmoid()", has_cure=False),
    "extra_op": written(".sigmoid()", ".tanh().sigmoid()", ".softmax(-1)", ".abs().softmax(-1)", has_cure=False),
    "dim_from_the_front": written(".softmax(-1)", ".softmax(x.dim() - 1)", ".mean(-1,", ".mean(x.dim() - 1,"),
    "sum_for_mean": written(".mean(-1, keepdim=True)", ".sum(-1, keepdim=True).div(8)"),
    "sqrt_for_rsqrt": written(".rsqrt()", ".sqrt().reciprocal()"),
    "other_clamps": written(".relu()", ".clamp(min=0)", ".clamp(-3.0, 3.0)", ".clamp(max=3.0).clamp(min=-3.0)"),
    "einsum": written(
        "F.linear(x, w)", "torch.einsum('...i,oi->...o', x, w)", "x @ w", "torch.einsum('...i,io->...o', x, w)"
    ),
    "subtracts_the_negative": written(" + y", " - (-y)"),
    "in_place": written(".sigmoid() * y", ".sigmoid_().mul_(y)", ".relu()", ".relu_()", ".tanh()", ".tanh_()"),
    "softmax_by_its_log": written(".softmax(-1)", ".log_softmax(-1).exp()"),
    "other_numbers": written("x / 4.0", "x / 3.0", "x * 0.5", "x * 0.3", "(-3.0, 3.0)", "(-2.0, 1.0)"),
    "double_model": lambda case: replace(case, inputs=typed(case.inputs, torch.float64)),
    "vectors": one_row,
    "column_major": lambda case: replace(case, inputs=case.inputs | {"x": ((6, 8), torch.float32, (1, 6))}),
    "pass_off": lambda case: replace(case, off=(*case.off, "fuse" if case.compiler == "fxlab" else "hook")),
    "other_reduction": written(".mean(", ".amax(", ".softmax(-1)", ".cumsum(-1)", has_cure=False),
}


def laid_out(name: str, strides: Callable[[tuple[int, ...]], tuple[int, ...]]) -> Way:
    def spoil(case: Case) -> Case | None:
        shape, dtype, _ = case.inputs.get(name, ((), None, None))
        return replace(case, inputs=case.inputs | {name: (shape, dtype, strides(shape))}) if len(shape) == 2 else None

    return spoil


# These were written after the code that they try was finished.
HELD_OUT: dict[str, Way] = {
    "sigmoid_by_tanh": written(
        "(x / 4.0).sigmoid()", "((x / 8.0).tanh() * 0.5 + 0.5)", "F.silu(x)", "(x * ((x / 2.0).tanh() + 1) / 2)"
    ),
    "power_for_rsqrt": written(".rsqrt()", ".pow(-0.5)"),
    "square_method": written(".pow(2)", ".square()"),
    "hardtanh": written("(F.silu(x) * y).clamp(-3.0, 3.0)", "F.hardtanh(F.silu(x) * y, -3.0, 3.0)"),
    "matmul_for_linear": written("F.linear(x, w)", "(x @ w.T)", "x @ w + y", "F.linear(x, w.T, y)"),
    "alpha_keyword": written("(x * 0.5 + y)", "torch.add(y, x, alpha=0.5)"),
    "copied_inside": written(".sigmoid()", ".clone().sigmoid()", ".softmax(-1)", ".contiguous().clone().softmax(-1)"),
    "unsqueezed_mean": written(".mean(-1, keepdim=True)", ".mean(-1).unsqueeze(-1)"),
    "in_two_steps": written("x / 4.0", "x / 2.0 / 2.0", "x * 0.5", "x * 0.25 * 2.0"),
    "transposed_inside": written(".softmax(-1)", ".mT.softmax(-2).mT", ".tanh()", ".mT.tanh().mT"),
    "idle_dropout": written(".sigmoid() * y", ".sigmoid() * F.dropout(y, 0.1, False)", " + y", " + F.dropout(y, 0.0)"),
    "where_for_relu": written("(x @ w + y).relu()", "total = x @ w + y\ntorch.where(total > 0, total, 0.0)"),
    "returned_inner": shared("x @ w", "x * 0.5", "x.float().pow(2)", "(F.silu(x) * y)"),
    "float16_model": lambda case: replace(case, inputs=typed(case.inputs, torch.float16)),
    "padded_rows": laid_out("x", lambda shape: (shape[1] + 4, 1)),
    "weight_by_columns": laid_out("w", lambda shape: (1, shape[0])),
    "other_sign": written(" + y", " - y", ".sigmoid() * y", ".sigmoid() / y", has_cure=False),
    "other_dim": written(".softmax(-1)", ".softmax(0)", ".mean(-1,", ".mean(0,", has_cure=False),
}


def made(inputs: dict[str, Input]) -> list[torch.Tensor]:
    generator, tensors = torch.Generator().manual_seed(0), []
    for shape, dtype, strides in inputs.values():
        values = torch.randn(shape, generator=generator).to(dtype)
        tensors.append(torch.empty_strided(shape, strides, dtype=dtype).copy_(values) if strides else values)
    return tensors


def functions(case: Case) -> dict[str, Callable]:
    names = ", ".join(case.inputs)
    lines = [*case.before, *case.site[:-1], f"result = {case.site[-1]}", f"return result.cos(), {case.also}"]
    text = f"def model({names}):\n" + "".join(f"    {line}\n" for line in lines)
    for name, body in {
        "mine": case.search,
        "fused": case.replacement,
        "rival": case.rival,
        "fused_rival": f"({case.replacement}).add(1.0).sub(1.0).cos()",
    }.items():
        text += f"def {name}({names}):\n    return {body}\n" if body else ""
    return execute(f"{text}def guard(match):\n    return {case.guard or True}\n", {"torch": torch, "F": F})


@contextlib.contextmanager
def explored(case: Case) -> Iterator[fxlab.Lab]:
    defined, patterns, own = functions(case), PatternMatcherPass(pass_name="my_pass"), []
    options = {"get_decomp_fn": dict} if case.tracing == "undecomposed" else {}
    searches = [("mine", "fused", defined["guard"], each) for each in case.examples]
    searches += [("rival", "fused_rival", None, case.inputs)] if case.rival else []
    for search, replacement, guard, examples in searches:
        if case.compiler == "fxlab" and not case.tracing:
            fxlab_pattern = fxlab.Pattern(defined[search], defined[replacement], made(examples), guard=guard)
            own.append(fxlab_pattern.renamed(f"{search}_too") if search in [p.name for p in own] else fxlab_pattern)
        else:
            guards = {"extra_check": guard} if guard else {}
            arguments = defined[search], defined[replacement], made(examples), fwd_only, patterns
            register_replacement(*arguments, skip_duplicates=True, **guards, **(options if search == "mine" else {}))
    args = [x.requires_grad_(bool(case.options.get("grad"))) for x in made(case.inputs)]
    with config.patch({case.hook: patterns.apply} if case.compiler == "inductor" else {}), without_codegen():
        where = {"backend": "inductor"} if case.compiler == "inductor" else {"patterns": own or patterns}
        lab = fxlab.explore(defined["model"], args, **where, **case.options)
        for name in (case.hook if name == "hook" else name for name in case.off):
            (lab.patterns if name in lab.patterns else lab.passes)[name] = False
        yield lab


def examples_in(text: str) -> dict[str, Input]:
    found = re.findall(r"(\w+) as (\w+) \[([\d, ]*)\](?: with strides \[([\d, ]*)\])?", text)
    numbers = lambda text: tuple(map(int, re.findall(r"\d+", text)))  # noqa: E731
    return {
        name: (numbers(shape), getattr(torch, dtype), numbers(strides) or None) for name, dtype, shape, strides in found
    }


def rewritten(case: Case, code: str) -> Case:
    """The lines that computed the site stay only if another result needs them."""
    return replace(case, site=(*(case.site[:-1] if case.also else ()), *code.split("; ")))


def contiguous(case: Case, names: str) -> Case:
    return replace(case, before=tuple(f"{name} = {name}.contiguous()" for name in re.findall(r"`(\w+)`", names)))


# What a reader does on each sentence. One that is not here is not followed, and counts as a failure.
SENTENCES: dict[str, Callable[..., Case]] = {
    r"Write these ops as `([^`]*)`[.,]": rewritten,
    r"Call \.contiguous\(\) on (.*) before": contiguous,
    r"Register it also with these example inputs: (.*)": lambda c, text: replace(
        c, examples=(*c.examples, examples_in(text))
    ),
    r"Compile with dynamic=False": option(dynamic=False),
    r"For inference, run the model under torch.no_grad": option(grad=False),
    r"Capture the graph with decompositions=": option(decompositions=select_decomp_table()),
    r"Trace the pattern with plain fwd_only, on (.*)": lambda c, text: replace(
        c, tracing="plain", examples=(examples_in(text),)
    ),
    r"Apply the pattern in (\w+)\.": lambda case, hook: replace(case, hook=hook),
    r"Have the guard accept this site": lambda case: replace(case, guard=""),
    r"Move what breaks the graph": lambda case: replace(
        case, site=tuple(s for s in case.site if "graph_break" not in s)
    ),
    r"Switch it on": lambda case: replace(case, off=tuple(name for name in case.off if name != "mine")),
    r"Switch \w+_custom_\w+ on": lambda case: replace(case, off=tuple(name for name in case.off if name != "hook")),
    r"Switch (\w+) on": lambda case, on: replace(case, off=tuple(name for name in case.off if name != on)),
    r"Switch (\w+) off": lambda case, name: replace(case, off=(*case.off, name)),
}


def fires(lab: fxlab.Lab) -> bool:
    return any(name.startswith("mine") for name in lab.trace.rewrite_counts())


def is_cured(lab: fxlab.Lab, spoilt: Case) -> bool:
    args = made(spoilt.inputs)
    tolerance = {"atol": 0.05, "rtol": 0.05} if args[0].itemsize == 2 else {"atol": 2e-6, "rtol": 2e-6}
    pairs = zip(lab(*args), functions(spoilt)["model"](*args), strict=True)
    return fires(lab) and all(
        (a.dtype, a.shape) == (b.dtype, b.shape) and torch.allclose(a, b, **tolerance) for a, b in pairs
    )


def outcome(case: Case) -> tuple[str, str]:
    """What came of it, and what explain said."""
    with explored(case) as lab:
        if fires(lab):
            return "still matches", ""
        miss = lab.explain("mine").misses[0]
        advice, followed, repairs = list(dict.fromkeys(d.advice for d in miss.differences if d.advice)), case, []
        is_promised = miss.verdict in ("Verified", "Repairable")
        if not case.has_cure:
            return "false promise" if is_promised else "rightly no fix", str(miss)
        for sentence in (each.removeprefix("Not tried: ") for each in advice):
            repairs += [miss.repair()] if sentence.startswith("Add miss.repair()") else []
            for words, follow in SENTENCES.items():
                if found := re.match(words, sentence):
                    followed = follow(followed, *found.groups())
    with explored(followed) as lab:
        for repair in repairs:
            lab.add(repair)
        return "cured" if is_cured(lab, case) else "false promise" if is_promised else "not cured", str(miss)


def spoilt(pair: str, compiler: str, ways: tuple[str, ...]) -> Case | None:
    case = matching(pair, compiler)
    for way in ways:
        before, case = case, (WAYS | HELD_OUT)[way](case)
        if case is None or case == before:
            return None
    try:
        functions(case)["model"](*made(case.inputs))
    except (RuntimeError, IndexError):  # two ways that do not go together
        return None
    return case


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--pairs", type=int, default=150, help="how many cases to spoil in two ways")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--held-out", action="store_true", help="the ways that were written last")
    parser.add_argument("--only", nargs="+", help="just these ways together")
    parser.add_argument("-v", "--verbose", action="store_true", help="print what explain said where it failed")
    options = parser.parse_args()
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    firsts, places = list(HELD_OUT if options.held_out else WAYS), list(itertools.product(PAIRS, ("fxlab", "inductor")))
    twos = [(*place, (a, b)) for place in places for a in firsts for b in WAYS if a != b]
    random.Random(options.seed).shuffle(twos)
    singles = [(*place, ways) for ways in ([tuple(options.only)] if options.only else zip(firsts)) for place in places]
    counts, wanted = Counter(), 0 if options.only else options.pairs
    for pair, compiler, ways in (*singles, *twos):
        done = sum(count for (size, _, result), count in counts.items() if size == 2 and result != "still matches")
        if (pair, compiler, ways) not in singles and done >= wanted:
            break
        if case := spoilt(pair, compiler, ways):
            result, said = outcome(case)
            counts[len(ways), compiler, result] += 1
            if result in ("not cured", "false promise") or options.only:
                print(
                    f"{result}: {pair} on {compiler}, {' and '.join(ways)}",
                    said * options.verbose,
                    sep="\n" * options.verbose,
                    flush=True,
                )
    for key in sorted(counts):
        print(f"{key[0]} way(s), {key[1]}: {counts[key]} {key[2]}")
    total = Counter(result for _, _, result in counts.elements())
    share = total["cured"] / max(total["cured"] + total["not cured"] + total["false promise"], 1)
    print(f"Cured: {share:.1%} (target 95%). False promises: {total['false promise']} (target 0).")
    return int(share < 0.95 or total["false promise"] > 0)


if __name__ == "__main__":
    sys.exit(main())
