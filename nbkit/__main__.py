"""``python -m nbkit join FILE`` and ``python -m nbkit doctor``."""

import argparse
import signal
import sys
from pathlib import Path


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
    options = parser.parse_args()
    if options.command == "doctor":
        from nbkit.doctor import examine

        return examine(full=options.full)
    if options.nprocs < 1:
        parser.error(f"--nprocs must be 1 or more, not {options.nprocs}")
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # each rank's lifeline ends it with this process
    from nbkit.group.hosts import node

    return node.join(options.file.expanduser(), options.nprocs)


if __name__ == "__main__":
    sys.exit(main())
