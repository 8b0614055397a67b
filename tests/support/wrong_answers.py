"""Plausible wrong answers to the course's exercises, each with a part of the hint that its check must print.

They run in the lesson's own kernel, after the solution.
"""


def function(signature, *lines):
    return "\n    ".join([f"def {signature}:", *lines])


def switches(*off, fuse=True):
    return f"lab.passes['fuse'] = {fuse}\nlab.patterns.update({{name: name not in {off} for name in lab.patterns}})"


def one_part(result):
    return function("one_part(x)", "y = x.sin()", "cos, exp = y.cos(), y.exp()", f"return {result}")


def pattern(search, replacement):
    return f"my_pattern = fxlab.Pattern(lambda x: {search}, lambda x: {replacement}, [torch.ones(2)], name='mine')"


def gate(name, *lines):
    return function(f"{name}(x, y)", *lines, "return torch.sigmoid(x * 1.702) * x + y")


def quantise_once(values):
    scale = "scale = blocks.abs().amax(-1, keepdim=True) / 127"
    return function("quantise_once(x)", "blocks = x.view(2048, 32, 32)", scale, f"return {values}, scale")


def frugal(result):
    return function("frugal(x)", f"return {result}")


def division(target, operand):
    return function(
        "divide_by_multiplying(gm)",
        "for node in gm.graph.find_nodes(op='call_function', target=operator.truediv):",
        f"    node.target, node.args = {target}, (node.args[0], {operand})",
        "return PassResult(gm, True)",
    )


def lowering(*kept):
    return f"answer = fxlab.Lowering('onnxruntime', keep_in_torch={list(kept)}, min_block_size=1)"


CONDITIONS = ["y > 0", "x.sum() > 0", "y.sum() >= 0", "y.sum() > 1", "(y > 0).all()", "(y > 0).any()", "y.sum(0) > 0"]

# By the lesson's number, with one entry for each of its exercises.
WRONG_ANSWERS = {
    1: [
        {
            switches("attention"): "still has no silu",
            switches("attention", "silu_mul"): "Exactly one",
            switches("attention", fuse=False): "fuse is off",
        }
    ],
    2: [
        {one_part(f"torch.where({condition}, cos, exp)"): "results differ" for condition in CONDITIONS}
        | {one_part("cos if y.sum() > 0 else exp"): "one graph"}
    ],
    3: [{"before, after = 6, 4": "one read per input"}],
    4: [
        {
            pattern("torch.sqrt(x)", "torch.rsqrt(x)"): "changes the results",
            pattern("torch.sqrt(x)", "1 / torch.rsqrt(x)"): "only op left",
            pattern("1 / torch.sqrt(x)", "torch.rsqrt(x.abs())"): "changes the results",
            pattern("1 / torch.sqrt(x.exp())", "torch.rsqrt(x.exp())"): "No pattern fires",
        }
    ],
    5: [
        {function("first(x, y)", "return torch.sigmoid(x * 1.702) * x + x"): "no longer computes"},
        {gate("second"): "'open'", gate("second", "statistics['open'] = torch.sigmoid(x).mean()"): "'open'"},
        {gate("third"): "'shape'"},
    ],
    6: [{f"keyword = {keyword!r}": "Which argument" for keyword in ("scale", "attn_mask", "causal")}],
    7: [
        {
            "pipeline = default": "not in the pipeline",
            "pipeline = default.insert_before('fuse_frozen', cancel)": "had already run",
            "pipeline = fxlab.Pipeline([cancel, default['fuse']])": "Keep all the passes",
        }
    ],
    8: [
        {
            quantise_once("(blocks / scale).round()"): "shapes that",
            quantise_once("(blocks / scale).round().view(2048, 1024).to(torch.int8)"): "dtypes",
            quantise_once("(blocks / scale).view(2048, 1024)"): "values differ",
        }
    ],
    9: [
        {
            frugal("waves(x).detach()"): "gradient",
            frugal("waves(x).detach() + (x - x.detach())"): "gradient",
            frugal("checkpoint(torch.sin, x, use_reentrant=False)"): "results differ",
            frugal("checkpoint(torch.sin, x.sin().sin(), use_reentrant=False)"): "It saves",
        }
    ],
    10: [
        {
            division("operator.mul", "1 / 3"): "own divisor",
            division("operator.mul", "round(1 / node.args[1], 8)"): "all its digits",
            division("torch.div", "node.args[1]"): "no division",
        }
    ],
    11: [
        {lowering("aten.mean", "aten.convolution"): "convolution"},
        {function("portable_clip(x)", "return x / (1 + x)"): "results differ"},
    ],
    12: [{"dims = [1]": "whole rows"}, {"shortest = 8": "shorter", "shortest = 2": "does not fire"}],
}
