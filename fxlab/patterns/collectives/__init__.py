"""Fusions of tensor parallelism. Their ops are in the namespace `fxlab_dist`, and talk to other ranks."""
