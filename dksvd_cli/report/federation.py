"""The sites, their links, and what each phase cost."""

from xml.etree.ElementTree import Element

import networkx as nx
import numpy as np

from dksvd.job import Job
from dksvd.run_record import PHASES, RunRecord
from dksvd_cli.report.markup import (
    Content,
    aside,
    columns,
    counted,
    folded,
    meter,
    section,
    shortened,
    table,
    tag,
)

_PHASE_NAMES = dict(zip(PHASES, ("sparse coding", "consensus", "atom update"), strict=True))
_MOST_NAMED, _MOST_LINKS_DRAWN, _MOST_LAID_OUT = 24, 600, 250
_CENTER, _RADIUS = np.array([230, 160]), 132


def federation_section(job: Job, run: RunRecord) -> Element:
    phases = {phase: _PHASE_NAMES.get(phase, phase) for phase in (*PHASES, *run.phase_seconds)}
    seconds, sent = sum(run.phase_seconds.values()) or 1, run.bytes_sent or 1
    costs: list[list[Content]] = []
    for phase, name in phases.items():
        taken, size = run.phase_seconds.get(phase, 0), run.phase_bytes.get(phase, 0)
        costs.append(
            [name, meter(taken / seconds, f"{taken:,.2f} s"), meter(size / sent, _size(size))]
        )
    events = [f"{site} dropped out at step {step:,}." for site, step in run.dropped.items()]
    if run.recoveries:
        events.append(f"The run recovered from {counted(run.recoveries, 'interruption')}.")
    return section(
        "Federation",
        columns(
            _topology(job, run),
            tag(
                "div",
                table(["phase", "time", "sent between sites"], costs),
                tag(
                    "p",
                    f"Training took {run.train_seconds:,.1f} s, with "
                    f"{counted(run.rounds, 'exchange')} in sequence and {_size(run.bytes_sent)} "
                    f"sent. {_consensus(job)}",
                ),
                *(tag("p", event) for event in events),
                aside(
                    "A phase's time is the mean over the sites' daemons, or the total of sites "
                    "that took turns in one process."
                ),
            ),
        ),
        folded("The sites' names", tag("p", ", ".join(run.sites))),
    )


def _size(count: float) -> str:
    for unit, factor in ("GB", 1e9), ("MB", 1e6), ("kB", 1e3):
        if count >= factor:
            return f"{count / factor:,.1f} {unit}"
    return f"{count:.0f} B"


def _consensus(job: Job) -> str:
    if job.consensus == "exact":
        return "Every site got the same sums, bit for bit."
    if job.gossip_rounds:
        return (
            f"Atoms were summed by {counted(job.gossip_rounds, 'plain round')} of gossip, so the "
            "sites' models differ. This is one of them."
        )
    return f"Atoms were summed by gossip, to a tolerance of {job.gossip_tolerance:g}."


def _topology(job: Job, run: RunRecord) -> Element:
    drawn = run.edges if len(run.edges) <= _MOST_LINKS_DRAWN else ()
    graph = nx.empty_graph(run.sites)
    graph.add_edges_from([*drawn, *run.tree.items()])
    named = len(graph) <= _MOST_NAMED
    if named or len(graph) > _MOST_LAID_OUT or not nx.is_connected(graph):
        layout = nx.circular_layout(graph)
    else:
        layout = nx.kamada_kawai_layout(graph)
    # Turned so that the first site is at the top, and the others follow clockwise.
    at = {site: _CENTER + _RADIUS * np.array([y, -x]) for site, (x, y) in layout.items()}

    drawing = tag("svg", viewBox="0 0 460 320", role="img", aria_label="the graph of sites")
    for kind, links in ("link", drawn), ("tree", run.tree.items()):
        path = "".join("M{:.1f} {:.1f}L{:.1f} {:.1f}".format(*at[a], *at[b]) for a, b in links)
        drawing.append(tag("path", d=path, class_=kind, stroke_width=2 if named else 0.7))
    for site, (x, y) in at.items():
        kind = "dropped" if site in run.dropped else "site"
        drawing.append(
            tag("circle", tag("title", site), cx=x, cy=y, r=7 if named else 3, class_=kind)
        )
        if named:
            right, down = (at[site] - _CENTER) / _RADIUS if len(at) > 1 else (0, 1)
            anchor = "middle" if abs(right) < 0.1 else "start" if right > 0 else "end"
            place = {"x": x + 12 * right, "y": y + 17 * down + 4, "text_anchor": anchor}
            drawing.append(tag("text", shortened(site, 13), tag("title", site), **place))

    words = f": {counted(len(run.sites), 'site')} and {counted(len(run.edges), 'link')}."
    if run.tree:
        sums = "all sums" if job.consensus == "exact" else "the exact sums"
        words += f" The tree in blue carries {sums}{'' if drawn else ', and is drawn alone'}."
    return tag("figure", tag("figcaption", tag("b", "Topology"), words), drawing)
