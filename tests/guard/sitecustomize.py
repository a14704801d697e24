"""Records and blocks Python's connections and name look-ups, other than those of loopback.

Python imports this as it starts if the folder is on `PYTHONPATH`, and so does every child process.
It acts while `FEINT_GUARD` names a folder, where each process writes a file of JSON lines.
"""

import ipaddress
import json
import os
import socket
import sys

#: The audit events, and where among their arguments the host or the address stands.
EVENTS = {
    "socket.connect": 1,
    "socket.sendto": 1,
    "socket.sendmsg": 1,
    "socket.getaddrinfo": 0,
    "socket.gethostbyname": 0,
    "socket.gethostbyaddr": 0,
    "socket.getnameinfo": 0,
}


def record(kind, what):
    with open(f"{os.environ['FEINT_GUARD']}/{os.getpid()}.jsonl", "a") as file:  # noqa: PTH123
        file.write(json.dumps([kind, what]) + "\n")


def is_loopback(host):
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return host == "localhost"
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def check(event, arguments):
    if event not in EVENTS or "FEINT_GUARD" not in os.environ:
        return
    target = arguments[EVENTS[event]]
    if target is None or (EVENTS[event] and not isinstance(target, tuple)):
        return  # no address, or the path of a Unix socket
    host = target[0] if isinstance(target, tuple) else target
    host = host.decode() if isinstance(host, bytes) else str(host)
    record("allowed" if is_loopback(host) else "blocked", f"{event} {host}")
    if not is_loopback(host):
        raise PermissionError(f"The tests may not contact {host}.")


def checked_first(name):
    """These methods look a name up before they raise their audit event."""
    method = getattr(socket.socket, name)

    def checked(self, *arguments):
        check("socket.connect", (self, arguments[-1]))
        return method(self, *arguments)

    setattr(socket.socket, name, checked)


sys.addaudithook(check)
for name in ("connect", "connect_ex", "sendto"):
    checked_first(name)
if "FEINT_GUARD" in os.environ:
    record("started", " ".join(sys.orig_argv))
