"""The fused ops: for each its reference in plain PyTorch, and the kernel that is generated from that."""
