"""Starting a group through a launcher: run it, wait for the nodes to join, and give each rank its place."""

import os
import re
import secrets
import shlex
import shutil
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path

from nbkit.distributed.addresses import listening_address
from nbkit.errors import GroupError
from nbkit.group.hosts import cleanup, placement
from nbkit.group.hosts.hub import RemoteLinks
from nbkit.group.hosts.join_server import JoinServer
from nbkit.group.hosts.launcher import Launcher
from nbkit.group.hosts.remote import RemoteRank
from nbkit.group.protocol.board import BoardAddress
from nbkit.group.protocol.link import RankLinks
from nbkit.group.protocol.messages import RankPlacement, Start

STRAGGLER_S = 120.0
"""Without a ``timeout``, how long a launcher's other ranks may take once one has joined."""


def check_options(options: placement.Options) -> None:
    if options.nprocs is None:
        raise ValueError("With a launcher, give the total number of ranks, as in start(16, launcher=[...]).")
    if not isinstance(options.launcher, Sequence) or not _words(options.launcher):
        raise ValueError(
            f'launcher={options.launcher!r} is not a command. Give one like ["srun"], or "manual".'
        )
    placement.choose_backend(options.backend, [])
    listening_address(options.address)


def _words(launcher: str | Sequence[str]) -> list[str]:
    return shlex.split(launcher) if isinstance(launcher, str) else [str(word) for word in launcher]


def gather(options: placement.Options, show: Callable[[str], None]) -> RankLinks:
    """Start the ranks, and ``show`` who has joined until all have."""
    assert options.nprocs is not None
    assert options.launcher is not None
    folder = Path(os.environ.get("NBKIT_JOIN_DIR") or "~").expanduser().resolve()
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f".nbkit-join-{secrets.token_hex(6)}.json"
    join = [sys.executable, "-m", "nbkit", "join", str(path)]
    launcher = None
    with JoinServer(listening_address(options.address), options.nprocs) as server, cleanup.removing(path):
        server.join_file.write(path)
        try:
            if options.launcher == "manual":
                print(
                    f"Run this once for each of the {options.nprocs} ranks, or once a node with --nprocs N:"
                )
                print(f"  {shlex.join(join)}", flush=True)
            else:
                launcher = Launcher([*_words(options.launcher), *join])
            ranks = _wait(server, launcher, options, options.nprocs, show)
            backend = _place_ranks(ranks, options)
        except BaseException:
            if launcher:
                launcher.finish(patient=False)
            raise

    def release() -> None:
        for rank in ranks:
            rank.release()
        if launcher:
            launcher.finish(patient=True)

    host, port = ranks[0].hello["board"]
    return RemoteLinks(ranks, backend, release, BoardAddress(host, port, server.join_file.identity))


def _wait(
    server: JoinServer,
    launcher: Launcher | None,
    options: placement.Options,
    size: int,
    show: Callable[[str], None],
) -> list[RemoteRank]:
    deadline = time.monotonic() + (options.timeout or float("inf"))
    count = 0
    while len(joined := server.joined()) < size:
        said = f"\n{text}" if launcher and (text := launcher.output()) else ""
        if server.refusal:
            raise GroupError(server.refusal)
        if launcher and launcher.status is not None and (launcher.status or not joined):
            raise GroupError(
                f"The launcher {launcher.name} exited with status {launcher.status} before all "
                f"ranks had joined. Its output:{said or ' none'}"
            )
        if launcher and not options.timeout and len(joined) > count:
            deadline = time.monotonic() + STRAGGLER_S
        count = len(joined)
        if time.monotonic() > deadline:
            raise GroupError(
                f"{_who_joined(joined, size)} {_who_is_missing(joined, size, options)}"
                f"Check that each node starts and reaches {server.join_file.address}, or raise timeout=."
                + (f" The launcher's output:{said}" if said else "")
            )
        show("\n".join([_who_joined(joined, size), *said.splitlines()[1:][-3:]]))
        time.sleep(0.05)
    return joined


def _who_joined(joined: Sequence[RemoteRank], size: int) -> str:
    hosts = [f"{count} from {host}" for host, count in Counter(rank.host for rank in joined).items()]
    listed = ", ".join(hosts[:12] + ["..."] * (len(hosts) > 12))
    return f"{len(joined)} of {size} ranks have joined" + (f": {listed}." if hosts else ".")


