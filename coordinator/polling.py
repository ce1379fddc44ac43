"""One short call to each site, outside any run."""

from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import grpc

from dksvd.pki.folder import Folder
from dksvd.wire.channels import dial
from dksvd.wire.diagnosis import Diagnosis, diagnose
from dksvd.wire.v1 import site_pb2 as pb
from dksvd.wire.v1.site_pb2_grpc import SiteStub

Reply = TypeVar("Reply")


def ask_all(
    folder: Folder,
    addresses: Mapping[str, str | None],
    ask: Callable[[SiteStub], Reply],
    direct: bool = False,
) -> dict[str, Reply | Diagnosis]:
    roster = folder.roster()
    members, relay = roster.members, None if direct else roster.relay

    def one(name: str) -> Reply | Diagnosis:
        site = members[name].replace(address=addresses[name])
        try:
            with dial(folder, site, relay) as channel:
                return ask(SiteStub(channel))
        except Diagnosis as diagnosis:
            return diagnosis
        except grpc.RpcError as error:
            return diagnose(folder, site, relay, error)

    with ThreadPoolExecutor(64) as pool:
        return dict(zip(addresses, pool.map(one, addresses), strict=True))


def statuses(
    folder: Folder, addresses: Mapping[str, str | None], direct: bool = False
) -> dict[str, pb.SiteStatus | Diagnosis]:
    return ask_all(
        folder, addresses, lambda site: site.Status(pb.StatusRequest(), timeout=10), direct
    )
