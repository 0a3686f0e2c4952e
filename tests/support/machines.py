"""Machines made of namespaces: each has its own network, processes, host name, home and /tmp.

They share a bridge that has no route to anywhere else. Only the installed software is common.
"""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import yaml
from commands import PATIENCE, psutil, wait_until

REPOSITORY = Path(__file__).parents[2]
NAMES = ("laptop", "head", "worker", "worker2")
ADDRESSES = {name: f"10.77.0.{number}" for number, name in enumerate(NAMES, 1)}
KEY = "/tmp/home/.ssh/metatrail"
SSHD = """
HostKey /tmp/home/.ssh/metatrail
AuthorizedKeysFile /tmp/home/.ssh/metatrail.pub
PidFile none
UsePAM no
UseDNS no
StrictModes no
PasswordAuthentication no
"""
USERS = """\
root:*:0:0::/tmp/home:/bin/bash
ubuntu:*:0:0::/tmp/home:/bin/bash
sshd:*:74:74::/run/sshd:/usr/sbin/nologin
"""
# A node that is lost or idle is noticed sooner than by default.
BASHRC = """
export RAY_worker_niceness=0 RAY_enable_worker_prestart=0
export RAY_health_check_failure_threshold=2 RAY_health_check_timeout_ms=4000
export RAY_health_check_period_ms=1000 RAY_grpc_client_keepalive_{time,timeout}_ms=8000
export AUTOSCALER_UPDATE_INTERVAL_S=1 AUTOSCALER_HEARTBEAT_TIMEOUT_S=10
export LD_LIBRARY_PATH=/usr/local/cuda/lib64
"""
BOOT = """
set -e
hostname {name}
ip link set lo up
for path in {software}; do  # what would be hidden if it lies in /tmp
  seen={disk}${{path#/tmp}}
  case $path in /tmp/*) mkdir -p $seen; mount --rbind $path $seen;; esac
done
mount --rbind {disk} /tmp
for file in passwd hosts; do mount --bind /tmp/$file /etc/$file; done
mount -t tmpfs none /run
mkdir /run/sshd
{server} &
touch /tmp/booted
wait
"""


class Machine:
    def __init__(self, root, name, laptop=None):
        self.name, self.laptop = name, laptop
        self.disk = root / name
        self.home = self.disk / "home"
        (self.home / ".ssh").mkdir(parents=True)
        for key in root.glob("metatrail*"):
            (self.home / ".ssh" / key.name).write_bytes(key.read_bytes())
            (self.home / ".ssh" / key.name).chmod(0o600)
        hosts = {"localhost": "127.0.0.1"} | ADDRESSES
        (self.disk / "passwd").write_text(USERS)
        (self.disk / "hosts").write_text("".join(f"{ip} {host}\n" for host, ip in hosts.items()))
        (self.disk / "sshd_config").write_text(SSHD)
        (self.home / ".bashrc").write_text(BASHRC)
        (self.home / "metatrail-venv").symlink_to(sys.prefix)
        self.boots = 0

    def export(self, variables):
        with (self.home / ".bashrc").open("a") as file:
            file.writelines(f"export {name}={value}\n" for name, value in variables.items())

    def boot(self):
        self.boots += 1
        (self.disk / "booted").unlink(missing_ok=True)
        script = BOOT.format(
            name=self.name,
            disk=self.disk,
            software=shlex.join([str(REPOSITORY), sys.prefix, sys.base_prefix]),
            server="/usr/sbin/sshd -D -f /tmp/sshd_config" if self.laptop else "sleep infinity",
        )
        spaces = ["--net", "--pid", "--mount", "--uts", "--fork", "--kill-child", "--mount-proc"]
        with_us = ["setpriv", "--pdeathsig", "KILL"]  # should the test itself be killed
        self.process = subprocess.Popen([*with_us, "unshare", *spaces, "bash", "-c", script])
        wait_until((self.disk / "booted").exists, "it booted", lambda: self.process.poll() is None)
        (first,) = psutil.Process(self.process.pid).children()
        self.pid, self.cable = first.pid, f"{self.name}{self.boots}"
        if self.laptop:
            self.laptop.ip(f"link add {self.cable} type veth peer name eth0 netns {self.pid}")
            self.laptop.ip(f"link set {self.cable} master eth0 up")
        else:
            self.ip("link add eth0 type bridge")
        self.ip(f"address add {ADDRESSES[self.name]}/24 dev eth0")
        self.ip("link set eth0 up")

    def ip(self, arguments):
        subprocess.run(["nsenter", f"-t{self.pid}", "--net", "ip", *arguments.split()], check=True)

    def start(self, *command, log):
        """A command typed in the repository's root."""
        path = f"{Path(sys.executable).parent}:{os.defpath}"
        inside = ["nsenter", f"-t{self.pid}", "--net", "--pid", "--mount", "--uts"]
        inside += ["env", "-i", f"--chdir={REPOSITORY}", "HOME=/tmp/home", f"PATH={path}"]
        with log.open("w") as file:
            return subprocess.Popen(
                [*inside, "RAY_USAGE_STATS_ENABLED=0", *command],
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    def is_on(self):
        return self.boots > 0 and self.process.poll() is None

    def pull_the_plug(self):
        """The cable goes first, so that no peer hears a goodbye."""
        if self.is_on():
            if self.laptop:
                self.laptop.ip(f"link delete {self.cable}")
            self.process.kill()
            self.process.wait()


class Launcher:
    """Ray's commands, typed on the laptop."""

    def __init__(self, root):
        assert os.getuid() == 0, "sshd and the namespaces need root"
        key = root / "metatrail"
        subprocess.run(["ssh-keygen", "-qted25519", "-N", "", "-f", key], check=True)
        self.laptop, self.log, self.variables = Machine(root, "laptop"), root / "log", {}

    def use(self, config):
        """The machines have all installed, and nowhere to download from."""
        kept = [line for line in config["setup_commands"] if "install.sh" not in line]
        text = yaml.safe_dump(config | {"setup_commands": kept})
        (self.laptop.disk / "cluster.yaml").write_text(text)

    def start(self, command, *arguments):
        variables = [f"{name}={value}" for name, value in self.variables.items()]
        typed = [*variables, "ray", command, "/tmp/cluster.yaml", *arguments]
        return self.laptop.start(*typed, log=self.log)

    def run(self, command, *arguments, code=0):
        assert self.start(command, *arguments).wait(PATIENCE) == code, self.log.read_text()
        return self.log.read_text()
