"""The keys of `node.meta` under which passes leave facts for a node's record."""

PARTITION = "fxlab_partition"
NOTE = "fxlab_note"
MODEL_NAME = "fxlab_model_name"
GROUP_SIZE = "fxlab_group_size"
MOVED_BYTES = "fxlab_moved_bytes"
NEEDS_GRADIENT = "fxlab_needs_gradient"  # on the inputs of a graph that autograd has yet to differentiate
