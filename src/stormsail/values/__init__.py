"""Values and exceptions as JSON that comes back the same. Nothing is pickled."""

from stormsail.values.annotations import Sensitive
from stormsail.values.codec import MAX_VALUE_BYTES, Codec, Stored, codec_for, codec_of
from stormsail.values.failures import Failure, rebuild, store_failure

__all__ = [
    "MAX_VALUE_BYTES",
    "Codec",
    "Failure",
    "Sensitive",
    "Stored",
    "codec_for",
    "codec_of",
    "rebuild",
    "store_failure",
]