def _who_is_missing(joined: Sequence[RemoteRank], size: int, options: placement.Options) -> str:
    """The launcher's task numbers that are absent, and the hosts, where the job or the command lists them."""
    text = ""
    launcher_ranks = {rank.hello["launcher_rank"] for rank in joined}
    if options.launcher != "manual" and len(launcher_ranks) == len(joined) and joined:
        tasks = sorted(set(range(size)) - launcher_ranks)
        text = f"Missing tasks: {', '.join(map(str, tasks[:32]))}. "
    lists = [rank.hello["nodes"] for rank in joined if rank.hello["nodes"]][:1]
    lists += re.findall(
        r"(?:^| )(?:-H|--?hosts?|-w|--nodelist)[ =](\S+)", " ".join(_words(options.launcher or ""))
    )
    present = {name for rank in joined for name in (rank.address, rank.hello["host"].partition(".")[0])}
    expected = [host for names in lists for host in _expand(names)]
    if absent := sorted({host for host in expected if not {host, host.partition(".")[0]} & present}):
        text += f"Never joined: {', '.join(absent[:32])}. "
    return text


def _expand(names: str) -> list[str]:
    if "[" in names and shutil.which("scontrol"):
        command = ["scontrol", "show", "hostnames", "--", names]
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout.split()
    return [name.partition(":")[0] for name in names.split(",")]


def _place_ranks(ranks: list[RemoteRank], options: placement.Options) -> str:
    """Put the ranks in order, host by host as torchrun does, and tell each its place. Returns the backend."""
    hosts: dict[tuple[str, str], list[RemoteRank]] = {}
    for rank in sorted(ranks, key=lambda rank: (rank.hello["launcher_rank"], rank.host, rank.address)):
        hosts.setdefault((rank.host, rank.address), []).append(rank)
    ranks[:] = [rank for local in hosts.values() for rank in local]
    names = Counter(name for name, _ in hosts)
    notes, cards = set(), []
    places: list[RankPlacement] = []
    for node, ((name, address), local) in enumerate(hosts.items()):
        seen = [rank.hello["cards"] for rank in local]
        devices, note = _devices_of_host(seen, options.devices)
        notes.add(note and note.replace(" on the CPU", " on a node's CPU"))
        for index, (rank, device) in enumerate(zip(local, devices, strict=True)):
            rank.device, rank.host = device, name if names[name] == 1 else f"{name} ({address})"
            rank.neighbours = local
            cards.append("cpu" if device == "cpu" else seen[index][int(device.removeprefix("cuda:"))])
            sharing = sum(bool(rank.hello["cores"] & other.hello["cores"]) for other in local)
            places.append(
                RankPlacement(len(places), len(ranks), index, len(local), node, len(hosts), device, sharing)
            )
    backend = placement.choose_backend(options.backend, cards)
    for note in sorted(filter(None, notes | {placement.sharing_note(backend, cards)})):
        print(note)
    master, hub = (ranks[0].address, ranks[0].hello["port"]), f"nbkit-{secrets.token_hex(16)}"
    for rank, place in zip(ranks, places, strict=True):
        env = placement.sharing_variables(backend, cards, place.rank) | options.env
        rank.start_rank(Start(place, master, env, options.start_method, f"{hub}-{place.node}"))
    return backend


def _devices_of_host(seen: list[list[str]], devices: placement.Devices) -> tuple[list[str], str | None]:
    """Choose a device for each task of a host, from the cards that each one sees.

    Under ``srun --gpus-per-task=1``, each task calls its own card number 0.

    >>> _devices_of_host([["a"], ["b"]], None), _devices_of_host([["a", "b"], ["a", "b"]], None)
    ((['cuda:0', 'cuda:0'], None), (['cuda:0', 'cuda:1'], None))
    """
    if devices is None or str(devices) == "cuda":
        chosen: dict[str, str] = {}
        for cards in seen:
            free = [(card, f"cuda:{index}") for index, card in enumerate(cards) if card not in chosen]
            chosen.update(free[:1])
        if len(chosen) == len(seen):
            return list(chosen.values()), None
    return placement.choose_devices(len(seen), devices, min(map(len, seen)))
