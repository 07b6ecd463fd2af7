"""Which addresses a URL in a request may lead to."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_UNICAST = ip_network("2000::/3")
_NAT64 = ip_network("64:ff9b::/96")
# Ranges that some versions of Python call global, and the address of Azure's host agent.
_INSIDE = [
    ip_network(network)
    for network in ("192.0.0.0/24", "192.88.99.0/24", "168.63.129.16/32", "2001::/23", "3fff::/20")
]


def is_public(address: str) -> bool:
    """Whether it is an ordinary address of the internet, and none of this machine's networks."""
    found = ip_address(address)
    if isinstance(found, IPv6Address):
        if found in _NAT64:
            found = IPv4Address(int(found) & 0xFFFFFFFF)
        elif (carried := found.ipv4_mapped or found.sixtofour) is not None:
            found = carried
        elif found not in _UNICAST:
            return False
    return found.is_global and not found.is_multicast and not any(found in n for n in _INSIDE)
