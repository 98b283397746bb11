"""What a server of files reports for the notebook. The guest never sees it."""

import msgspec


class Notice(msgspec.Struct, frozen=True):
    reason: str
    path: str  # as the guest knows it
    folder: str = ""  # whose sharing would help
    detail: str = ""
