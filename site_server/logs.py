"""The site's audit log, its own log and its metrics."""

import json
import logging
import threading
from datetime import UTC, datetime
from pathlib import Path

from dksvd.base.errors import DksvdError, Refusal
from dksvd.base.storage import disk_access
from dksvd.pki.roster import split_address

log = logging.getLogger("dksvd.site")
"""For the owner alone. Unlike the audit log, it may quote the site's data."""


def log_fault(event: str, error: BaseException) -> None:
    """A fault that the owner can mend takes a sentence. Only a bug needs its traceback."""
    cause = (error.__cause__ or error) if isinstance(error, Refusal) else error
    if isinstance(cause, DksvdError | OSError):
        log.error(event, extra={"fields": {"cause": str(cause)}})
    else:
        log.error(event, exc_info=error)


def _line(fields: dict[str, object]) -> str:
    return json.dumps({"time": datetime.now(UTC).isoformat(timespec="milliseconds"), **fields})


class JsonFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        fields = {"level": record.levelname.lower(), "event": record.getMessage()}
        fields |= getattr(record, "fields", {})
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return _line({**fields})


def log_as_json(own: logging.Logger) -> None:
    """Write this logger's events, and any library's warnings, to standard error."""
    handler = logging.StreamHandler()
    handler.setFormatter(JsonFormatter())
    logging.basicConfig(level=logging.WARNING, handlers=[handler])
    own.setLevel(logging.INFO)


class AuditLog:
    """audit.jsonl: who asked for what, what the policy said, and how many bytes went to whom."""

    def __init__(self, site_folder: Path) -> None:
        self._path, self._lock = site_folder / "audit.jsonl", threading.Lock()

    def record(self, event: str, **fields: object) -> None:
        """Raises if it cannot write, so that a site never works unrecorded."""
        with disk_access(self._path):
            log.info(event, extra={"fields": fields})
            with self._lock, self._path.open("a") as file:
                file.write(_line({"event": event, **fields}) + "\n")


class Metrics:
    """Prometheus counters, if an address is given."""

    def __init__(self, address: str | None) -> None:
        self._counters = {}
        if address is None:
            return
        try:
            import prometheus_client as prometheus
        except ImportError:
            raise DksvdError("metrics need an extra: pip install 'cloud-dksvd[metrics]'") from None
        registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=registry)
        self._counters = {
            name: prometheus.Counter(f"dksvd_{name}", meaning, [label], registry=registry)
            for name, meaning, label in [
                ("sent_bytes", "Bytes of vectors sent", "peer"),
                ("phase_seconds", "Time in each phase", "phase"),
                ("steps", "Steps done", "stage"),
                ("epochs", "Calls of a coordinator that have ended", "outcome"),
            ]
        }
        host, port = split_address(address)
        prometheus.start_http_server(port, host, registry)

    def add(self, name: str, label: str, amount: float = 1) -> None:
        if self._counters:
            self._counters[name].labels(label).inc(amount)
