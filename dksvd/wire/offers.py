"""An Offer on the wire."""

import json

from dksvd.data.encoder import Encoder
from dksvd.engine.offers import Offer
from dksvd.wire.v1 import site_pb2 as pb


def offer_to_wire(offer: Offer) -> pb.Offer:
    columns = [pb.Offer.Column(name=name, kind=kind) for name, kind in offer.columns.items()]
    return pb.Offer(
        label=offer.label,
        columns=columns,
        ignored=offer.ignored,
        image_shape=offer.image_shape,
        numbered=offer.numbered,
        units=dict(offer.units),
        missing_json=json.dumps(offer.missing),
        thinning=offer.thinning,
        encoder=pb.Offer.Encoder(**offer.encoder.model_dump()) if offer.encoder else None,
    )


def offer_from_wire(offer: pb.Offer) -> Offer:
    return Offer(
        label=offer.label if offer.HasField("label") else None,
        columns={column.name: column.kind for column in offer.columns},
        ignored=tuple(offer.ignored),
        image_shape=tuple(offer.image_shape) or None,
        numbered=offer.numbered,
        units=dict(offer.units),
        missing=json.loads(offer.missing_json),
        encoder=Encoder.model_validate(offer.encoder, from_attributes=True)
        if offer.HasField("encoder")
        else None,
        thinning=offer.thinning,
    )
