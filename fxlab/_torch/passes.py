"""The private functions of torch through which passes run outside of Inductor."""

from collections.abc import Iterator

from torch import fx
from torch._export.passes.replace_autocast_with_hop_pass import replace_autocast_with_hop_pass
from torch._export.passes.replace_set_grad_with_hop_pass import replace_set_grad_with_hop_pass
from torch._inductor.custom_graph_pass import CustomGraphModulePass, CustomGraphPass
from torch.export import _trace as export_trace
from torch.fx import subgraph_rewriter
from torch.fx._lazy_graph_module import _LazyGraphModule
from torch.fx.passes.graph_transform_observer import GraphTransformObserver

__all__ = ["CustomGraphModulePass", "CustomGraphPass"]

OBSERVER_SKIPS = GraphTransformObserver._check_disable_pass
LAZY_RECOMPILE = getattr(_LazyGraphModule.recompile, "__func__", _LazyGraphModule.recompile)
REPLACE_PATTERN = subgraph_rewriter._replace_pattern  # behind both public forms
FINISH_EXPORT = export_trace._produce_aten_artifact  # gets the traced graph, and runs export's passes on it
NEEDED_EXPORT_PASSES = (export_trace._materialize_and_lift_constants, export_trace.placeholder_naming_pass)
# Each of these takes the module and its signature, and returns both.
OPTIONAL_EXPORT_PASSES = (
    export_trace.apply_runtime_assertion_pass,
    replace_set_grad_with_hop_pass,
    replace_autocast_with_hop_pass,
)


def sources_of(node: fx.Node) -> Iterator[tuple[str, str]]:
    """The name and target of each node that this one was traced from, nearest first."""
    pending = list(node.meta.get("from_node") or ())
    for source in pending:
        yield source.name, source.target
        pending += source.from_node
