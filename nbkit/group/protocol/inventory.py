"""What a rank reports of its models after a fault."""

from dataclasses import dataclass


@dataclass
class Inventory:
    """What one rank holds that must agree with the other ranks."""

    replicas: list[tuple[str, tuple[int, ...], int]]
    """For each DDP model: its name, the ranks that hold it, and a checksum of its weights."""
    sharded: bool
    positions: dict[tuple[str, str], list[str]]
    """By a name and what to do if ranks differ: how far each object of that name has come."""
    spoiled: bool
    """An optimizer step ran on the output of an aborted collective."""
