"""What a federated run was made of and what it cost."""

from dksvd.base.records import Record

PHASES = ("coding", "consensus", "update")


class RunRecord(Record):
    sites: tuple[str, ...]
    edges: tuple[tuple[str, str], ...] = ()
    tree: dict[str, str] = {}  # each site's parent in the last plan
    train_seconds: float = 0.0  # in steps, so without start-up
    rounds: int = 0  # site-to-site exchanges in sequence
    phase_seconds: dict[str, float] = {}
    phase_bytes: dict[str, int] = {}  # sent from site to site
    recoveries: int = 0
    dropped: dict[str, int] = {}  # sites that the run went on without, and from which step

    @property
    def bytes_sent(self) -> int:
        return sum(self.phase_bytes.values())
