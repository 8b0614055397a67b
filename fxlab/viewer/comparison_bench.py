"""The Jupyter widget of a comparison. It only shows: there is nothing to switch or to measure."""

from fxlab.trace.compare import Comparison
from fxlab.viewer.address import Address
from fxlab.viewer.assets import script
from fxlab.viewer.comparing import ComparedScenes
from fxlab.viewer.widget import SceneWidget


class ComparisonBench(SceneWidget):
    _esm = script("comparison.js") + "\nexport default { render: entry.renderComparison };"

    def __init__(self, comparison: Comparison) -> None:
        super().__init__()
        self.scenes = ComparedScenes(comparison)
        with self.showing_errors():
            self._publish(outline=self.scenes.steps.outline())
            self.show(self.scenes.first_address())

    def show(self, address: Address) -> None:
        self._present(address, lambda: self.scenes.render(address))
