"""Three hosts on this machine: network namespaces on one bridge, with no route to anything else."""

import contextlib
import os
import shlex
import subprocess
import sys
from pathlib import Path

ADDRESSES = {"login": "10.77.0.1", "node1": "10.77.0.2", "node2": "10.77.0.3"}
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]


class Network:
    def __init__(self, folder):
        self.folder = folder
        self.hosts_file = folder / "hosts"
        lines = ["127.0.0.1 localhost", *(f"{address} {host}" for host, address in ADDRESSES.items())]
        self.hosts_file.write_text("\n".join(lines) + "\n")

    def namespace(self, host):
        return f"nbkit-{os.getpid()}-{host}"

    def ip(self, host, command):
        subprocess.run(["ip", "-n", self.namespace(host), *command.split()], check=True)

    def on(self, host):
        """A command prefix that runs the rest on a host, under that host's name."""
        script = 'hostname "$1" && mount --bind "$2" /etc/hosts && shift 2 && exec "$@"'
        # Not `ip netns exec`, which hides the cgroup mounts that slurmd looks for.
        enter = ["nsenter", f"--net=/run/netns/{self.namespace(host)}", "unshare", "--uts", "--mount"]
        return [*enter, "sh", "-c", script, "sh", host, str(self.hosts_file)]

    @contextlib.contextmanager
    def up(self):
        with contextlib.ExitStack() as stack:
            for host, address in ADDRESSES.items():
                subprocess.run(["ip", "netns", "add", self.namespace(host)], check=True)
                stack.callback(subprocess.run, ["ip", "netns", "delete", self.namespace(host)])
                if host == "login":
                    self.ip(host, "link add eth0 type bridge")
                else:
                    self.ip("login", f"link add {host} type veth peer name eth0 netns {self.namespace(host)}")
                    self.ip("login", f"link set {host} master eth0 up")
                for command in (f"address add {address}/24 dev eth0", "link set eth0 up", "link set lo up"):
                    self.ip(host, command)
            yield self

    def two_agents(self, *options):
        """A command that starts a torchrun agent on each node, as a site's script would over ssh."""
        lines = [
            shlex.join(
                [
                    *self.on(host),
                    *TORCHRUN,
                    "--nnodes=2",
                    f"--node-rank={index}",
                    "--master-addr=node1",
                    *options,
                ]
            )
            + ' "$@" &'
            for index, host in enumerate(["node1", "node2"])
        ]
        return ["sh", "-c", "\n".join([*lines, "wait"]), "sh"]

    @contextlib.contextmanager
    def slurm(self):
        """A controller on the login host and a slurmd on each node. Yields srun's environment."""
        folder = self.folder / "slurm"
        folder.mkdir()
        key = folder / "munge.key"
        key.write_bytes(os.urandom(128))
        key.chmod(0o600)
        (folder / "slurm.conf").write_text(SLURM_CONF.format(folder=folder))
        env = os.environ | {"SLURM_CONF": str(folder / "slurm.conf")}
        files = [f"--{name}={folder / name}" for name in ("socket", "pid-file", "log-file", "seed-file")]
        daemons = [
            ["munged", "--foreground", "--force", f"--key-file={key}", *files],
            [*self.on("login"), "slurmctld", "-D"],
            *([*self.on(host), "slurmd", "-D", "-N", host] for host in ("node1", "node2")),
        ]
        with contextlib.ExitStack() as stack:
            log = stack.enter_context((folder / "daemons.log").open("w"))
            for command in daemons:
                # Without the test run's mark, since these are not nbkit's to clean up.
                daemon = subprocess.Popen(command, env=env | {"NBKIT_TEST_RUN": ""}, stdout=log, stderr=log)
                stack.enter_context(daemon)
                stack.callback(daemon.terminate)
                while not Path(folder / "socket").exists() and daemon.poll() is None:
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        daemon.wait(0.05)
            yield env


SLURM_CONF = """
ClusterName=test
SlurmctldHost=login
SlurmUser=root
AuthInfo=socket={folder}/socket
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
MpiDefault=none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
ReturnToService=2
NodeName=node[1-2] CPUs=2
PartitionName=all Nodes=ALL Default=YES
"""
