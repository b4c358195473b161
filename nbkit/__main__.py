"""``python -m nbkit``: the commands ``doctor``, ``export``, ``join``, ``list`` and ``close``."""

import argparse
import signal
import sys
from pathlib import Path

from nbkit.errors import GroupError


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m nbkit")
    commands = parser.add_subparsers(dest="command", required=True)
    join = commands.add_parser("join", help="serve as a rank of a notebook's group")
    join.add_argument("file", type=Path, help="the join file that nbkit.start wrote")
    join.add_argument(
        "--nprocs", type=int, default=1, help="how many ranks to start on this host (default: 1)"
    )
    doctor = commands.add_parser("doctor", help="check this machine, and start a real group")
    doctor.add_argument(
        "--full", action="store_true", help="also train, plant faults and measure; about 2 minutes"
    )
    commands.add_parser("list", help="show your lingering groups on this host")
    close = commands.add_parser("close", help="end a lingering group, with its variables and snapshots")
    close.add_argument("name", help="the group's name, as `list` shows it")
    export = commands.add_parser("export", help="write a notebook as a script for torchrun")
    export.add_argument("notebook", type=Path, help="the .ipynb file, as it was last saved")
    export.add_argument("script", type=Path, help="the Python file to write")
    export.add_argument("--force", action="store_true", help="replace a file that is not an unedited export")
    options = parser.parse_args()
    if options.command == "export":
        from nbkit.export import command

        try:
            print(command.export(options.notebook, options.script, force=options.force))
        except (OSError, ValueError) as error:
            parser.exit(1, f"{error}\n")
        return 0
    if options.command == "list":
        from nbkit.group.daemon.listing import GroupListing

        print(GroupListing().text())
        return 0
    if options.command == "close":
        from nbkit.group.daemon.records import record_of

        try:
            record_of(options.name).end()
        except GroupError as error:
            parser.exit(1, f"{error}\n")
        print(f"The group {options.name!r} is closed.")
        return 0
    if options.command == "doctor":
        from nbkit.doctor import examine

        return examine(full=options.full)
    if options.nprocs < 1:
        parser.error(f"--nprocs must be 1 or more, not {options.nprocs}")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # each rank's lifeline ends it with this process
    from nbkit.group.hosts import relay

    return relay.join(options.file.expanduser(), options.nprocs)


if __name__ == "__main__":
    sys.exit(main())
