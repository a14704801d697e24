"""The guard works, and an audit of local files asks for no connection.

Nothing here aims beyond loopback: the guard is shown audit events that no call stands behind.
"""

import socket
import sys

import numpy as np
import pytest
import torch
from offline import Guard
from small_models import digits, trained

NAME, ADDRESS = "nowhere.invalid", "192.0.2.1"  # both are reserved for examples
NATIVE = """
import ctypes, socket, struct
with socket.create_server(("127.0.0.1", 0)) as server, socket.socket() as client:
    print(port := server.getsockname()[1])
    address = struct.pack("=H", socket.AF_INET) + struct.pack("!H4B8x", port, 127, 0, 0, 1)
    assert ctypes.CDLL(None).connect(client.fileno(), address, len(address)) == 0
"""


@pytest.fixture
def guard(tmp_path, monkeypatch):
    """Unlike `offline`, it lets a test pass after something was blocked."""
    return Guard(tmp_path, monkeypatch)


@pytest.mark.parametrize(
    "event",
    [
        ("socket.connect", None, (ADDRESS, 80)),
        ("socket.connect", None, (f"::ffff:{ADDRESS}", 80, 0, 0)),
        ("socket.sendto", None, (ADDRESS, 53)),
        ("socket.sendmsg", None, (ADDRESS, 53)),
        ("socket.getaddrinfo", NAME.encode(), 80, 0, 0, 0),
        ("socket.gethostbyname", NAME),
        ("socket.gethostbyaddr", ADDRESS),
        ("socket.getnameinfo", (ADDRESS, 80)),
    ],
    ids=lambda event: event[0],
)
def test_the_guard_blocks_and_records(guard, event):
    with pytest.raises(PermissionError):
        sys.audit(*event)
    (found,) = guard.outside()
    assert found.startswith(event[0]) and found.endswith((NAME, ADDRESS))


def test_the_guard_reaches_a_child_of_a_child(guard):
    inner = [sys.executable, "-c", f"import sys; sys.audit('socket.gethostbyname', {NAME!r})"]
    done = guard.run(sys.executable, "-c", f"import subprocess; subprocess.run({inner})")
    assert "PermissionError" in done.stderr and len(guard.records("started")) == 2
    assert guard.outside() == [f"socket.gethostbyname {NAME}"]


def test_the_guard_sees_a_real_connection_and_lets_loopback_through(offline):
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).close()
    seen = {what for _, what in offline.records("allowed")}
    assert seen == {"socket.getaddrinfo 127.0.0.1", "socket.connect 127.0.0.1"}


def test_the_guard_sees_native_code(offline):
    if not offline.traces:
        pytest.skip("needs strace")
    done = offline.run(sys.executable, "-c", NATIVE)
    assert offline.traced() == {("127.0.0.1", int(done.stdout))} and not offline.records("allowed")


@pytest.mark.parametrize("file", ["model.pt2", "model.onnx"])
def test_an_audit_of_local_files_asks_for_no_connection(file, offline, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    x, y = (part[1000:1020] for part in digits())
    np.savez("test.npz", x=x, y=y)
    batch = ({0: torch.export.Dim("batch")},)
    program = torch.export.export(trained("mlp"), (x,), dynamic_shapes=batch)
    if file == "model.onnx":
        pytest.importorskip("onnxruntime")
        torch.onnx.export(program, (x,), file, dynamo=True)
    else:
        torch.export.save(program, file)
    command = f"audit {file} test.npz --trust --eps 0.1 --effort quick --out run".split()
    done = offline.run(sys.executable, "-c", "from feint.cli import main; main()", *command)
    assert (tmp_path / "run/report.html").exists(), done.stderr
    assert offline.records("started") and not offline.records("allowed") and not offline.traced()


def test_feint_turns_off_the_telemetry_of_onnx_runtime(offline, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    script = "import feint, os; print(os.environ['ORT_DISABLE_TELEMETRY'])"
    assert offline.run(sys.executable, "-c", script).stdout == "1\n"
