"""The one place where channels and servers get their options. Misspelt ones pass in silence."""

import grpc

from dksvd.pki.certificates import tls_name
from dksvd.pki.folder import Folder
from dksvd.pki.roster import Member
from dksvd.wire.diagnosis import pinned_certificate

PROTOCOL = 2
CHUNK_BYTES = 2**20
CONNECT_SECONDS = 5
PING_SECONDS, PING_TIMEOUT_SECONDS = 4, 8
"""A frozen peer or a cut link is noticed within their sum. gRPC's own threads answer pings, so a
site that is busy computing is not taken for dead."""

_BOTH_ENDS = [
    ("grpc.keepalive_time_ms", 1000 * PING_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.keepalive_permit_without_calls", 1),
    ("grpc.http2.max_pings_without_data", 0),
    # Vectors and models go in chunks. This much is for the plan of a thousand sites.
    ("grpc.max_receive_message_length", 64 * 2**20),
    # A whole vector may be in flight at once, without a round trip to widen the window.
    ("grpc.http2.lookahead_bytes", 8 * CHUNK_BYTES),
]
SERVER_OPTIONS = [
    *_BOTH_ENDS,
    # Or a second daemon would share the port and take some of the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.http2.min_ping_interval_without_data_ms", 1000),
    ("grpc.http2.max_ping_strikes", 0),
]
_CLIENT_OPTIONS = [
    *_BOTH_ENDS,
    # http_proxy and https_proxy would capture even 127.0.0.1.
    ("grpc.enable_http_proxy", 0),
    # Each attempt has a channel of its own, so none inherits a backoff or an old DNS answer.
    ("grpc.use_local_subchannel_pool", 1),
    ("grpc.min_reconnect_backoff_ms", 1000 * CONNECT_SECONDS),  # really the connect timeout
    ("grpc.service_config_disable_resolution", 1),
    ("grpc.enable_retries", 0),
]


def dial(folder: Folder, site: Member) -> grpc.Channel:
    """A channel that accepts only the site's pinned key. Raises a Diagnosis if it has none.

    gRPC cannot pin a key, so the site's own certificate, and not the CA's, is its only root.
    """
    root = pinned_certificate(folder, site)
    credentials = grpc.ssl_channel_credentials(root, folder.key, folder.certificate)
    options = [*_CLIENT_OPTIONS, ("grpc.default_authority", tls_name(site.name))]
    return grpc.secure_channel(f"dns:///{site.address}", credentials, options)


def server_credentials(folder: Folder) -> grpc.ServerCredentials:
    pair = folder.key, folder.certificate
    return grpc.ssl_server_credentials([pair], folder.authority, require_client_auth=True)
