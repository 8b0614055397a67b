"""Measuring a lab: timing, ablation, verification and profiles."""
