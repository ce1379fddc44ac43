"""The first container of docker-compose.yml: keys and rows for the sites named as arguments.

With --relay HOST:PORT the sites have no address, and dial out to it.

The digits are Alpaydin and Kaynak's (UCI), as scikit-learn bundles them. Running it again keeps
every key and writes the same rows.
"""

import argparse
import shutil
from pathlib import Path

import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from dksvd.data.partition import partition
from dksvd_cli.provisioning import provision

FEDERATION, DATA, OUT = Path("/federation"), Path("/data"), Path("/out")
USER, PORT = "dksvd", 7000


def write_rows(sites: list[str]) -> None:
    """Uneven shares for the sites, and rows that none of them has for the host to try."""
    digits = load_digits()
    header = ",".join([*digits.feature_names, "digit"])
    rows, held_out = train_test_split(np.column_stack([digits.data, digits.target]), random_state=0)
    shares = partition(rows[:, -1], len(sites), "dirichlet", seed=0)
    files = {DATA / site / "rows.csv": rows[own] for site, own in zip(sites, shares, strict=True)}
    for path, content in (files | {OUT / "held-out.csv": held_out}).items():
        np.savetxt(path, content, "%d", ",", header=header, comments="")


def hand_over() -> None:
    for path in FEDERATION.rglob("*"):
        shutil.chown(path, USER, USER)
    # Docker makes a missing ./out for root. It should belong to whoever owns the clone, who can
    # then remove what the coordinator, by its group, writes there.
    shutil.chown(OUT, Path(__file__).stat().st_uid, USER)
    OUT.chmod(0o775)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("names", nargs="+")
    parser.add_argument("--relay")
    args = parser.parse_args()
    names, relay = args.names, args.relay
    provision(FEDERATION, {name: None if relay else f"{name}:{PORT}" for name in names}, relay)
    write_rows(names)
    hand_over()
    print(f"Keys and rows are ready for {', '.join(names)}.")
