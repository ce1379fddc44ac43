"""The site's last word on a job, from its own policy.toml."""

import json
import os
from dataclasses import replace
from typing import Literal

from pydantic import Field

from dksvd.data.columns import column_names, find_column
from dksvd.data.table import Table
from dksvd.errors import Refusal
from dksvd.job import Job
from dksvd.limits import MOST_ATOMS
from dksvd.records import Record

POLICY = "policy.toml"
_MOST_DEFAULT_ITERATIONS = 250


class Policy(Record):
    version: Literal[1] = 1
    least_sites: int = Field(
        3, ge=1, description="With two sites, each can work out the other's blurred contribution."
    )
    least_rows: int = Field(
        10, ge=1, description="Take no part with fewer labelled rows than this."
    )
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
    approve_jobs: bool = Field(False, description="Each job waits for `dksvd approve`.")
    share_model: bool = Field(True, description="The coordinator may have a copy of the model.")
    allow_dropouts: bool = Field(False, description="A run may go on without a site that is away.")
    most_atoms: int = Field(MOST_ATOMS, ge=1, description="The largest dictionary.")
    most_iterations: int = Field(10_000, ge=1, description="Warm-up and iterations together.")
    most_memory_mb: int | None = Field(
        None, ge=1, examples=[4096], description="For a job. Unset: half of the machine's memory."
    )

    @staticmethod
    def template() -> str:
        lines = ["# This site's policy, read anew for each job.", "version = 1"]
        for name, field in list(Policy.model_fields.items())[1:]:
            unset = "# " if field.examples else ""
            value = json.dumps(field.examples[0] if field.examples else field.default)
            lines += ["", f"# {field.description}", f"{unset}{name} = {value}"]
        return "\n".join([*lines, ""])

    def admit(self, job: Job, sites: int, rows: int, model_copy: bool) -> None:
        needs_epsilon = self.least_protection == "epsilon" or self.budget_epsilon is not None
        self.admit_length((job.iterations or 0) + (job.warmup or 0))
        # A size chosen from the data could be refused only once the budget had been spent.
        capped = self.most_atoms < MOST_ATOMS or self.most_iterations < _MOST_DEFAULT_ITERATIONS
        unsized = None in (job.atoms, job.iterations, job.warmup)
        objections = {
            f"needs {self.least_sites} sites and the job has {sites}; to opt in, its owner sets "
            f"least_sites = {sites} in {POLICY}": sites < self.least_sites,
            f"needs least_rows = {self.least_rows}, and fewer of its rows have "
            "a class of this job": rows < self.least_rows,
            "needs differential privacy: add --epsilon": needs_epsilon and not job.epsilon,
            "forbids --protection none; to allow it, its owner sets least_protection = "
            f'"none" in {POLICY}': self.least_protection != "none" and not job.protected,
            f"needs --colluders {self.least_colluders}": job.colluders < self.least_colluders,
            "keeps the model from the coordinator: train without --out": model_copy
            and not self.share_model,
            "forbids --allow-dropouts; to agree, its owner sets allow_dropouts = true in "
            f"{POLICY}": job.allow_dropouts and not self.allow_dropouts,
            "limits size, so --epsilon needs --atoms, --warmup and --iterations": bool(
                job.epsilon and capped and unsized
            ),
        }
        for objection, raised in objections.items():
            if raised:
                raise Refusal(f"its policy {objection}")

    def admit_length(self, iterations: int) -> None:
        if iterations > self.most_iterations:
            raise Refusal(
                f"its policy allows {self.most_iterations:,} iterations at most: "
                "set --warmup and --iterations"
            )

    def admit_size(self, job: Job, features: int, classes: int, atoms: int | None) -> None:
        """Called before the first step, and again as the sums tell more of the job's size."""
        if (atoms or 0) > self.most_atoms:
            raise Refusal(f"its policy allows {self.most_atoms:,} atoms at most: set --atoms")
        atoms = atoms or 100 * classes
        # Bytes for the copies of the atoms in one step, for their Gram matrix, and for the codes.
        gram = 40 * atoms if job.method == "dksvd" else 12 * atoms // classes
        codes = 4096 * 32 * classes * (job.sparsity or 10)
        needed = atoms * (80 * features + gram) + codes + 8000 * features
        allowed = (self.most_memory_mb or _machine_memory() >> 21) << 20
        if needed > allowed:
            raise Refusal(
                f"the job would need about {needed >> 20:,} MB and its policy allows "
                f"{allowed >> 20:,}: lower --atoms, or raise most_memory_mb in {POLICY}"
            )

    def offered(self, table: Table) -> Table:
        """The table without the columns that are not on offer."""
        if self.columns is None:
            return table
        kept = {find_column(table, name) for name in self.columns}
        if None in kept:
            raise Refusal(f"`columns` in its {POLICY} lists a column that its file does not have")
        kept.add(table.label)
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
