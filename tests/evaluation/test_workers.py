"""Audits on Ray, each in a fresh process that can reach nothing but loopback."""

import importlib.util
import sys

import pytest

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs Ray")

START = """
import os, sys, pathlib, psutil, torch, feint, feint.data.shards
from small_models import Watched, digits, trained
torch.set_num_threads(1)
feint.data.shards._SHARD_INPUTS = 30
data = tuple(part[1000:1180] for part in digits())
home, here = pathlib.Path(sys.argv[1]), os.getpid()

def watch(x):
    if os.getpid() != here:
        (home / f"pid-{os.getpid()}").write_text(os.environ["HOME"])
        if len(x) == 30 and not x.requires_grad and not (home / "killed").exists():
            (home / "killed").touch()
            os.kill(os.getpid(), 9)

model, given = Watched(trained("mlp"), watch), dict(eps=0.1, skip=["tampering"])
alone = feint.audit(model, data, **given)
assert "ray" not in sys.modules

def check(result):
    assert torch.equal(result.robust, alone.robust) and result.cost.passes == alone.cost.passes
    assert all(torch.equal(result.examples[at], alone.examples[at]) for at in alone.examples)
    assert (home / "killed").exists() and len(list(home.glob("pid-*"))) >= 2
"""
LOCAL = """
listening = set()
def look(now):
    if now.done > 60:
        for process in psutil.Process().children(recursive=True) + [psutil.Process()]:
            try:
                ports = process.net_connections()
                listening.update(port.laddr.ip for port in ports if port.status == "LISTEN")
            except psutil.Error:
                pass
check(feint.audit(model, data, workers=2, out=home / "run", progress=look, **given))
assert listening and listening <= {"127.0.0.1", "::ffff:127.0.0.1", "::1"}, listening
assert feint.verify(home / "run", model, data)
"""
CLUSTER = """
from ray.cluster_utils import Cluster
from feint.evaluation.cluster import loopback_only
with loopback_only():
    cluster = Cluster(initialize_head=True, head_node_args=dict(include_dashboard=False))
    cluster.add_node()
try:
    assert cluster.address.startswith("127.0.0.1")
    check(feint.audit(model, data, ray=cluster.address, **given))
    # A stress test too. Only the data, which a worker lacks, shows that white is the object.
    x = torch.rand(70, 1, 12, 12)
    scenes, changes = (x, 255 * (x[:, 0] > 0.5)), ["noise", "rotate"]
    one, many = (
        feint.stress(lambda x: x - 0.5, scenes, change=changes, ray=address)
        for address in (None, cluster.address)
    )
    assert many.right.equal(one.right) and many.total.equal(one.total)
finally:
    cluster.shutdown()
"""
STALLED = """
import signal, threading, time
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts without it
stage = home / "run/.feint-partial"

def stall(x):
    if os.getpid() != here:
        feint.engine.journal.SAVE_SECONDS = 0
        if torch.equal(x, data[0][30:60]):
            stall.calls = 0
        if hasattr(stall, "calls") and x.requires_grad:
            stall.calls += 1
            while stall.calls == 12 and not (home / "stopped").exists():
                time.sleep(0.1)

def stop():
    while not (list(stage.glob("shards/[2-5]")) and (stage / "journal/1-0").exists()):
        time.sleep(0.1)
    os.kill(here, signal.SIGINT)

model.watch = stall
threading.Thread(target=stop, daemon=True).start()
assert feint.audit(model, data, workers=2, out=home / "run", **given).interrupted
(home / "stopped").touch()
again = feint.audit(model, data, out=home / "run", **given)
assert torch.equal(again.robust, alone.robust) and again.cost.passes == alone.cost.passes
assert list(again.examples) == list(alone.examples)
assert all(torch.equal(again.examples[at], alone.examples[at]) for at in alone.examples)
assert feint.verify(home / "run", model, data)
"""
SETTINGS = """
import os, select, socket, ray
from feint.evaluation.cluster import connected
with socket.create_server(("127.0.0.1", 0)) as redis:
    os.environ["RAY_REDIS_ADDRESS"] = named = "127.0.0.1:%d" % redis.getsockname()[1]
    for _ in range(2):
        with connected(1, None):
            seen = ray.get(ray.remote(lambda: dict(os.environ)).remote())
        assert seen["RAY_USAGE_STATS_ENABLED"] == "0" and "RAY_REDIS_ADDRESS" not in seen
    assert not select.select([redis], [], [], 0)[0] and os.environ["RAY_REDIS_ADDRESS"] == named
"""
#: Stands in for a Ray that has changed. Should it get past Feint, it finds nothing to start with.
CHANGED = """
import ray, pytest
from ray._private import node, services
from feint import FeintError
from feint.evaluation.cluster import connected
services.start_ray_process = lambda *_, **__: pytest.fail("a process was started")
{change}
with pytest.raises(FeintError, match="cannot keep Ray .*{named}"), connected(1, None):
    pass
"""


@pytest.fixture
def run(offline, tmp_path):
    """Runs a script with a home folder of its own, in which Ray must write nothing."""
    (home := tmp_path / "home").mkdir()

    def held():
        return {path: path.stat().st_mtime_ns for path in home.rglob("*")}

    def run(text):
        (script := tmp_path / "job.py").write_text(f"import sys; sys.path[:0] = {sys.path!r}{text}")
        caches = {name: str(tmp_path) for name in ("XDG_CACHE_HOME", "MPLCONFIGDIR")}
        before = held()
        done = offline.run(sys.executable, script, tmp_path, HOME=str(home), **caches)
        assert done.returncode == 0, done.stderr[-3000:]
        assert held() == before

    return run


@pytest.mark.parametrize("rest", [LOCAL, CLUSTER], ids=["local", "two nodes"])
def test_workers_keep_to_loopback_and_agree_even_if_one_is_killed(rest, run, offline, tmp_path):
    run(START + rest)
    guarded = dict(offline.records("started"))
    for worker in tmp_path.glob("pid-*"):
        assert "default_worker.py" in guarded[int(worker.name.removeprefix("pid-"))]
        assert worker.read_text() == str(tmp_path / "home")
    for program in ("dashboard/agent.py", "runtime_env/agent/main.py", "log_monitor.py"):
        assert any(program in command for command in guarded.values())
    assert not any("dashboard/dashboard.py" in command for command in guarded.values())
    assert not offline.outside() and bool(offline.traced()) == offline.traces


def test_work_behind_a_slow_shard_and_that_shards_journal_outlive_the_run(run):
    run(START + STALLED)


@pytest.mark.parametrize("token", [None, "", "a1b2"], ids=["no token", "empty token", "token"])
def test_ray_starts_twice_and_ignores_settings_for_another_cluster(token, run, tmp_path):
    (folder := tmp_path / "home/.ray").mkdir()
    (folder / "config.json").write_text('{"usage_stats": true}')
    if token is not None:
        (folder / "auth_token").write_text(token)
    run(SETTINGS)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ("del node.Node.start_api_server", "start_api_server"),
        ("node.Node.start_gcs_server = lambda _: services.start_ray_process([], 'new')", "new"),
    ],
    ids=["a part is gone", "a new process"],
)
def test_a_ray_that_has_changed_is_not_started(change, named, run):
    run(CHANGED.format(change=change, named=named))
