"""`fxlab.explore`: choosing a compiler for a model, and making the lab."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace

from fxlab.check.workload import Model, Workload, keeping_grad_mode
from fxlab.compiler.own import OwnPipeline
from fxlab.compiler.settings import Patterns, Settings, require_flags
from fxlab.errors import UsageError
from fxlab.lab.lab import Lab
from fxlab.patterns.passes.constants import NOT_IN_TRAINING
from fxlab.patterns.passes.pipeline import Pipeline
from fxlab.patterns.tracing import DecompositionsArgument
from fxlab.patterns.user import resolve
from fxlab.targets.base import Target


def explore(
    model: Model,
    args: object = (),
    kwargs: Mapping[str, object] | None = None,
    *,
    patterns: Patterns | None = None,
    pipeline: Pipeline | None = None,
    target: str | Target = "aten",
    backend: str | Callable[..., object] | None = None,
    passes: Iterable[Callable[..., object] | str] = (),
    grad: bool = False,
    dynamic: bool | None = False,
    freeze: bool = False,
    cuda_graphs: bool = False,
    decompositions: DecompositionsArgument = None,
    observers: Iterable[object] = (),
) -> Lab:
    """Capture `model(*args, **kwargs)`, and run the passes on its graphs.

    The model's weights, buffers, attributes and inputs, and the random state, are as they were afterwards.

    Args:
        model: A module, a function, an `ExportedProgram`, or the path of a `.pt2` file that you trust.
        args: The positional inputs: a tuple, or one tensor. An exported program has its example inputs as the default.
        kwargs: The keyword inputs.
        patterns: Built-in names, `Pattern`s and `PatternMatcherPass`es. By default, all built-in patterns. Where two
            end in the same node, the earlier one wins. With `backend`, they run as after `Lab.add`.
        pipeline: The passes. By default, `Pipeline.default()`.
        target: What runs the result: "aten" (op by op), "inductor", "onnxruntime", "tensorrt" or a `Lowering`.
        backend: A `torch.compile` backend, or its name, to explore in place of fxlab's pipeline.
        passes: With `backend`, those of its passes that fxlab would not notice by itself, as in `record`.
        grad: Trace, time and verify the backward pass too. Otherwise the lab runs for inference.
        dynamic: Make sizes symbolic. Otherwise a call with a new shape captures again. None lets Dynamo decide.
        freeze: Start with the `freeze` pass on, which makes the weights constants.
        cuda_graphs: Capture a CUDA graph for each input shape, and replay it.
        decompositions: Ops to split while capturing: a list of ops to split as torch does, or a table
            `{op: function}`, such as Inductor's.
        observers: Objects with any of `before_pass(name, gm)`, `after_pass(name, gm)` and
            `pass_failed(name, gm, error)`.

    Returns:
        The `Lab`. As the last line of a notebook cell, it shows the workbench.

    Raises:
        FxlabError: If the model fails in eager mode, or an argument is wrong. If a pass or the backend fails, the
            error's `.trace` has the steps so far, and its `.culprit` names the pattern or pass at fault.

    Example:
        >>> lab = fxlab.explore(lambda x: torch.nn.functional.silu(x) * x.cos(), torch.ones(8))
        >>> lab.trace.rewrite_counts()
        Counter({'silu_mul': 1})
        >>> lab.patterns["silu_mul"] = False
        >>> lab.trace.rewrite_counts()
        Counter()
    """
    require_flags(grad=grad, dynamic=False if dynamic is None else dynamic)
    workload = Workload.of(model, args, kwargs, grad)
    named = list(passes) if isinstance(passes, Iterable) and not isinstance(passes, str) else [passes]
    if backend is not None:
        own = {"pipeline": pipeline is not None, "target": target != "aten", "freeze": freeze}
        own |= {"cuda_graphs": cuda_graphs, "observers": bool(observers), "decompositions": decompositions is not None}
        if name := next(filter(own.get, own), None):
            raise UsageError(f"{name}= sets up fxlab's pipeline, and backend= replaces that. Pass only one of them.")
        if workload.is_weightless():
            raise UsageError(
                "This model has no weights (it is on the meta device, or made of fake tensors), and a backend's code "
                "must run to be explored. Load the weights, or leave backend= out."
            )
        from fxlab.compiler.other import OtherBackend

        settings = replace(Settings.of(patterns=()).as_captured, in_hooks=True).adding(resolve(patterns or ()))
        with keeping_grad_mode():
            return Lab(workload, OtherBackend(workload, backend, dynamic, named), settings)
    if named:
        raise UsageError("passes= names the passes of a backend=. To add one to fxlab's own, pass pipeline=.")
    if freeze and grad:
        raise UsageError(NOT_IN_TRAINING)
    settings = Settings.of(patterns, pipeline, target, freeze, cuda_graphs, decompositions, observers)
    with keeping_grad_mode():
        return Lab(workload, OwnPipeline(workload, settings, dynamic), settings)
