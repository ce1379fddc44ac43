import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from dksvd.methods import job_fields, make_job
from dksvd_cli import options
from dksvd_cli.main import COMMANDS, _parse

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def code_blocks(page):
    """Each block's language, which may be empty, and its text."""
    return re.findall(r"```(\w*)\n(.*?)```", page.read_text(), re.DOTALL)


def command_lines():
    """The words after `dksvd`, where it begins a line of a block or follows runuser's `--`."""
    for page in PAGES:
        for _, code in code_blocks(page):
            joined = code.replace("\\\n", " ")
            for line in re.findall(r"(?:^|-- ) *dksvd +([\w-].*)", joined, re.MULTILINE):
                words = shlex.split(line, comments=True)
                yield pytest.param(words, id=f"{page.name}: {words[0]}")


def test_every_block_of_the_guide_runs(tmp_path):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, code in code_blocks(ROOT / "docs/guide.md"):
        runner = {"python": [sys.executable, "-c"], "sh": ["sh", "-ec"]}[language]
        subprocess.run([*runner, code], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    new, predicted = (pd.read_csv(tmp_path / name) for name in ("new.csv", "predictions.csv"))
    assert predicted["patient"].equals(new["patient"])
    assert (predicted["prediction"] == new["diagnosis"]).mean() > 0.9


@pytest.mark.parametrize("words", list(command_lines()))
def test_every_command_line_parses_and_its_job_options_fit_together(words):
    args = _parse(words)
    assert args.run.__module__ == f"dksvd_cli.commands.{words[0]}"
    if "job" in args and not args.job:  # a job's file is not at hand
        make_job(**options.job_settings(args))


def test_the_reference_has_every_command_and_job_option():
    reference = (ROOT / "docs/reference.md").read_text()
    wanted = [f"`{name}" for name in COMMANDS] + [f"`--{n.replace('_', '-')}" for n in job_fields()]
    assert [word for word in wanted if word not in reference] == []


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_links_between_pages_lead_somewhere():
    for page in [*PAGES, ROOT / "CHANGELOG.md"]:
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)", page.read_text()):
            target = page.parent / file if file else page
            assert target.exists(), f"{page.name}: {file}"
            assert not anchor or anchor in anchors(target), f"{page.name}: {file}#{anchor}"
