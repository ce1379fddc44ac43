import argparse
from collections.abc import Mapping

import numpy as np

from dksvd.audit.run import Audit, audit
from dksvd.audit.verdict import Match
from dksvd.audit.views import VIEWS
from dksvd.data.table import SiteTables
from dksvd.methods import make_job
from dksvd_cli import options
from dksvd_cli.output import progress_bar, show, table_lines
from dksvd_cli.site_files import add_site_file_options, load_sites

ROWS_FOUND = 3
"""The exit status; 1 and 2 mean that the audit could not be run."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_site_file_options(parser)


def run(args: argparse.Namespace) -> int:
    job = make_job(**options.job_settings(args))
    sites = load_sites(args, job)
    with progress_bar() as on_progress:
        result = audit(sites, job, on_progress)
    verdict, by_site = result.verdict, _found_by_site(result, sites)
    fields = {"rows_found": len(verdict.found), "found_by_site": by_site, "blind": verdict.blind}
    fields |= result.model_dump(exclude={"verdict"}) | verdict.model_dump(exclude={"found"})
    show(args.json, fields, [*_search_lines(result), "", *_verdict_lines(result, by_site)])
    return ROWS_FOUND if verdict.found else 0


def _found_by_site(result: Audit, sites: Mapping[str, SiteTables]) -> dict[str, int]:
    edges = np.cumsum([0, *(len(table) for table, _ in sites.values())])
    return dict(
        zip(sites, np.diff(np.searchsorted(result.verdict.found, edges)).tolist(), strict=True)
    )


def _match(match: Match) -> str:
    return f"{match.ratio:.3f} ({match.cosine:.3f})" if match.ratio < 1 else "-"


def _search_lines(result: Audit) -> list[str]:
    findings = sorted(result.verdict.findings, key=lambda finding: VIEWS.index(finding.view))
    rows = [
        [f.view, f.target, _match(f.training), _match(f.held_out), f"{f.found:,}"] for f in findings
    ]
    bars = ", ".join(f"{bar:.3g} for {target}" for target, bar in result.verdict.bars.items())
    return [
        f"Searched {sum(result.vectors.values()):,} vectors for {result.training_rows:,} training "
        f"rows, with {result.held_out_rows:,} held-out rows as the control.",
        "",
        *table_lines([["view", "target", "best training", "best held-out", "found"], *rows]),
        "",
        "A match is the nearest row's distance over the fifth nearest's (with the cosine).",
        f"A row is found if its match is under the bar: {bars}.",
    ]


def _verdict_lines(result: Audit, by_site: Mapping[str, int]) -> list[str]:
    verdict = result.verdict
    lines = [
        f"Membership test on the model's {test.loss}: AUC {test.auc:.3f} "
        f"(95% interval {test.interval[0]:.3f} to {test.interval[1]:.3f}; 0.5 is a guess)."
        for test in result.membership
    ]
    if canaries := result.canaries:
        lines.append(
            f"Canary test on {canaries.count} rows with wrong labels: AUC {canaries.auc:.3f} "
            f"(95% interval {canaries.interval[0]:.3f} to {canaries.interval[1]:.3f})."
        )
    else:
        lines.append("There is no canary test: it needs two classes and 100 labelled rows.")
    if verdict.blind:
        lines.append(
            f"The search for {' and '.join(verdict.blind)} proves nothing: with so few features or "
            "rows, luck matches as well as a leak would."
        )
    if not verdict.found:
        return [*lines, "No row was found. Only --epsilon is a guarantee against other searches."]
    where = ", ".join(f"{count:,} of {site}" for site, count in by_site.items() if count)
    return [*lines, f"Rows found: {len(verdict.found):,} ({where})."]
