"""Starting groups, and attaching to those that linger."""

import atexit
import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from nbkit.display import format_bytes, notebook_shell
from nbkit.errors import GroupError
from nbkit.group.daemon.connection import taken
from nbkit.group.daemon.records import records
from nbkit.group.group import Group
from nbkit.group.hosts.placement import Devices, checked_env
from nbkit.group.named import groups
from nbkit.group.options import StartOptions
from nbkit.group.protocol.image import Image
from nbkit.group.protocol.jobs import TakeSnapshot
from nbkit.group.snapshot.index import TIMED, SnapshotIndex
from nbkit.group.snapshot.record import SnapshotKey
from nbkit.group.snapshots import needs_resharding
from nbkit.group.sync.sender import NamespaceSender
from nbkit.runtime.headroom import host_headroom


class _Bequest(NamedTuple):
    """The snapshots of a group that was replaced. They wait here if its successor fails to start."""

    snapshots: SnapshotIndex
    images: dict[SnapshotKey, list[Image]]
    sender: NamespaceSender
    """It knows which of the notebook's objects the snapshots hold copies of."""


_bequests: dict[str, _Bequest] = {}


def start(
    nprocs: int | None = None,
    *,
    devices: Devices = None,
    backend: str | None = None,
    env: Mapping[str, object] | None = None,
    name: str = "default",
    start_method: str = "spawn",
    launcher: str | Sequence[str] | None = None,
    address: str | None = None,
    timeout: float | None = None,
    snapshot_every: float | Literal["auto"] | None = "auto",
    linger: float | None = None,
) -> Group:
    """Start ranks that stay alive between cells, and return once they have passed a test collective.

    Args:
        nprocs: The number of ranks. By default one per GPU, or two where there is none.
        devices: One device for each rank of a host, such as ``[0, 0]`` to share a GPU, or ``"cpu"``.
        backend: By default NCCL when each rank has a GPU to itself, else gloo.
        env: Extra environment variables for the ranks.
        name: A new group replaces an idle one of the same name, and takes over its snapshots.
        start_method: ``"forkserver"`` imports torch once, which makes later starts nearly instant.
        launcher: A command such as ``["srun", "--ntasks=16"]`` that starts the ranks, or ``"manual"``.
        address: With a launcher, the IP address or interface at which the nodes can reach this process.
        timeout: With a launcher, the seconds to wait for all ranks to join. By default, a job may queue for
            ever.
        snapshot_every: How often training is saved unasked, for ``recover``. "auto" takes up to 2% of the
            time. A number is in seconds, with 0 for every step, and None turns it off.
        linger: Have the ranks outlive this process, for ``attach``, until they have been idle and unattached
            for this many seconds.

    Returns:
        The group. ``%%ranks`` cells run on it from now on.

    Raises:
        GroupError: The ranks did not start or connect, or a group of this name has a run under way.
        ValueError: An option is not understood, or does not fit the others.
    """
    places = nprocs, devices, backend, checked_env(env), start_method, launcher, address, timeout
    options = StartOptions(*places, snapshot_every, linger)
    _make_way(name, lingers=linger is not None)
    group = _opened(name, options)
    if left := _bequests.pop(name, None):
        group._owner.inherit(left.snapshots, left.images)
        latest = group.snapshots._latest()
        advice = "run group.recover()"
        if needs_resharding(latest, group._owner.layout.devices):
            advice = f"build its model and optimizer here, and run group.restore({latest.name!r})"
        print(f"nbkit: the earlier group's snapshots are kept. To go on from step {latest.step}, {advice}.")
    return group


def attach(name: str = "default") -> Group:
    """Get back a group that was started with ``linger``, from a new kernel or a terminal.

    It shows the output that no kernel has shown yet.

    Args:
        name: The name that the group was started with.

    Returns:
        The group, with its variables, metrics and snapshots. Its ``futures`` has the calls that it found.

    Raises:
        GroupError: There is no such group, another kernel has it, or it runs other versions.
    """
    if (own := groups.get(name)) and not own.closed:
        if own._lingers or not records(name):
            return own
        raise GroupError(f"This process has a group of its own called {name!r}. Close it, and attach again.")
    return _opened(name, None)


