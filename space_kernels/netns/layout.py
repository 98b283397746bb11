"""The addresses that every guest sees. They never vary, so a snapshot fits any namespace."""

from ipaddress import IPv4Network

TAP = "tap0"
TAP_MAC = "06:00:c6:13:ff:01"
GUEST_MAC = "06:00:c6:13:ff:02"

# 198.18.0.0/15 is set aside for benchmarks (RFC 2544), so it hides no real server.
GATEWAY_ADDRESS = "198.19.255.1"  # and the resolver's
GUEST_ADDRESS = "198.19.255.2"
PREFIX_LENGTH = 30
NETMASK = str(IPv4Network((0, PREFIX_LENGTH)).netmask)
STAND_IN_NETWORK = "198.18.0.0/16"

PROXY_PORT = 3128
DNS_PORT = 53
RELAY_PORT = 1  # the agent's, on the guest's address. It leads to the guest's loopback.
