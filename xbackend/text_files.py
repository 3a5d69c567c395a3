"""The encodings in which every text file of a user's is read."""

import codecs


def encoding_of(start: bytes) -> str:
    """For a file that begins so: UTF-16 if it has that byte-order mark, and else UTF-8, with a mark or without."""
    return "utf-16" if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE) else "utf-8-sig"
