"""The site's last word on a job, from its own policy.toml."""

import os
from dataclasses import replace
from pathlib import Path
from textwrap import indent
from typing import Literal

import tomli_w
from pydantic import Field

from dksvd.base.errors import DksvdError, Refusal, quoted
from dksvd.base.limits import MAX_ATOMS
from dksvd.base.records import Record
from dksvd.base.settings_files import read_settings
from dksvd.data.columns import column_names, find_column
from dksvd.data.schema import FEW_VALUES, Schema, Variety
from dksvd.data.table import Table
from dksvd.engine.job import Job
from dksvd.methods import Demand

POLICY = "policy.toml"
_MAX_DEFAULT_ITERATIONS = 250


class Policy(Record):
    version: Literal[1, 2] = 2  # version 2 only adds keys
    least_sites: int = Field(
        3, ge=1, description="With two sites, each can work out the other's noisy contribution."
    )
    least_rows: int = Field(10, ge=1, description="Take no part with fewer rows than this.")
    least_protection: Literal["none", "default", "epsilon"] = Field(
        "default", description='"none", "default" or "epsilon".'
    )
    least_colluders: int = Field(1, ge=1, description="The job's --colluders must be this or more.")
    budget_epsilon: float | None = Field(
        None, gt=0, examples=[10.0], description="Total ε of all runs. Needs --epsilon in each job."
    )
    budget_delta: float = Field(1e-4, gt=0, description="Total δ that goes with budget_epsilon.")
    columns: tuple[str, ...] | None = Field(
        None, examples=[["age", "outcome"]], description="Offer only these, the label among them."
    )
    labels: tuple[str, ...] | None = Field(
        None, examples=[["outcome"]], description="Only these columns may be a job's label."
    )
    group: str | None = Field(
        None, examples=["patient"], description="Each job must protect this column with --group."
    )
    approve_jobs: bool = Field(False, description="Each job waits for `dksvd approve`.")
    most_unapproved_jobs: int = Field(
        20, ge=0, description="After so many jobs without --epsilon on the same data, each waits."
    )
    share_model: bool = Field(True, description="The coordinator may have a copy of the model.")
    share_figures: bool = Field(
        False, description="`dksvd evaluate` may give a model's figures on this site's rows alone."
    )
    allow_leave_site_out: bool = Field(
        False, description="--leave-site-out shows those figures, and this site's noisy sums."
    )
    allow_dropouts: bool = Field(False, description="A run may go on without a site that is away.")
    most_atoms: int = Field(MAX_ATOMS, ge=1, description="The largest dictionary.")
    most_iterations: int = Field(10_000, ge=1, description="Warm-up and iterations together.")
    most_memory_mb: int | None = Field(
        None, ge=1, examples=[4096], description="For a job. Unset: half of the machine's memory."
    )

    @staticmethod
    def load(site_folder: Path) -> "Policy":
        policy = read_settings(site_folder / POLICY, Policy)
        if not policy.model_fields_set:  # as a failed edit or a full disk leaves it
            raise DksvdError(
                f"{site_folder / POLICY} is empty: restore it, or write `version = 2` in it to "
                "accept the defaults"
            )
        return policy

    @staticmethod
    def template() -> str:
        parts = ["# This site's policy, read anew for each job.\nversion = 2\n"]
        for name, field in list(Policy.model_fields.items())[1:]:
            lines = tomli_w.dumps({name: field.examples[0] if field.examples else field.default})
            parts.append(f"# {field.description}\n" + indent(lines, "# " * bool(field.examples)))
        return "\n".join(parts)

    def admit(self, job: Job, sites: int, rows: int, model_copy: bool) -> None:
        needs_epsilon = self.least_protection == "epsilon" or self.budget_epsilon is not None
        objections = {
            f"needs {self.least_sites} sites and the job has {sites}; to opt in, its owner sets "
            f"least_sites = {sites} in {POLICY}": sites < self.least_sites,
            f"needs least_rows = {self.least_rows}, and it has fewer": rows < self.least_rows,
            "needs differential privacy: add --epsilon": needs_epsilon and not job.epsilon,
            "forbids --protection none; to allow it, its owner sets least_protection = "
            f'"none" in {POLICY}': self.least_protection != "none" and not job.protected,
            f"needs --colluders {self.least_colluders}": job.colluders < self.least_colluders,
            "keeps the model from the coordinator: train without --out": model_copy
            and not self.share_model,
            "forbids --leave-site-out; to agree, its owner sets allow_leave_site_out = true in "
            f"{POLICY}": job.leave_site_out and not self.allow_leave_site_out,
            "forbids --allow-dropouts; to agree, its owner sets allow_dropouts = true in "
            f"{POLICY}": job.allow_dropouts and not self.allow_dropouts,
        }
        for objection, raised in objections.items():
            if raised:
                raise Refusal(f"its policy {objection}")

    def admit_columns(self, job: Job, schema: Schema, label: str | None) -> None:
        if self.group is not None:
            wanted = schema.need(self.group, f"`group` in its {POLICY}")
            if job.group is None or schema.find(job.group) != wanted:
                raise Refusal(f"its policy needs --group {wanted}")
        for name in job.levels:
            # As for the label below. Under --epsilon the noise covers a listed name.
            named = self.columns is not None or self.least_protection == "none" or job.epsilon
            if not named and schema.variety(schema.need(name, "--levels")) > Variety.FEW:
                raise Refusal(
                    f"column {name!r} has over {FEW_VALUES} values, so it takes --levels only "
                    f"with --epsilon, or if its owner lists it under `columns` in {POLICY}"
                )
        if label is None or label == schema.own_label:
            return
        if self.labels is not None:
            if label not in map(schema.find, self.labels):
                raise Refusal(f"its policy does not list {label!r} among its `labels`")
            return
        # Among many values may be names, and listing one as a class would count a person's rows.
        picks_values = (job.classes or job.label_map) and self.least_protection != "none"
        if picks_values and schema.variety(label) > Variety.FEW:
            raise Refusal(
                f"column {label!r} has over {FEW_VALUES} values, so it takes --classes, "
                f"--label-map or a model's classes only if its owner lists it under `labels` in "
                f"{POLICY}"
            )

    def admit_demand(self, job: Job, demand: Demand) -> None:
        """Called before the first step, and again as the sums tell more of the job's size."""
        if demand.iterations > self.most_iterations:
            raise Refusal(
                f"its policy allows {self.most_iterations:,} iterations at most: "
                "set --warmup and --iterations"
            )
        if demand.atoms > self.most_atoms:
            raise Refusal(f"its policy allows {self.most_atoms:,} atoms at most: set --atoms")
        # A size that is chosen from the data could be refused only after some budget was spent.
        capped = self.most_atoms < MAX_ATOMS or self.most_iterations < _MAX_DEFAULT_ITERATIONS
        if job.epsilon and capped and demand.unset:
            raise Refusal(f"its policy limits size, so --epsilon needs {', '.join(demand.unset)}")
        needed = demand.memory_bytes
        allowed = (self.most_memory_mb or _machine_memory() >> 21) << 20
        if needed > allowed:
            raise Refusal(
                f"the job would need about {needed >> 20:,} MB and its policy allows "
                f"{allowed >> 20:,}: make the model smaller, or raise most_memory_mb in {POLICY}"
            )

    def offered(self, table: Table) -> Table:
        """The table without the columns that are not on offer."""
        if self.columns is None:
            return table
        found = {name: find_column(table, name) for name in self.columns}
        if absent := [name for name, own in found.items() if own is None]:
            raise Refusal(
                f"`columns` in its {POLICY} lists a column that its file does not have; "
                "its own log says which"
            ) from DksvdError(f"`columns` lists {quoted(absent)}, which {table.source} lacks")
        kept = set(found.values())
        kept |= {table.label, *table.features_of(kept)}
        places = [place for place, name in enumerate(table.number_names) if name in kept]
        return replace(
            table,
            numbers=table.numbers[:, places],
            number_names=tuple(table.number_names[place] for place in places),
            texts={name: texts for name, texts in table.texts.items() if name in kept},
            order=tuple(name for name in column_names(table) if name in kept),
        )


def _machine_memory() -> int:
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
