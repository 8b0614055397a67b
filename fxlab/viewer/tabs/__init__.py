"""The viewer's tabs. Each has a file here that says what to show, and one in static/tabs/ that shows it.

To add a tab, write those two files, name its views in `address.View`, and list it here and in static/tabs/index.js.
"""

from fxlab.viewer.tabs import code, graph, kernels, timing, why

TABS = (graph.TAB, kernels.TAB, code.TAB, why.TAB, timing.TAB)
