"""Keeps an output that moves to another engine from joining two versions of the weights.

Other hardware has another fingerprint too, and an output may go on there, flagged. So only where one of the two is
`ModelInfo.versioned` is a different fingerprint taken for different weights.
"""

from jaxserve.api.http.errors import Refusal
from jaxserve.protocol import ModelInfo


def is_versioned(fingerprint: str, info: ModelInfo) -> bool:
    """Of an event from the engine that `info` described. If the two differ, its weights were swapped in between."""
    return info.versioned or info.fingerprint not in ("", fingerprint)  # one that loads on demand has none yet


def may_go_on(begun_on: str, versioned: bool, fingerprint: str, info: ModelInfo) -> bool:
    return fingerprint == begun_on or not (versioned or is_versioned(fingerprint, info))


def weights_changed() -> Refusal:
    message = "this key's request was cut off, and the model has other weights now; use a new key"
    return Refusal(message, status=410, code="weights_changed")
