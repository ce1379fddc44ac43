"""Why a call failed. gRPC says "Socket closed" for most causes, so a plain TLS handshake asks."""

import socket
import ssl
from dataclasses import dataclass
from functools import lru_cache

import grpc

from dksvd.pki.certificates import Identity, tls_name
from dksvd.pki.folder import Folder
from dksvd.pki.roster import Member, Relay, split_address

# For each of a host's addresses: short, so that there is time to try IPv4 after a dead IPv6 route.
_CONNECT_SECONDS = 2
_HANDSHAKE_SECONDS = 5
_EXPIRED, _NOT_YET_VALID, _OTHER_NAME = 10, 9, 62  # OpenSSL's verification codes


@dataclass
class Diagnosis(Exception):
    cause: str
    fix: str
    lasting: bool = False  # waiting will not help

    def __str__(self) -> str:
        return f"{self.cause}: {self.fix}"


def peer_identity(connection: ssl.SSLSocket) -> Identity:
    return Identity.of(ssl.DER_cert_to_PEM_cert(connection.getpeercert(True) or b"").encode())


def require_pin(identity: Identity, pin: str, key: str) -> None:
    if identity.tls_key != pin:
        raise Diagnosis(
            f"{key} is not the one in roster.toml",
            "if its owner confirms a new key, copy the authority's new roster to every member",
            lasting=True,
        )


def pinned_certificate(folder: Folder, site: Member) -> bytes:
    """The site's certificate in PEM, if the CA signed it and its key is the roster's.

    Raises a Diagnosis otherwise. Nothing is sent but the handshake.
    """
    if site.address is None:
        raise Diagnosis("it has no address", "call it through the relay")
    context = _probing_context(folder.authority)
    try:
        with socket.create_connection(split_address(site.address), _CONNECT_SECONDS) as plain:
            plain.settimeout(_HANDSHAKE_SECONDS)
            with context.wrap_socket(plain, server_hostname=tls_name(site.name)) as secured:
                identity = peer_identity(secured)
    except OSError as error:
        raise _handshake_fault(error, site.address) from None
    require_pin(identity, site.tls_key, f"the TLS key at {site.address}")
    return identity.certificate


@lru_cache(maxsize=16)
def _probing_context(authority: bytes) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=authority.decode("ascii", "ignore"))
    context.set_alpn_protocols(["h2"])
    return context


def _handshake_fault(error: OSError, address: str) -> Diagnosis:
    if isinstance(error, socket.gaierror):
        return Diagnosis(f"the name in {address} does not resolve", "correct DNS or roster.toml")
    if isinstance(error, ConnectionRefusedError):
        return Diagnosis(f"nothing listens at {address}", "start `dksvd serve` there")
    if isinstance(error, ssl.SSLCertVerificationError):
        if error.verify_code in (_EXPIRED, _NOT_YET_VALID):
            return Diagnosis("its certificate is out of date", "renew it, or set the clocks", True)
        if error.verify_code == _OTHER_NAME:
            return Diagnosis(f"another site answers at {address}", "correct roster.toml", True)
        return Diagnosis(
            "its certificate is from another authority", "use folders of one provision", True
        )
    if isinstance(error, ssl.SSLError | ConnectionResetError):
        return Diagnosis(
            f"the TLS handshake with {address} fails", "see that this is the daemon's port"
        )
    return Diagnosis(
        f"{address} does not answer", "see that the daemon is not frozen, and open the firewall"
    )


def site_verdict(error: grpc.RpcError) -> Diagnosis | None:
    """The cause, if the site itself ended the call."""
    if error.code() is grpc.StatusCode.PERMISSION_DENIED:
        return Diagnosis(f"it refuses us ({error.details()})", "update its roster.toml", True)
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return Diagnosis("it speaks another protocol version", "install the same release", True)
    if error.code() is grpc.StatusCode.ABORTED:
        return Diagnosis(str(error.details()), "its owner must check that file and its disk")
    return None


def diagnose(folder: Folder, site: Member, relay: Relay | None, error: grpc.RpcError) -> Diagnosis:
    if verdict := site_verdict(error):
        return verdict
    try:
        if relay is None:  # With a relay, the address need not work.
            pinned_certificate(folder, site)
    except Diagnosis as diagnosis:
        return diagnosis
    if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
        return Diagnosis("it takes the call but does not answer it", "see the site's log")
    return Diagnosis("the connection broke", "see the site's log, and its ca.crt and clock")
