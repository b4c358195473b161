"""The start of a daemon. Its arguments are the group's name, and its first kernel's socket and id."""

import os
import socket
import sys

if __name__ == "__main__":
    if os.fork():  # an orphan is not among the children that a kernel ends when it is shut down
        os._exit(0)
    from nbkit.group.daemon.server import Daemon

    Daemon(sys.argv[1]).serve(socket.socket(fileno=int(sys.argv[2])), int(sys.argv[3]))
