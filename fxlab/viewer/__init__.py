"""Showing a trace: folding, layout, plots, the widget and the page. Imports no torch."""
