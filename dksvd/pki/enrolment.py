"""Making members. Each makes its own keys and a request, which the authority signs."""

from pathlib import Path
from typing import Literal

from cryptography import x509
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.serialization import Encoding
from pydantic import ValidationError

from dksvd.base.errors import DksvdError
from dksvd.base.records import Record, explain
from dksvd.base.settings_files import read_settings
from dksvd.base.storage import write_atomically
from dksvd.pki import certificates
from dksvd.pki.folder import (
    CA_CERTIFICATE,
    CA_KEY,
    MASK_KEY,
    ROSTER,
    TLS_CERTIFICATE,
    TLS_KEY,
    read_key,
    write_key,
)
from dksvd.pki.roster import AUTHORITY, COORDINATOR, NO_KEY, RELAY, Member, Relay, Roster


class Request(Record):
    """Public: it holds no secret."""

    version: Literal[1, 2] = 2  # In version 1 every site has an address, and there is no relay.
    name: str
    address: str | None = None
    mask_key: str | None = None  # sites only
    csr: str

    @property
    def for_relay(self) -> bool:
        return self.name == RELAY and self.mask_key is None


def make_request(folder: Path, name: str, address: str | None = None) -> Request:
    """Makes the keys that the folder lacks and keeps those it has, as a renewal needs."""
    relay = name == RELAY and not (folder / MASK_KEY).exists()  # An older site may have that name.
    if relay and address is None:
        raise DksvdError(f"the relay needs an address: write {RELAY}=HOST:PORT")
    site = name != COORDINATOR and not relay
    folder.mkdir(0o700, parents=True, exist_ok=True)
    makers = {TLS_KEY: certificates.new_key, MASK_KEY: X25519PrivateKey.generate}
    for file in makers if site else [TLS_KEY]:
        if not (folder / file).exists():
            write_key(folder / file, makers[file]())
    subject = certificates.subject(name, relay)
    builder = x509.CertificateSigningRequestBuilder().subject_name(subject)
    csr = builder.sign(read_key(folder / TLS_KEY), SHA256()).public_bytes(Encoding.PEM).decode()
    if not site:
        return Request(name=name, address=address, csr=csr)
    mask_key = read_key(folder / MASK_KEY).public_key().public_bytes_raw().hex()
    return Request(name=name, address=address, mask_key=mask_key, csr=csr)


def _entered(roster: Roster, request: Request, pin: str) -> Roster:
    if request.name == COORDINATOR:
        return roster.replace(coordinator_tls_key=pin)
    fields = request.model_dump(include={"name", "address", "mask_key"})
    if request.for_relay:
        return roster.with_relay(Relay(address=fields["address"], tls_key=pin))
    return roster.including(Member(tls_key=pin, **fields))


class Authority:
    """The CA's folder. It also keeps the full roster, for the members to copy."""

    def __init__(self, path: Path) -> None:
        if not (path / CA_KEY).is_file():
            raise DksvdError(f"{path} has no {CA_KEY}: give the folder 'authority' of provision")
        self.path, self._key = path, read_key(path / CA_KEY)

    @staticmethod
    def create(path: Path) -> "Authority":
        path.mkdir(0o700, parents=True, exist_ok=True)
        key = certificates.new_key()
        root = certificates.issue(key, AUTHORITY, key.public_key(), days=7300)
        write_atomically(path / CA_CERTIFICATE, root)
        Roster(coordinator_tls_key=NO_KEY).save(path / ROSTER)
        write_key(path / CA_KEY, key)
        return Authority(path)

    def roster(self) -> Roster:
        return read_settings(self.path / ROSTER, Roster)

    def sign(
        self,
        request: Request,
        out: Path,
        days: float = certificates.VALID_DAYS,
        replace: bool = False,
    ) -> None:
        """Enter the member in the roster, and write the three public files it needs into out."""
        roster = self.certify(self.roster(), request, out, days, replace)
        roster.save(self.path / ROSTER, out / ROSTER)

    def certify(
        self,
        roster: Roster,
        request: Request,
        out: Path,
        days: float = certificates.VALID_DAYS,
        replace: bool = False,
    ) -> Roster:
        """Write the two certificates into out. Returns the roster with the member, unsaved."""
        try:
            csr = x509.load_pem_x509_csr(request.csr.encode())
        except ValueError:
            raise DksvdError("the request is damaged") from None
        name, relay = request.name, request.for_relay
        if not csr.is_signature_valid or csr.subject != certificates.subject(name, relay):
            raise DksvdError("the request was changed after it was made")
        pin = certificates.key_pin(csr.public_key())
        enrolled = roster.relay.tls_key if relay and roster.relay else roster.pins.get(name, NO_KEY)
        if enrolled not in (pin, NO_KEY) and not replace:
            raise DksvdError(f"{name} is enrolled with other keys: is --replace meant?")
        try:
            roster = _entered(roster, request, pin)
        except ValidationError as error:
            raise DksvdError(explain(error)) from None
        out.mkdir(0o700, parents=True, exist_ok=True)
        certificate = certificates.issue(self._key, name, csr.public_key(), days, relay)
        write_atomically(out / CA_CERTIFICATE, (self.path / CA_CERTIFICATE).read_bytes())
        write_atomically(out / TLS_CERTIFICATE, certificate)
        return roster
