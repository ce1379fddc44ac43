import os
import re
import subprocess
import sys
from pathlib import Path

import pandas as pd

from dksvd.job import Job
from dksvd_cli.main import COMMANDS

ROOT = Path(__file__).parents[1]


def test_every_block_of_the_guide_runs(tmp_path):
    blocks = re.findall(r"```(\w+)\n(.*?)```", (ROOT / "docs/guide.md").read_text(), re.DOTALL)
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for language, code in blocks:
        runner = {"python": [sys.executable, "-c"], "sh": ["sh", "-ec"]}[language]
        subprocess.run([*runner, code], cwd=tmp_path, env=os.environ | {"PATH": path}, check=True)
    new, predicted = (pd.read_csv(tmp_path / name) for name in ("new.csv", "predictions.csv"))
    assert predicted["patient"].equals(new["patient"])
    assert (predicted["prediction"] == new["diagnosis"]).mean() > 0.9


def test_the_reference_has_every_command_and_job_option():
    reference = (ROOT / "docs/reference.md").read_text()
    wanted = [f"`{name}" for name in COMMANDS] + [
        f"`--{n.replace('_', '-')}" for n in Job.model_fields
    ]
    assert [word for word in wanted if word not in reference] == []


def test_links_between_pages_lead_somewhere():
    for page in ROOT / "README.md", *ROOT.glob("docs/*.md"):
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
