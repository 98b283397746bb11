"""AWS credentials in the JSON of a `credential_process`, and when to fetch them again."""

import datetime
import json
import math
import re
from dataclasses import dataclass

from space_kernels.errors import SpaceKernelsError

_MARGIN_SECONDS = 300


@dataclass(frozen=True, repr=False)
class AwsKeys:
    id: str | None
    secret: str
    token: str | None = None
    expires: float = math.inf

    def renewal(self, fetched: float) -> float:
        """Five minutes before they expire, or halfway there if that is later."""
        return max(self.expires - _MARGIN_SECONDS, (fetched + self.expires) / 2)


def parse_aws_keys(data: bytes, origin: str, now: float) -> AwsKeys:
    try:
        found = json.loads(data)
        found = found.get("Credentials", found)  # as `aws sts` prints them
        token, expiry = found.get("SessionToken"), found.get("Expiration")
        keys = AwsKeys(
            _word(found["AccessKeyId"]),
            _word(found["SecretAccessKey"]),
            _word(token) if token else None,
            _moment(expiry) if expiry else math.inf,
        )
    except (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError):
        # The error would quote the keys.
        raise SpaceKernelsError(
            f"{origin} is not JSON with AccessKeyId, SecretAccessKey and, if they expire, "
            "SessionToken and an Expiration such as 2030-01-31T12:00:00Z.",
            "Give what `aws configure export-credentials` prints.",
        ) from None
    if keys.expires <= now:
        ago = datetime.timedelta(seconds=round(now - keys.expires))
        raise SpaceKernelsError(
            f"{origin} expired {ago} ago.", "Sign in to AWS again on the host, or store new keys."
        )
    return keys


def _word(value: str) -> str:
    if not re.fullmatch(r"[!-~]+", value):
        raise ValueError
    return value


def _moment(text: str) -> float:
    moment = datetime.datetime.fromisoformat(text)
    return moment.replace(tzinfo=moment.tzinfo or datetime.UTC).timestamp()
