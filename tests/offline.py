"""Keeps a test and its child processes to loopback, and tells what they asked for."""

import functools
import json
import os
import re
import runpy
import subprocess
from pathlib import Path

HOOK = Path(__file__).parent / "guard/sitecustomize.py"
#: Runs a command in a network namespace that has only loopback.
NAMESPACE = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
#: Lists the addresses that native code asks for too. The file to write follows.
TRACE = ["strace", "-f", "--seccomp-bpf", "-qq", "-s0", "-etrace=connect,sendto,sendmmsg", "-Ao"]
ADDRESS = re.compile(r'port=htons\((\d+)\)[^"]*?(?:inet_addr\(|AF_INET6, )"([^"]+)"')


@functools.cache
def hook():
    """Installs the audit hook in this process, which can be done only once."""
    return runpy.run_path(str(HOOK))


@functools.cache
def available(*command):
    try:
        return subprocess.run([*command, "true"], capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


class Guard:
    """An audit hook in every Python process. Where the system has them, `run` adds a network
    namespace and `strace`, which block and record what native code does."""

    def __init__(self, folder, monkeypatch):
        self.folder, self.trace = folder, folder / "trace"
        self.traces = available(*TRACE, os.devnull)
        self.is_loopback = hook()["is_loopback"]
        monkeypatch.setenv("FEINT_GUARD", str(folder))
        monkeypatch.setenv("PYTHONPATH", str(HOOK.parent), prepend=os.pathsep)
        for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
            monkeypatch.delenv(name)  # a proxy on loopback would be a way out

    def run(self, *command, **settings):
        """Runs a command, with `settings` added to its environment."""
        around = NAMESPACE * available(*NAMESPACE) + [*TRACE, self.trace] * self.traces
        environment = {**os.environ, "OMP_NUM_THREADS": "1", **settings}
        return subprocess.run(
            [*around, *command], capture_output=True, text=True, env=environment, timeout=300
        )

    def records(self, kind):
        """Pairs of a process id and what it `started` as, was `allowed`, or was `blocked` from."""
        return [
            (int(file.stem), what)
            for file in self.folder.glob("*.jsonl")
            for found, what in map(json.loads, file.read_text().splitlines())
            if found == kind
        ]

    def traced(self):
        """The hosts and ports in the system calls of the commands that were run."""
        calls = self.trace.read_text() if self.trace.exists() else ""
        return {(host, int(port)) for port, host in ADDRESS.findall(calls)}

    def outside(self):
        """All that was asked for beyond loopback. A name server passes questions on, so counts."""
        native = [at for at in self.traced() if at[1] == 53 or not self.is_loopback(at[0])]
        return [what for _, what in self.records("blocked")] + native
