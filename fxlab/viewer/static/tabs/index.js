// The tabs, in order. Each is { title, views, showsSteps, open(app, step), render(app, scene) }: `open` gives the
// address that a click on the tab or on a step leads to. fxlab/viewer/tabs/ has their other halves.
import { codeTab } from "./code.js";
import { graphTab } from "./graph.js";
import { kernelsTab } from "./kernels.js";
import { timingTab } from "./timing.js";
import { whyTab } from "./why.js";

export const TABS = [graphTab, kernelsTab, codeTab, whyTab, timingTab];
