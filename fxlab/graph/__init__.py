"""Helpers for FX graphs: reading nodes, building them, and keeping a graph's states."""
