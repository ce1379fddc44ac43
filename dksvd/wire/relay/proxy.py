"""The HTTP proxy that a member's owner may set. No message here quotes its URL or its replies."""

import socket
from base64 import b64encode
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import getproxies, proxy_bypass

import h11

from dksvd.pki.roster import split_address
from dksvd.wire.diagnosis import Diagnosis
from dksvd.wire.relay.protocol import ANSWER_SECONDS, next_event

_DEFAULT_PORT = 80


def proxy_url(address: str) -> str | None:
    """The value of https_proxy, unless no_proxy exempts the address."""
    return None if proxy_bypass(address) else getproxies().get("https")


def connect_through(url: str, address: str) -> socket.socket:
    proxy, credentials = _parse(url)
    http, headers = h11.Connection(h11.CLIENT), [("host", address), *credentials]
    connection = None
    try:
        connection = socket.create_connection(proxy, ANSWER_SECONDS)
        request = h11.Request(method="CONNECT", target=address, headers=headers)
        connection.sendall(http.send(request))
        status = getattr(next_event(http, connection), "status_code", None)
    except (OSError, h11.ProtocolError):
        status = None
    if connection and status == 200:
        return connection
    if connection:
        connection.close()
    raise _fault(status, address)


def _parse(url: str) -> tuple[tuple[str, int], list[tuple[str, str]]]:
    """The proxy's address, and the header with its password if it has one."""
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        host, port = parts.hostname, parts.port or _DEFAULT_PORT
        # With a bare / ? or # in the password, the user's name would be taken for the host.
        if parts.scheme != "http" or not host or "@" in parts.path + parts.query + parts.fragment:
            raise ValueError
        host.encode("idna")
    except ValueError:
        raise Diagnosis(
            "https_proxy is not http://HOST:PORT or http://USER:PASSWORD@HOST:PORT",
            "correct it, and percent-encode the password's punctuation",
            lasting=True,
        ) from None
    if parts.username is None:
        return (host, port), []
    secret = b64encode(unquote_to_bytes(f"{parts.username}:{parts.password or ''}")).decode()
    return (host, port), [("proxy-authorization", f"Basic {secret}")]


def _fault(status: int | None, address: str) -> Diagnosis:
    if status is None:
        return Diagnosis("the proxy does not answer", "check https_proxy")
    if status in (401, 407):
        return Diagnosis(
            "the proxy wants a user and password that it knows",
            "set https_proxy to http://USER:PASSWORD@HOST:PORT",
            lasting=True,
        )
    return Diagnosis(
        f"the proxy does not connect to the relay at {address} (HTTP {status})",
        f"see that the relay runs, and that the proxy allows port {split_address(address)[1]}",
    )
