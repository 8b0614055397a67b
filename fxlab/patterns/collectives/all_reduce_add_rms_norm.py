"""The all-reduce that ends a tensor-parallel layer, with the residual add and the RMSNorm after it."""

from collections.abc import Callable

import torch
import torch.distributed as dist
from torch import Tensor, fx

from fxlab.graph import nodes
from fxlab.graph._torch import distributed, matcher, shapes
from fxlab.graph.builder import Builder
from fxlab.graph.nodes import aten, calls, node_arg, val
from fxlab.patterns import require, rms_norm
from fxlab.patterns.collectives import sites, transfers
from fxlab.patterns.collectives.sites import add_collective, bytes_of
from fxlab.patterns.fusion import Decline, Plan, Rule, either_order, fusion, inputs, op

# Each chunk costs a collective's latency, so small tensors go whole.
_CHUNK_BYTES, _MOST_CHUNKS = 2**20, 4


def _fake(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


@transfers.collective_op("all_reduce_add_rms_norm", _fake)
def all_reduce_add_rms_norm_op(
    x: Tensor,
    bias: Tensor | None,
    residual: Tensor,
    weight: Tensor | None,
    eps: float,
    reduce_op: str,
    size: int,
    group: str,
) -> tuple[Tensor, Tensor]:
    """The norm of `all_reduce(x) + bias + residual`, and that sum."""
    peers, total = transfers.live_group(group, size), x.clone(memory_format=torch.contiguous_format)
    rows, residual_rows = (torch.atleast_2d(tensor).flatten(0, -2) for tensor in (total, residual))
    count = max(1, min(_MOST_CHUNKS, total.nbytes // _CHUNK_BYTES, len(rows)))
    chunks, normed = rows.tensor_split(count), []
    reductions = [dist.all_reduce(chunk, group=peers, async_op=True) for chunk in chunks]
    for chunk, its_residual, reduction in zip(chunks, residual_rows.tensor_split(count), reductions, strict=True):
        reduction.wait()
        if reduce_op == "avg":
            chunk /= size
        if bias is not None:
            chunk += bias
        normed.append(
            rms_norm.add_rms_norm_inplace_op(its_residual, chunk, None if weight is None else weight.flatten(), eps)
        )
    return (torch.cat(normed) if count > 1 else normed[0]).reshape(x.shape).contiguous(), total


def _reduced(node: object) -> list[fx.Node]:
    """The nodes from this one back to an all-reduce, or none if it is not the result of one."""
    chain = sites.chain_behind(node) if nodes.is_tensor(node) else []
    return chain if chain and calls(chain[-1], distributed.ALL_REDUCE) else []


def _comes_near_all_reduce(node: object, steps: int) -> bool:
    if not nodes.is_tensor(node) or calls(node, *nodes.LINEARS):
        return False
    behind = node.all_input_nodes if steps else []
    return bool(_reduced(node)) or any(_comes_near_all_reduce(used, steps - 1) for used in behind)


def _read_branch(branch: fx.Node) -> tuple[list[fx.Node], fx.Node | None]:
    """The nodes back to the all-reduce, and the bias that a row-parallel layer adds after it."""
    if path := _reduced(branch):
        return path, None
    if calls(branch, aten.add.Tensor):
        for reduced, bias in (branch.args[:2], branch.args[1::-1]):
            if not nodes.is_tensor(bias) or not shapes.same_shape(val(bias).shape, val(branch).shape[-1:]):
                continue
            if (path := _reduced(reduced)) and shapes.same_shape(val(reduced).shape, val(branch).shape):
                require.no_alpha(branch)
                if val(bias).dtype == val(reduced).dtype:
                    return [branch, *path], bias
    return [], None


_x, _residual, _reduce_op, _group, _dims, _eps, _weight = inputs("reduced residual reduce_op group dims eps weight")
_all_reduced = op(distributed.WAIT, op(distributed.ALL_REDUCE, _x, _reduce_op, _group))
_total = either_order(aten.add.Tensor, _all_reduced, _residual, shared=True)
_mean_square = op(aten.mean.dim, op(aten.pow.Tensor_Scalar, _total, 2), _dims, True)
_USUAL_FORMS = [
    op(rms_norm.rms_norm_op, _total, _weight, _eps, shared=True),
    op(aten.mul.Tensor, _total, op(aten.rsqrt.default, op(nodes.ADD, _mean_square, _eps))),
]


def _behind_any_norm(check: Callable[[matcher.Match], Plan]) -> Rule:
    """The check looks behind every norm. The usual forms add no site: they show `explain` what a near miss is."""
    described = fusion(*_USUAL_FORMS, essential=[distributed.ALL_REDUCE])(check)
    return Rule(described.identity, described.entries + fusion(*rms_norm.ANY_FORM, anchor=True)(check).entries)


def _as_any_form(root: fx.Node) -> matcher.Match:
    for form in rms_norm.ANY_FORM:
        if isinstance(match := form.match(root), matcher.Match):
            return match
    raise Decline


@_behind_any_norm
def all_reduce_add_rms_norm(match: matcher.Match) -> Plan:
    """Finds `h = all_reduce(x) + residual`, with or without a bias, followed by an RMSNorm of `h`.

    It becomes one op that returns both. It reduces a large tensor in chunks, and adds and normalises each chunk,
    in one kernel and in place, while the later ones are still being reduced.
    """
    root = match.output_node()
    if "x" not in match.kwargs:  # one of the usual forms
        match = _as_any_form(root)
    if not _comes_near_all_reduce(nodes.before_upcasts(match.kwargs["x"]), steps=2):
        raise Decline
    norm = rms_norm.read_norm(match)
    if _reduced(norm.x):
        raise Decline(f"no residual is added between the all-reduce and {root.name}", norm.x, cause="missing_node")
    if not calls(norm.x, aten.add.Tensor):
        raise sites.in_the_way(norm.x, "the all-reduce", "the norm")
    addends = rms_norm.read_residual_add(norm.x, norm.result, norm.weight)
    # If both come from an all-reduce, the later one is the layer's output.
    for branch, residual in sorted((addends, addends[::-1]), reverse=True):
        path, bias = _read_branch(branch)
        if path and branch is not residual:
            return _plan(norm, path, bias, residual)
    between = max(addend for addend in addends if _comes_near_all_reduce(addend, steps=1))
    if _reduced(between):
        raise Decline(f"{norm.x.name} adds the all-reduce's result to itself", norm.x, cause="repeated_input")
    raise sites.in_the_way(between, "the all-reduce", "the residual add")


def _plan(norm: rms_norm.Norm, path: list[fx.Node], bias: fx.Node | None, residual: fx.Node) -> Plan:
    collective = path[-1]
    sites.require_group(collective)
    reduce_op = sites.require_sum_or_average(collective)
    sites.require_private(path, norm.x, "the all-reduce's result")
    require.no_write_between(collective, norm.result)
    if not shapes.same_shape(val(norm.result).shape, val(norm.x).shape):
        raise Decline(f"the weight {norm.weight} adds dims to the norm's result", norm.weight, advice="Make it 1-D.")
    x = node_arg(collective)
    redirect_sizes = sites.plan_size_reads(path, nodes.reshapes_behind(x))

    def rewrite() -> None:
        redirect_sizes()
        build = Builder(norm.result)
        arguments = (build.reshape(x, build.sizes(residual)), bias, residual, norm.weight, norm.eps, reduce_op)
        pair = add_collective(build, all_reduce_add_rms_norm_op, *arguments, like=collective, moved=bytes_of(x))
        rms_norm.replace_with_pair(norm.result, norm.x, pair)
        build.finish(*path)

    return rewrite
