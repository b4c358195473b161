"""Choosing the network interface that a group uses."""

import contextlib
import os
import socket

import psutil


def _interfaces() -> dict[str, list[str]]:
    """The addresses of each interface that is up, IPv4 first."""
    up = {name for name, state in psutil.net_if_stats().items() if state.isup}
    return {
        name: [
            e.address for family in (socket.AF_INET, socket.AF_INET6) for e in entries if e.family == family
        ]
        for name, entries in psutil.net_if_addrs().items()
        if name in up
    }


def interface_of(address: str) -> str | None:
    return next((name for name, addresses in _interfaces().items() if address in addresses), None)


def listening_address(choice: str | None) -> str:
    """Return the address of this host that ``choice`` names: an address, an interface or a host name.

    With None, it is what the host's name resolves to, or if that is loopback, the first outward address.
    """
    interfaces = _interfaces()
    own = [address for addresses in interfaces.values() for address in addresses if "%" not in address]
    if choice and interfaces.get(choice):
        return interfaces[choice][0]
    named = choice if choice in own else None
    with contextlib.suppress(OSError):
        named = named or socket.gethostbyname(choice or socket.gethostname())
    if choice is None:
        outward = [address for address in own if not address.startswith("127.") and address != "::1"]
        return named if named in outward else next(iter(outward), "127.0.0.1")
    if named not in own:
        listed = ", ".join(f"{name} ({addresses[0]})" for name, addresses in interfaces.items() if addresses)
        raise ValueError(f"address={choice!r} does not belong to this host. Choose from: {listed}.")
    return named


def let_gloo_cross_hosts() -> None:
    """In a job on several hosts, name an interface for gloo unless the user has.

    gloo listens where the host's name resolves to, which is often loopback. NCCL looks further, so a job that
    has only used NCCL may never have needed the variable.
    """
    env = os.environ
    is_one_host = env.get("LOCAL_WORLD_SIZE") == env.get("WORLD_SIZE")
    if not (is_one_host or "GLOO_SOCKET_IFNAME" in env) and (name := interface_of(listening_address(None))):
        env["GLOO_SOCKET_IFNAME"] = name
