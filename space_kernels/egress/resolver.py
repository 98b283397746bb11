"""The guest's DNS. It passes no query on: an allowed name gets a stand-in address.

A connection to that address tells the proxy the name, which the host then resolves itself.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable
from ipaddress import IPv4Address, IPv4Network

import dns.exception
import dns.message
import dns.opcode
import dns.rcode
import dns.rdataclass
import dns.rdatatype
import dns.rrset

from space_kernels.egress.addresses import parse_name
from space_kernels.errors import SpaceKernelsError
from space_kernels.netns import layout

STAND_INS = IPv4Network(layout.STAND_IN_NETWORK)
LONGEST_QUERY = 512

_NAMES_KEPT = 2048
_TTL = 30
_FORMAT = 1


class StandIns:
    """Forgets the names that were used longest ago."""

    def __init__(self, state: bytes | None = None) -> None:
        self._addresses: dict[str, IPv4Address] = {}
        if state:
            try:
                saved = json.loads(state)
                if saved["format"] != _FORMAT:
                    raise ValueError(f"it has format {saved['format']}")
                self._addresses = {name: IPv4Address(at) for name, at in saved["names"].items()}
            except (ValueError, LookupError, TypeError, AttributeError) as error:
                raise SpaceKernelsError(
                    f"The kernel's saved network state cannot be read: {error}.",
                    "Resume it with the release of space-kernels that saved it.",
                ) from error
        self._names = {address: name for name, address in self._addresses.items()}

    def state(self) -> bytes:
        names = {name: str(address) for name, address in self._addresses.items()}
        return json.dumps({"format": _FORMAT, "names": names}).encode()

    def address_of(self, name: str, block: IPv4Network = STAND_INS) -> IPv4Address:
        address = self._addresses.pop(name, None)
        if address and address not in block:
            del self._names[address]
            address = None
        address = address or self._free_address(name, block)
        self._addresses[name], self._names[address] = address, name
        if len(self._addresses) > _NAMES_KEPT:
            del self._names[self._addresses.pop(next(iter(self._addresses)))]
        return address

    def name_at(self, address: IPv4Address) -> str | None:
        if name := self._names.get(address):
            self._addresses[name] = self._addresses.pop(name)
        return name

    def _free_address(self, name: str, block: IPv4Network) -> IPv4Address:
        # By hash and not in turn, so that a forgotten address seldom comes to mean another name.
        digest = name.encode()
        while True:
            digest = hashlib.sha256(digest).digest()
            address = block[1 + int.from_bytes(digest) % (block.num_addresses - 2)]
            if address not in self._names:
                return address


async def answer(
    packet: bytes,
    allows: Callable[[str], bool],
    address_of: Callable[[str], Awaitable[IPv4Address]],
) -> bytes | None:
    """The reply to one query, or None if it is not one."""
    try:
        query = dns.message.from_wire(packet[:LONGEST_QUERY], question_only=True)
        reply = dns.message.make_response(query, recursion_available=True)
    except (dns.exception.DNSException, ValueError):
        return None
    if query.opcode() != dns.opcode.QUERY or len(query.question) != 1:
        reply.question = []
        reply.set_rcode(dns.rcode.NOTIMP)
        return reply.to_wire()
    question = query.question[0]
    name = parse_name(question.name.to_text())
    # Programs make reverse look-ups unasked, so those are not reported as blocked.
    if name is None or name.endswith(".arpa") or not allows(name):
        reply.set_rcode(dns.rcode.NXDOMAIN)
    elif (question.rdclass, question.rdtype) == (dns.rdataclass.IN, dns.rdatatype.A):
        address = str(await address_of(name))
        reply.answer.append(dns.rrset.from_text(question.name, _TTL, "IN", "A", address))
    return reply.to_wire()
