"""A member's folder: its key, its certificate, the authority's, and the roster."""

import fcntl
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from cryptography.hazmat.primitives import serialization

from dksvd.base.errors import DksvdError
from dksvd.base.settings_files import read_settings
from dksvd.base.storage import write_atomically
from dksvd.pki.certificates import Identity, key_pin
from dksvd.pki.roster import COORDINATOR, Roster

TLS_KEY, TLS_CERTIFICATE, MASK_KEY = "tls.key", "tls.crt", "mask.key"
CA_KEY, CA_CERTIFICATE, ROSTER = "ca.key", "ca.crt", "roster.toml"


def write_key(path: Path, key: Any) -> None:
    encoding, layout = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8
    write_atomically(path, key.private_bytes(encoding, layout, serialization.NoEncryption()), 0o600)


def read_key(path: Path) -> Any:
    if path.stat().st_mode & 0o077:
        path.chmod(0o600)  # copying a folder to its machine often loses the mode
    try:
        return serialization.load_pem_private_key(path.read_bytes(), None)
    except (ValueError, TypeError):
        raise DksvdError(f"{path} is not a private key in PEM without a password") from None


def _why_incomplete(path: Path, lacking: str) -> str:
    if (path / COORDINATOR / ROSTER).is_file():
        return f"{path} holds several members' folders: give one, such as {path / COORDINATOR}"
    if (path / TLS_KEY).is_file():
        return f"{path} has no {lacking}: copy in the files that `dksvd sign` wrote for this member"
    return (
        f"{path} has no {lacking}: give a member's own folder, "
        "as `dksvd provision` or `dksvd request` and `sign` make it"
    )


class Folder:
    def __init__(self, path: str | Path, role: str | None = None) -> None:
        self.path = Path(path)
        for name in TLS_KEY, TLS_CERTIFICATE, CA_CERTIFICATE, ROSTER:
            if not (self.path / name).is_file():
                raise DksvdError(_why_incomplete(self.path, name))
        pin = key_pin(read_key(self.path / TLS_KEY).public_key())
        self.key = (self.path / TLS_KEY).read_bytes()
        self.certificate = (self.path / TLS_CERTIFICATE).read_bytes()
        self.authority = (self.path / CA_CERTIFICATE).read_bytes()
        try:
            self.identity = Identity.of(self.certificate)
            Identity.of(self.authority)  # gRPC would not say what is wrong with a damaged one
        except ValueError:
            raise DksvdError(f"a .crt file in {self.path} is not a certificate in PEM") from None
        if role and self.identity.role != role:
            raise DksvdError(f"{self.path} is a {self.identity.role}'s folder, not a {role}'s")
        if self.identity.tls_key != pin:
            raise DksvdError(f"{self.path / TLS_CERTIFICATE} was not issued for {TLS_KEY} there")
        if self.identity.expires < datetime.now(UTC):
            raise DksvdError(
                f"{self.path / TLS_CERTIFICATE} expired on {self.identity.expires:%Y-%m-%d}: "
                "renew it with `dksvd request` and `dksvd sign`"
            )

    @property
    def name(self) -> str:
        return self.identity.name

    def roster(self) -> Roster:
        """Read anew each time, so that an edit holds from the next call on."""
        roster = read_settings(self.path / ROSTER, Roster)
        if self.name == COORDINATOR and not roster.site:
            raise DksvdError(
                f"{self.path / ROSTER} lists no site: once the sites are enrolled, "
                f"copy the authority's {ROSTER} over it"
            )
        return roster

    @contextmanager
    def locked(self) -> Iterator[None]:
        """One process to a folder. The lock dies with its process, so none is ever stale."""
        with (self.path / ".lock").open("a") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                raise DksvdError(f"another dksvd process is using {self.path}") from None
            yield
