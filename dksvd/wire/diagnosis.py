"""Why a call failed. gRPC says "Socket closed" for most causes, so a plain TLS handshake asks."""

import socket
import ssl
from dataclasses import dataclass

import grpc

from dksvd.membership.certificates import tls_name
from dksvd.membership.folder import CA_CERTIFICATE, TLS_CERTIFICATE, TLS_KEY, Folder
from dksvd.membership.roster import split_address

_HANDSHAKE_SECONDS = 2
_EXPIRED, _NOT_YET_VALID, _OTHER_NAME = 10, 9, 62  # OpenSSL's verification codes


@dataclass(frozen=True)
class Diagnosis:
    cause: str
    fix: str
    lasting: bool = False  # waiting will not help

    def __str__(self) -> str:
        return f"{self.cause}: {self.fix}"


def diagnose(folder: Folder, site: str, address: str, error: grpc.RpcError) -> Diagnosis:
    if error.code() is grpc.StatusCode.PERMISSION_DENIED:
        return Diagnosis(f"it refuses us ({error.details()})", "update its roster.toml", True)
    if error.code() is grpc.StatusCode.UNIMPLEMENTED:
        return Diagnosis("it speaks another protocol version", "install the same release", True)
    context = ssl.create_default_context(cafile=folder.path / CA_CERTIFICATE)
    context.load_cert_chain(folder.path / TLS_CERTIFICATE, folder.path / TLS_KEY)
    context.set_alpn_protocols(["h2"])
    try:
        with (
            socket.create_connection(split_address(address), _HANDSHAKE_SECONDS) as plain,
            context.wrap_socket(plain, server_hostname=tls_name(site)) as secured,
        ):
            secured.recv(1)
    except socket.gaierror:
        return Diagnosis(f"the name in {address} does not resolve", "correct DNS or roster.toml")
    except ConnectionRefusedError:
        return Diagnosis(f"nothing listens at {address}", "start `dksvd serve` there")
    except ssl.SSLCertVerificationError as fault:
        if fault.verify_code in (_EXPIRED, _NOT_YET_VALID):
            return Diagnosis("its certificate is out of date", "renew it, or set the clocks", True)
        if fault.verify_code == _OTHER_NAME:
            return Diagnosis(f"another site answers at {address}", "correct roster.toml", True)
        return Diagnosis(
            "its certificate is from another authority", "use folders of one provision", True
        )
    except (ssl.SSLError, ConnectionResetError):
        return Diagnosis(
            f"the TLS handshake with {address} fails",
            "see that this is the daemon's port, and that it has our ca.crt and a right clock",
        )
    except OSError:
        return Diagnosis(
            f"{address} does not answer", "see that the daemon is not frozen, and open the firewall"
        )
    return Diagnosis("the connection broke", "see the site's log, and its ca.crt and clock")
