"""The viewer: a Jupyter widget, and the same code as one HTML file. `static/` is plain ES modules and CSS."""
