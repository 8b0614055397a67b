"""The index that the search box reads: every node of every graph, with the steps and the page that draw it."""

import itertools

from fxlab.viewer.payloads import SearchEntry, Span
from fxlab.viewer.timeline import Timeline


def search_index(timeline: Timeline) -> list[SearchEntry]:
    spans: dict[tuple[str, int, str, str], list[Span]] = {}
    retraces = 0  # after each, the same name is another node
    rows = enumerate(timeline.rows.values())
    for _, run in itertools.groupby(rows, lambda item: (item[1].step.graph, id(item[1].step.after))):
        same = list(run)
        (first, row), last = same[0], same[-1][0]
        retraces += row.step.retraced
        places = timeline.folding(row.step.after).places
        for node in row.step.after.nodes:
            text = " ".join(filter(None, (node.target, node.module, node.model_name)))
            own = spans.setdefault((row.step.graph, retraces, node.name, text), [])
            scope, page = places[node.name]
            continues = bool(own) and own[-1][1:] == (first - 1, scope, page)
            own.append((own.pop()[0] if continues else first, last, scope, page))
    return [(name, text, own) for (_, _, name, text), own in spans.items()]
