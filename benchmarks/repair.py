"""From a miss to a fusion: what repairs and opportunities gain, how many repairs succeed, and what explaining costs."""

import functools
import re
import statistics
import time
from collections.abc import Callable

import torch
import transformers as hf
from common import report, run, timed, zoo
from responsiveness import compile_once
from support.changed_sites import Changed, repaired_or_refused, seeded_misses
from torch._inductor import config as inductor_config
from torch._inductor.pattern_matcher import PatternMatcherPass

import fxlab

ROUNDS = 15
SEEDED_SITES = 60


def _qwen2(device: torch.device) -> tuple[torch.nn.Module, dict[str, object]]:
    config = hf.Qwen2Config(
        num_hidden_layers=2,
        hidden_size=256,
        intermediate_size=688,
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=512,
        attn_implementation="eager",
    )
    inputs = {"input_ids": torch.randint(1, 512, (1, 1024), device=device), "use_cache": False}
    return hf.Qwen2ForCausalLM(config).eval().to(device), inputs


def qwen2(device: torch.device) -> None:
    """Record stock Inductor on a Qwen2 with its attention written out, and register the repair of the first miss."""
    model, inputs = _qwen2(device)
    tokens = inputs["input_ids"]

    # Two functions, so that Dynamo keeps the code of each.
    stock = torch.compile(lambda: model(input_ids=tokens, use_cache=False).logits)
    repaired = torch.compile(lambda: model(tokens, use_cache=False).logits)
    with torch.no_grad():
        with fxlab.record() as trace:
            stock()
        miss = trace.explain("_sfdp_*").misses[0]
        pattern, patterns = miss.repair(), PatternMatcherPass()
        pattern.register(patterns)
        with inductor_config.patch(joint_custom_post_pass=patterns.apply), fxlab.record() as trace:
            found = repaired()
        print(miss, pattern.code, sep="\n\n")
        sites = trace.rewrite_counts()[pattern.name]
        report("Qwen2, attention fused by the repair", f"{sites} of 2 layers", "all", sites == 2)
        error = float((found - model(tokens, use_cache=False).logits).abs().max())
        report("Qwen2, largest difference from eager", f"{error:.1e}", "1e-4", error <= 1e-4)
        report(
            "Qwen2, speed-up over stock Inductor",
            _speed_up(lambda: stock().sum().item(), lambda: repaired().sum().item()),
        )


def dinov2(device: torch.device) -> None:
    """The pretrained facebook/dinov2-small, which is downloaded."""
    model = hf.AutoModel.from_pretrained("facebook/dinov2-small").eval().to(device)
    _first_opportunities("DINOv2", model, {"pixel_values": torch.randn(2, 3, 224, 224, device=device)}, layers=12)


def gemma(device: torch.device) -> None:
    config = hf.GemmaConfig(
        num_hidden_layers=4,
        hidden_size=256,
        intermediate_size=2048,
        num_attention_heads=4,
        num_key_value_heads=1,
        head_dim=64,
        vocab_size=512,
    )
    inputs = {"input_ids": torch.randint(1, 512, (1, 512), device=device), "use_cache": False}
    _first_opportunities("Gemma", hf.GemmaForCausalLM(config).eval().to(device), inputs, layers=4)


def _first_opportunities(name: str, model: torch.nn.Module, inputs: dict[str, object], layers: int) -> None:
    """Add the patterns of the first rows, and time the lab on target="aten" with and without them, in turns."""
    plain, fused = (fxlab.explore(model, (), inputs) for _ in range(2))
    found = fused.opportunities()
    print(found)
    first = found.table.head(2)
    for pattern in first.pattern:
        fused.add(pattern)
    rewrites = [rewrite for step in fused.trace.steps for rewrite in step.rewrites]
    modules = " ".join(node.module for r in rewrites if r.pattern == first.pattern[0].name for node in r.removed)
    reached = len(set(re.findall(r"layers?\.(\d+)", modules)))
    report(f"{name}, layers in which the first pattern fires", f"{reached} of {layers}", "all", reached == layers)
    is_right = fused.verify().ok
    report(f"{name}, verify()", "equal to eager" if is_right else "wrong", "equal", is_right)
    calls = [lambda lab=lab: lab(**inputs)[0].sum().item() for lab in (plain, fused)]
    report(f"{name}, gain of the first {len(first)} patterns on aten", _speed_up(*calls))


def _speed_up(before: Callable[[], object], after: Callable[[], object]) -> str:
    """The median ratio of calls in turns, with its quartiles. The first round compiles, and does not count."""
    times = [(timed(before), timed(after)) for _ in range(ROUNDS + 1)][1:]
    low, middle, high = statistics.quantiles(old / new for old, new in times)
    old, new = (1000 * statistics.median(column) for column in zip(*times, strict=True))
    return f"{middle:.2f}× (quartiles {low:.2f} and {high:.2f}; {old:.0f} to {new:.0f} ms)"


def seeded(_: torch.device) -> None:
    """The changed sites of the tests, in greater number. `repaired_or_refused` raises if a repair changes results."""
    kept, broken = (
        sum(repaired_or_refused(model, miss) for model, miss, _ in seeded_misses(kinds, SEEDED_SITES))
        for kinds in (Changed.KEEPING, Changed.BREAKING)
    )
    report("Changes that keep the meaning, repaired", f"{kept} of {SEEDED_SITES}", "90%", kept >= 0.9 * SEEDED_SITES)
    report("Changes that break it, covered by a repair with the changed results", f"{broken} of {SEEDED_SITES}")


def explaining(_: torch.device) -> None:
    """CPU time. The compile is a second one: its passes run, and its C++ comes from the cache."""
    for name, (model, inputs) in {"Llama-4": zoo.llama(4), "Qwen2": _qwen2(torch.device("cpu"))}.items():
        compile_once(model, inputs)
        shares = []
        for _ in range(3):
            compiling = timed(functools.partial(compile_once, model, inputs), time.process_time)
            with fxlab.record() as trace:
                compile_once(model, inputs)
            shares.append(timed(functools.partial(trace.explain, "_sfdp_*"), time.process_time) / compiling)
        share = statistics.median(shares)
        figure = f"{share:.0%} of a compile of {compiling:.1f} s ({shares[0]:.0%} the first time in a process)"
        report(f"{name}, explain('_sfdp_*')", figure, "15%", share <= 0.15)


if __name__ == "__main__":
    run(qwen2, dinov2, gemma, seeded, explaining)