def _make_way(name: str, *, lingers: bool) -> None:
    """Close the group that has this name and set its snapshots aside, or refuse to.

    No group is replaced while it works, and a lingering one only by the process that started it.
    """
    if (earlier := groups.get(name)) and earlier._lingers:
        if not earlier._owner.state().is_idle or earlier._is_inherited:
            raise GroupError(
                f"The lingering group {name!r} holds work that starting again would end, so nothing was "
                f"started. Go on with nbkit.attach({name!r}), or end it with nbkit.attach({name!r}).close()."
            )
        print(f"nbkit: the lingering group {name!r} is closed, to make way for the new one.")
    elif others := records(name):
        if lingers:
            raise taken(others[0])
        print(f"nbkit: another group called {name!r} lingers, and is left alone. See nbkit.attach.")
    if earlier and not earlier.closed:
        _set_snapshots_aside(earlier)
    if earlier:
        del groups[name]
        earlier._close("was replaced by a newer one of that name")


def _set_snapshots_aside(earlier: Group) -> None:
    owner, way_out = earlier._owner, f"To give it up, run nbkit.attach({earlier.name!r}).close()."
    if (state := owner.state()).busy or state.paused:
        raise GroupError(
            f"The group {earlier.name!r} has a run that starting again would end, so nothing was started. "
            f"Stop it with group.interrupt(), and start again. {way_out}"
        )
    try:
        if state.health.whole and state.health.snapshot_index.has_unsaved_steps:
            earlier._call(None, TakeSnapshot(TIMED), None)
        index = copy.deepcopy(owner.state().health.snapshot_index)
        if index.numbers and owner.layout.launched and state.health.deaths:
            earlier.restart()  # a dead rank's relay answers only once it has a rank again
        needed = sum(each.nbytes for each in index.snapshots.values()) if owner.layout.launched else 0
        if needed > host_headroom() / 2:
            raise GroupError(f"Its snapshots, of {format_bytes(needed)}, do not fit here. Delete some.")
        if images := {each._key: owner.export(each._key) for each in index.snapshots.values()}:
            _bequests[earlier.name] = _Bequest(index, images, NamespaceSender(0, earlier._sender))
    except GroupError as error:
        raise GroupError(
            f"The training in the group {earlier.name!r} could not be kept, so nothing was started. "
            f"{error} {way_out}"
        ) from None


def _opened(name: str, options: StartOptions | None) -> Group:
    if shell := notebook_shell():
        from nbkit.group.magics import register

        register(shell)
    group = groups[name] = Group(
        name, options, _bequests[name].sender if options and name in _bequests else None
    )
    # Registered last, so that it runs before multiprocessing's own handler terminates the ranks.
    atexit.unregister(_leave_all)
    atexit.register(_leave_all)
    return group


def launch(
    fn: Callable[..., Any], args: Sequence[Any] = (), nprocs: int | None = None, **start_options: Any
) -> list[Any]:
    """Start a group, run one function on every rank, and close the group again.

    Args:
        fn: The function.
        args: Its arguments, as a tuple.
        nprocs: The number of ranks, as for ``start``.
        **start_options: Further options of ``start``. Without a ``name``, running groups are left alone.

    Returns:
        Each rank's result, in the order of the ranks.

    Raises:
        GroupError: The ranks did not start, or the call failed in one of the ways that ``Group.run`` lists.
    """
    if not isinstance(args, tuple | list):
        raise TypeError(f"args must be a tuple, not {args!r:.80}. For the number of ranks, write nprocs=.")
    name = start_options.pop("name", f"launch-{id(start_options):x}")
    start_options.setdefault(
        "snapshot_every", None
    )  # the group ends with the call, and would take them along
    try:
        with start(nprocs, name=name, **start_options) as group:
            return group.run(fn, *args)
    finally:
        if name in groups and groups[name].closed:
            del groups[name]


def _leave_all() -> None:
    for group in list(groups.values()):
        group._leave()
