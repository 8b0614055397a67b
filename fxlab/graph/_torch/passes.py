"""The private functions and classes of torch through which passes run, by name.

A watcher imports them when it starts, so one that a later torch lacks costs only that watcher.
"""

CALL_BACKEND = "torch._dynamo.output_graph:OutputGraph.call_user_compiler"
CALL_AOT_AUTOGRAD = "torch._dynamo.backends.common:AotAutograd.__call__"
EXCEEDS_RECOMPILE_LIMIT = "torch._dynamo.cache_size:exceeds_recompile_limit"
CUSTOM_GRAPH_PASSES = (
    "torch._inductor.custom_graph_pass:CustomGraphPass",
    "torch._inductor.custom_graph_pass:CustomGraphModulePass",
)
OBSERVER_SKIPS = "torch.fx.passes.graph_transform_observer:GraphTransformObserver._check_disable_pass"
LAZY_RECOMPILE = "torch.fx._lazy_graph_module:_LazyGraphModule.recompile"
REPLACE_PATTERN = "torch.fx.subgraph_rewriter:_replace_pattern"  # behind both public forms
FINISH_EXPORT = "torch.export._trace:_produce_aten_artifact"  # gets the traced graph, and runs export's passes on it
NEEDED_EXPORT_PASSES = (
    "torch.export._trace:_materialize_and_lift_constants",
    "torch.export._trace:placeholder_naming_pass",
)
# Each of these takes the module and its signature, and returns both.
OPTIONAL_EXPORT_PASSES = (
    "torch.export._trace:apply_runtime_assertion_pass",
    "torch._export.passes.replace_set_grad_with_hop_pass:replace_set_grad_with_hop_pass",
    "torch._export.passes.replace_autocast_with_hop_pass:replace_autocast_with_hop_pass",
)
