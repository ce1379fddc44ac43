"""Finding what would stop a run before it starts."""

from collections.abc import Callable
from dataclasses import dataclass

from coordinator.conductor import ROSTER_DIFFERS, join_command
from coordinator.journal import Journal
from coordinator.polling import ask_all
from dksvd.base.errors import DksvdError
from dksvd.data.columns import Columns
from dksvd.engine.offers import agree
from dksvd.methods import Method
from dksvd.pipeline.topology import build_graph, make_plan
from dksvd.pki.folder import Folder
from dksvd.pki.roster import RELAY
from dksvd.wire.diagnosis import Diagnosis
from dksvd.wire.offers import offer_from_wire
from dksvd.wire.relay.client import relay_fault

# No site may say how many rows of a class it has, so this cannot be told apart from a real fault.
_UNLISTED_CLASSES = (
    "under --epsilon a class is named only if one site holds hundreds of its rows, and a run that "
    "finds too few classes fails after spending some of the budget: list them with --classes"
)


@dataclass(frozen=True)
class Finding:
    where: str
    text: str  # the cause and the fix


@dataclass(frozen=True)
class Opening:
    """A line of the firewall table."""

    site: str
    address: str | None  # None if it only dials out
    neighbours: tuple[str, ...]  # each must reach this site, or be reached by it


def _dead_edge(a: str, b: str, from_a: str, from_b: str) -> Finding:
    causes = f"from both, {from_a}"
    if from_a != from_b:
        causes = f"from {a}, {from_a}; from {b}, {from_b}"
    text = f"neither end reaches the other ({causes}; or take the edge out of --topology)"
    return Finding(f"{a}-{b}", text)


def check(
    folder: Folder,
    job: Method,
    model_copy: bool,
    on_columns: Callable[[Columns], None] = lambda columns: None,
) -> tuple[list[Finding], list[Opening]]:
    roster = folder.roster()
    addresses = roster.addresses
    graph = build_graph(list(addresses), job)
    plan = make_plan(graph, job)
    join = join_command(Journal.begin(job, tuple(addresses), model_copy))
    replies = ask_all(folder, addresses, lambda site: site.Check(join, timeout=120))

    findings, offers, unreachable = [], {}, {}
    if roster.relay and (fault := relay_fault(folder, roster.relay)):
        findings.append(Finding(RELAY, str(fault)))
    for site, reply in replies.items():
        if isinstance(reply, Diagnosis):
            findings.append(Finding(site, str(reply)))
            continue
        unreachable[site] = reply.unreachable
        if reply.report.HasField("failure"):
            findings.append(Finding(site, reply.report.failure.text))
            continue
        offers[site] = offer_from_wire(reply.report.joined.offer)
        if reply.report.joined.roster_digest != roster.digest(addresses):
            findings.append(Finding(site, f"{ROSTER_DIFFERS}: give all the same roster"))
    for a, b in graph.edges:
        if b in unreachable.get(a, ()) and a in unreachable.get(b, ()):
            findings.append(_dead_edge(a, b, unreachable[a][b], unreachable[b][a]))
    try:
        if offers:
            on_columns(agree(offers, job))
    except DksvdError as error:
        findings.append(Finding("data", str(error)))
    if job.epsilon and not job.classes and any(offer.label for offer in offers.values()):
        findings.append(Finding("job", _UNLISTED_CLASSES))
    openings = [Opening(site, addresses[site], tuple(graph[site])) for site in plan.sites]
    return findings, openings
