"""Writers of the collective patterns' sites, for programs that run on two ranks."""

from support.programs import FLOATS, Program
from support.sites import WIDTH, rms_norm_of, used


def _layer_output(p, shape):
    """What a row-parallel linear layer gives on one rank."""
    x = p.operand((*shape[:-1], 4), per_rank=True, dtype=p.dtype)
    return p.let(f"{x} @ {p.weight((4, shape[-1]), per_rank=True, dtype=p.dtype)}")


def _linear(p, x, width=WIDTH):
    bias = p.pick("None", p.weight((4,), per_rank=True, dtype=p.dtype))
    return p.let(f"F.linear({x}, {p.weight((4, width), per_rank=True, dtype=p.dtype)}, {bias})")


def all_gather_matmul(p):
    shape = p.pick((2, 4, WIDTH), (4, WIDTH), (1, 3, WIDTH))
    dim = p.usually(p.rng.randrange(len(shape) - 1), len(shape) - 1)
    gathered = p.let(f"gather({p.operand(shape, per_rank=True, dtype=p.dtype)}.contiguous(), {dim})")
    width = WIDTH * 2 if dim == len(shape) - 1 else WIDTH
    p.results += [used(p, p.pick(gathered, _linear(p, gathered, width))) for _ in range(p.pick(0, 1))]
    return _linear(p, gathered, width)


def matmul_reduce_scatter(p):
    shape = p.pick((2, 4, WIDTH), (4, WIDTH))
    matmul = p.rounded(_linear(p, p.operand(shape, per_rank=True, dtype=p.dtype)))
    return p.let(f"scatter({matmul}, {p.rng.randrange(len(shape))}, {p.usually('sum', 'max', 'avg', odds=0.7)!r})")


def layers_with_all_reduces(p):
    """For `all_reduce_add_rms_norm`, `sharded_residual` and `drop_finalize`."""
    shape = p.pick((2, 4, WIDTH), (4, WIDTH), (3, WIDTH), (1, 2, WIDTH))
    residual = p.operand(shape, dtype=p.dtype)
    for _ in range(p.pick(1, 2, 2)):
        reduced = p.let(f"reduce({_layer_output(p, shape)}, {p.usually('sum', 'avg')!r})")
        reduced = p.usually(reduced, f"({reduced} + {p.weight((WIDTH,))})", odds=0.6)
        residual = p.let(p.either_order(reduced, "+", residual))
        p.results.append(_linear(p, p.let(f"{rms_norm_of(p, residual)}.to({p.dtype})")))
    return residual


COLLECTIVE_SITES = (all_gather_matmul, matmul_reduce_scatter, layers_with_all_reduces, layers_with_all_reduces)


def collective_program_for(seed):
    """A program for two ranks, which calls `gather`, `scatter` and `reduce`."""
    p = Program(seed)
    p.dtype, p.freeze = p.pick(*FLOATS), p.chance(0.3)
    p.autocast = p.usually("", "around", "off inside", odds=0.8)
    p.results.append(used(p, COLLECTIVE_SITES[seed % len(COLLECTIVE_SITES)](p)))
    return p
