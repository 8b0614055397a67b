"""The built-in patterns. Importing them defines their fused ops."""

from fxlab.patterns.attention import attention
from fxlab.patterns.collectives.all_gather_matmul import all_gather_matmul
from fxlab.patterns.collectives.all_reduce_add_rms_norm import all_reduce_add_rms_norm
from fxlab.patterns.collectives.matmul_reduce_scatter import matmul_reduce_scatter
from fxlab.patterns.collectives.sharded_residual import drop_finalize, sharded_residual
from fxlab.patterns.conv_bn import conv_bn
from fxlab.patterns.fusion import Rule
from fxlab.patterns.gelu import gelu
from fxlab.patterns.layer_norm import ada_layer_norm, add_layer_norm
from fxlab.patterns.merge_linears import merge_linears
from fxlab.patterns.mul_add import mul_add
from fxlab.patterns.permute_matmul import permute_matmul
from fxlab.patterns.rms_norm import add_rms_norm, rms_norm
from fxlab.patterns.rope import rope
from fxlab.patterns.silu_mul import silu_mul

# Where two patterns end in the same node, the earlier one here is tried first.
LIBRARY: tuple[Rule, ...] = (
    *(attention, all_reduce_add_rms_norm, rms_norm, add_rms_norm, add_layer_norm, ada_layer_norm),
    *(rope, silu_mul, gelu, mul_add, merge_linears, conv_bn, permute_matmul),
    *(all_gather_matmul, matmul_reduce_scatter, sharded_residual, drop_finalize),
)
