"""What a repair gains where stock Inductor fuses no attention."""

import statistics

import torch
import transformers as hf
from common import report, run, timed
from torch._inductor import config as inductor_config
from torch._inductor.pattern_matcher import PatternMatcherPass

import fxlab

ROUNDS = 15


def qwen2(device: torch.device) -> None:
    """Record stock Inductor on a Qwen2 with its attention written out, and register the repair of the first miss."""
    config = hf.Qwen2Config(
        num_hidden_layers=2,
        hidden_size=256,
        intermediate_size=688,
        num_attention_heads=8,
        num_key_value_heads=4,
        vocab_size=512,
        attn_implementation="eager",
    )
    model = hf.Qwen2ForCausalLM(config).eval().to(device)
    tokens = torch.randint(1, 512, (1, 1024), device=device)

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
        stock()  # recording dropped its code
        times = [[timed(lambda call=call: call().sum().item()) for call in (stock, repaired)] for _ in range(ROUNDS)]
    before, after = (statistics.median(column) for column in zip(*times, strict=True))
    report(
        "Qwen2, speed-up over stock Inductor", f"{before / after:.2f}× ({1000 * before:.0f} to {1000 * after:.0f} ms)"
    )


if __name__ == "__main__":
    run(qwen2)
