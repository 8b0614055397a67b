"""Cutting a wrong compile down to a few ops, and writing them as a script for a bug report."""
