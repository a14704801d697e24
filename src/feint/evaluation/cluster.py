"""Starts Ray on this machine so that it contacts nothing but loopback, or joins a cluster.

Ray has no setting for this. Even with its dashboard and usage statistics off, it starts the
dashboard's process, which asks cloud metadata services where it runs. So parts of Ray are replaced
while it starts. If a later Ray lacks one of them, or wants a process that is not known here, the
start fails.
"""

from __future__ import annotations

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from feint.errors import FeintError, explained, extra

#: The processes that Ray may start. The raylet starts the workers and two agents.
_PROCESSES = {"gcs_server", "raylet", "log_monitor", "reaper"}
#: What those processes inherit.
_SETTINGS = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system, this makes loopback a node's address
    "RAY_USAGE_STATS_ENABLED": "0",
    "no_grpc_proxy": "localhost,127.0.0.1,::1",
}
#: Settings that are meant for another cluster, and name its servers or what it should download.
_WITHHELD = (
    "RAY_DASHBOARD_AGGREGATOR_AGENT_EVENTS_EXPORT_ADDR",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_REDIS_ADDRESS",
    "RAY_RUNTIME_ENV_HOOK",
    "TPU_DEVICE_PLUGIN_ADDR",
)
_QUIET = {"logging_level": logging.ERROR, "log_to_driver": False}


def _nothing(*_: Any, **__: Any) -> None:
    return None


#: What is replaced in `ray._private`.
_REPLACED = {
    "node.Node.start_api_server": _nothing,  # asks metadata services, and sends the usage report
    "node.Node.start_monitor": _nothing,  # the autoscaler
    "accelerators.tpu._get_tpu_metadata": _nothing,
    "ray_constants.ENABLE_RAY_CLUSTER": False,  # or it finds its address by a target to public DNS
    "ray_constants.RAY_ENABLE_UV_RUN_RUNTIME_ENV": False,  # or uv installs packages for each worker
}


def _provide_token(ray: Any) -> None:
    """Give Ray a token if it has none, or it would write one into the home folder.

    Ray remembers its token for the life of the process, so this one stays in the environment.
    """
    tokens = ray._raylet.AuthenticationTokenLoader.instance()
    if not tokens.has_token(ignore_auth_mode=True):
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        tokens.reset_cache()


@contextmanager
def loopback_only() -> Iterator[None]:
    """Any Ray node that is started in this block keeps to loopback for as long as it runs."""
    ray = extra("ray", "ray")

    def start_known(command: list[str], kind: str, *rest: Any, **named: Any) -> Any:
        if kind not in _PROCESSES:
            raise FeintError(f"{unknown} (it starts a process called {kind}); {fix}.")
        return start_any(command, kind, *rest, **named)

    unknown = f"Feint cannot keep Ray {ray.__version__} from contacting other machines"
    fix = 'run pip install "ray==2.61.*", or start a cluster yourself and give --ray'
    with ExitStack() as stack:
        with explained(unknown, fix):
            start_any = ray._private.services.start_ray_process
            for name, value in {**_REPLACED, "services.start_ray_process": start_known}.items():
                stack.enter_context(mock.patch(f"ray._private.{name}", value))
        with explained("Ray cannot read its token", "check RAY_AUTH_TOKEN_PATH"):
            _provide_token(ray)
        stack.enter_context(mock.patch.dict(os.environ, _SETTINGS))
        for name in _WITHHELD:
            os.environ.pop(name, None)
        yield


@contextmanager
def connected(count: int | None, address: str | None) -> Iterator[Any]:
    """`ray`, on the cluster at `address` or on a new one with `count` CPUs on this machine.

    If the caller has called `ray.init` already, that cluster is used and left running.
    """
    ray = extra("ray", "ray")
    if ray.is_initialized():
        yield ray
        return
    try:
        with explained(
            f"Ray could not start at {address or 'this machine'}", "check it with ray status"
        ):
            if address:
                # Ray would swap a loopback address for the one that has a target to public DNS.
                with mock.patch("ray._private.services.resolve_ip_for_localhost", str):
                    ray.init(address, **_QUIET)
            else:
                with loopback_only():
                    ray.init("local", num_cpus=count, include_dashboard=False, **_QUIET)
        yield ray
    finally:
        ray.shutdown()
