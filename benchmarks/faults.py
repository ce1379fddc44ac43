"""A seeded run of kills, freezes and cuts at random moments, against real daemon processes."""

import random
import signal
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from benchmarks.relays import Relays

FAULTS = ("kill", "freeze", "cut", "silent cut", "coordinator cut")


def run_with_faults(federation, settings, count, seed, longest=1.0):
    """Train job after job until count faults have struck. Returns the outcomes and the faults.

    One freeze or cut in three lasts for longest seconds, and the others for under one.
    """
    chance, relays, struck = random.Random(seed), Relays(federation), Counter()
    kinds = [FAULTS[number % len(FAULTS)] for number in range(count)]
    chance.shuffle(kinds)
    outcomes, stepped = [], threading.Event()

    def strike(kind):
        site, other = chance.sample(sorted(federation.tables), 2)
        # Every sum passes the tree's root, so a cut there is sure to matter.
        other = min(federation.tables) if site != min(federation.tables) else other
        if kind == "kill":
            federation.stop(site)
            federation.start(site)
            return
        if kind == "freeze":
            federation.running[site].send_signal(signal.SIGSTOP)
        elif kind == "coordinator cut":
            relays.cut("coordinator", site)
        else:
            relays.cut(site, other, "silent" if kind == "silent cut" else "reset")
        time.sleep(chance.choice([longest, chance.uniform(0.1, 1), chance.uniform(0.1, 1)]))
        federation.running[site].send_signal(signal.SIGCONT)
        relays.heal()

    with ThreadPoolExecutor(1) as pool:
        while kinds:
            stepped.clear()
            job = pool.submit(
                federation.train, wait=120, on_progress=lambda _: stepped.set(), **settings
            )
            while kinds and not job.done():
                # Now and then a fault falls on the recovery from the one before.
                if stepped.wait(0.05) or (struck and chance.random() < 0.005):
                    time.sleep(chance.uniform(0, 0.3))
                    if not job.done():
                        struck[kinds[-1]] += 1
                        strike(kinds.pop())
                        stepped.clear()
            outcomes.append(job.result())
    return outcomes, struck
