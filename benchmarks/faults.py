"""python -m benchmarks.faults [--faults COUNT] [--seed SEED]

Kills, freezes and cuts against real daemon processes, under default protection. The seed fixes
each fault's kind, place, length and distance in steps from the one before.
"""

import argparse
import os
import random
import signal
import tempfile
import threading
import time
from collections import Counter, deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sklearn.datasets import make_blobs

from benchmarks.daemons import ProcessFederation, deal
from benchmarks.measuring import Rows
from benchmarks.relays import Relays
from coordinator.conductor import Outcome
from dksvd.pipeline.model import Model
from dksvd.wire.channels import PING_SECONDS, PING_TIMEOUT_SECONDS

KINDS = ("kill", "freeze", "cut", "silent cut", "coordinator cut")
_LONG_SECONDS = PING_SECONDS + PING_TIMEOUT_SECONDS + 1  # so that the pings give up
_LONG_EVERY = 20  # of the faults of one kind; long ones take most of the benchmark's time
_HANG_SECONDS = 180  # without a step


@dataclass(frozen=True)
class Fault:
    kind: str
    site: str
    other: str  # the far end of a cut
    steps_before: int  # with 0 it falls on the recovery from the fault before
    delay: float  # after those steps, so that it falls on any phase
    seconds: float


def schedule(count: int, seed: int, sites: Sequence[str]) -> list[Fault]:
    chance, faults = random.Random(seed), []
    for number in range(count):
        turn, kind = divmod(number, len(KINDS))
        site, other = chance.sample(sites, 2)
        # Every sum passes the tree's root, so a cut there is sure to matter.
        other = other if site == sites[0] else sites[0]
        long = turn % _LONG_EVERY == 1
        seconds = _LONG_SECONDS if long else chance.uniform(0.1, 1)
        steps, delay = chance.randrange(8), chance.uniform(0, 0.1)
        faults.append(Fault(KINDS[kind], site, other, steps, delay, seconds))
    chance.shuffle(faults)
    return faults


def _strike(fault: Fault, federation: ProcessFederation, relays: Relays) -> None:
    if fault.kind == "kill":
        federation.stop(fault.site)
        federation.start(fault.site)
        return
    if fault.kind == "freeze":
        federation.running[fault.site].send_signal(signal.SIGSTOP)
    elif fault.kind == "coordinator cut":
        relays.cut("coordinator", fault.site)
    else:
        relays.cut(fault.site, fault.other, "silent" if fault.kind == "silent cut" else "reset")
    time.sleep(fault.seconds)
    federation.running[fault.site].send_signal(signal.SIGCONT)
    relays.heal()


class _Job:
    """Trains in a thread that a hang cannot make the benchmark wait for."""

    def __init__(self, federation: ProcessFederation, settings: Mapping[str, Any]) -> None:
        self.outcome: Future[Outcome] = Future()
        self.steps, self._stepped = 0, time.monotonic()
        threading.Thread(target=self._train, args=(federation, settings), daemon=True).start()

    def _train(self, federation: ProcessFederation, settings: Mapping[str, Any]) -> None:
        try:
            self.outcome.set_result(federation.train(wait=120, on_progress=self._step, **settings))
        except Exception as error:
            self.outcome.set_exception(error)

    def _step(self, _: object) -> None:
        self.steps, self._stepped = self.steps + 1, time.monotonic()

    def run_for(self, steps: float) -> None:
        """Returns after so many more steps, or when the job has ended."""
        goal = self.steps + steps
        while self.steps < goal and not self.outcome.done():
            if time.monotonic() > self._stepped + _HANG_SECONDS:
                raise TimeoutError(f"the run hangs after {self.steps} steps")
            time.sleep(0.005)


def run_with_faults(
    federation: ProcessFederation, settings: Mapping[str, Any], faults: Sequence[Fault]
) -> list[Outcome]:
    """Train job after job until all faults have struck. Raises if a job fails or hangs."""
    relays, pending, outcomes = Relays(federation), deque(faults), []
    while pending:
        job = _Job(federation, settings)
        while pending and not job.outcome.done():
            job.run_for(pending[0].steps_before)
            time.sleep(pending[0].delay)
            if not job.outcome.done():
                _strike(pending.popleft(), federation, relays)
        job.run_for(float("inf"))
        outcomes.append(job.outcome.result())
    return outcomes


def same_model_everywhere(federation: ProcessFederation, outcomes: Sequence[Outcome]) -> list[bool]:
    """For each job, whether every site has saved the model that the coordinator got."""
    # A run's name begins with its time, so the files sort in the jobs' order.
    saved = [sorted((federation.root / site).glob("models/*.dksvd")) for site in federation.tables]
    return [
        {Model.load(path).fingerprint for path in paths} == {outcome.model.fingerprint}
        for outcome, *paths in zip(outcomes, *saved, strict=True)
    ]


def fault_table(count: int, seed: int) -> Rows:
    tables = deal(*make_blobs(4000, 40, centers=5, random_state=0), 4)
    # Long enough for the jobs to stay below the number that a site runs without approval.
    settings = {"method": "dksvd", "atoms": 100, "iterations": 500}
    faults = schedule(count, seed, list(tables))
    yield "faults", "jobs", "finished with the same model at every site", "recoveries"
    with tempfile.TemporaryDirectory() as name, ProcessFederation(Path(name), tables) as sites:
        outcomes = run_with_faults(sites, settings, faults)
        same = same_model_everywhere(sites, outcomes)
    kinds = sorted(Counter(fault.kind for fault in faults).items())
    yield (
        ", ".join(f"{number} × {kind}" for kind, number in kinds),
        len(outcomes),
        sum(same),
        sum(outcome.run.recoveries for outcome in outcomes),
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("--faults", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    for row in fault_table(args.faults, args.seed):
        print(f"| {' | '.join(map(str, row))} |")
