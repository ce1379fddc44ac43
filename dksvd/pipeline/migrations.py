"""How a model file of each earlier version becomes one of the next.

tests/stored/ keeps samples of every version, with the logits that their own release gave.
"""

from typing import Any

import numpy as np

from dksvd.base.records import Arrays
from dksvd.models.predictor import NEVER


def model_from_version_1(fields: dict[str, Any], arrays: Arrays) -> dict[str, Any]:
    """Version 1 had one record for the dictionary, the ridge classifier and their calibration."""
    old = fields.pop("classifier")
    scaler = {"type": "Scaler", **old.pop("embedding")}
    scaler["limit"] = scaler.pop("reach")
    ridge, bias = old.pop("ridge"), old.pop("bias")
    weights = [old.pop("sharpness"), old.pop("blend")]
    members = [{"type": "DictionaryClassifier", "extractor": scaler, **old}]
    if ridge:
        members.append({"type": "LinearClassifier", "extractor": scaler, **ridge})

    learned = arrays["census.learned"] = arrays[old["sizes"]] > 0
    arrays["ensemble.bias"] = np.where(learned, arrays[bias] if bias else 0.0, NEVER)
    patches = fields.pop("patches")
    return fields | {
        "extractor": patches and {"type": "PatchFeatures", **patches},
        "ensemble": {
            "members": members,
            "weights": weights[: len(members)],
            "bias": "ensemble.bias",
        },
        "census": fields["census"] | {"learned": "census.learned"},
    }
