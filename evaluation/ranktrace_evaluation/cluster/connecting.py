"""Starting or joining a cluster, and leaving it as it was found."""

from __future__ import annotations

import contextlib
import json
import logging
import os
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ranktrace._errors import InputError
from ranktrace_evaluation.cluster.mapping import Cluster, Site, gist
from ranktrace_evaluation.cluster.settings import CPUS, GPUS, Settings

_FREEING_SECONDS = 3.0
_UV = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"


@contextlib.contextmanager
def connected(settings: Settings, folder: Path | None = None, store: str | None = None) -> Iterator[Cluster]:
    """`folder` holds the code that workers will load. The store at `store` is not sent with it."""
    with contextlib.ExitStack() as stack:
        archive = None
        if folder is not None and settings.address != "local" and not _joined() and not _job_has_folder():
            from ranktrace_evaluation.cluster.shipping import pack

            archive = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ranktrace-")), "project.zip")
            pack(folder, store, archive)
        # At any lower level, Ray's core reports an error in every job, about arguments that Ray Data itself passes.
        level = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
        for name, value in {"RAY_USAGE_STATS_ENABLED": "0", "RAY_BACKEND_LOG_LEVEL": level}.items():
            stack.callback(_set, name, os.environ.get(name))
            _set(name, value)
        import ray
        import ray.data

        stack.enter_context(_hushed("ray.data"))
        if not ray.is_initialized():
            stack.enter_context(_initialised(settings.address, archive))
        elif settings.address not in ("auto", ray.get_runtime_context().gcs_address):
            raise InputError("this process is connected to Ray already. Pass ray='auto' to use that connection.")
        here = Path.cwd()
        if archive is not None:
            site = Site(folder or here, None, Path())
        elif "working_dir" in ray.get_runtime_context().runtime_env and (folder or here).is_relative_to(here):
            site = Site(folder or here, None, (folder or here).relative_to(here))
        else:
            site = Site(folder or here, here, None)
        needs = {"CPU": settings.cpus, "GPU": settings.gpus} if folder else {"CPU": settings.cpus, "GPU": 0.0}
        yield Cluster(_room({name: amount for name, amount in needs.items() if amount}), needs, settings, site)


def _joined() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _job_has_folder() -> bool:
    """`ray job submit --working-dir` has sent one, and Ray refuses a second."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    return "working_dir" in (job.get("runtime_env") or {})


@contextlib.contextmanager
def _initialised(address: str, archive: Path | None) -> Iterator[None]:
    import ray
    from ray._private import ray_constants

    options: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
    if archive is not None:
        options["runtime_env"] = {"working_dir": str(archive)}
    with contextlib.ExitStack() as stack:
        if (
            threading.current_thread() is threading.main_thread()
            and (own := signal.getsignal(signal.SIGTERM)) is not None
        ):
            stack.callback(signal.signal, signal.SIGTERM, own)
        # Under `uv run`, Ray would send the whole working folder, with its secrets and the store, and start workers
        # through uv. It reads the variable that turns this off only on import, which may be past.
        stack.callback(setattr, ray_constants, _UV, getattr(ray_constants, _UV, False))
        setattr(ray_constants, _UV, False)
        stack.callback(ray.shutdown, wait_for_processes=True)
        try:
            ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **options)
        except (ConnectionError, RuntimeError, TimeoutError, ValueError, ray.exceptions.RayError) as error:
            raise InputError(_refusal(address, error)) from None
        yield


def _refusal(address: str, error: Exception) -> str:
    said = " ".join(str(error).split()).rstrip(".")
    if "Version mismatch" in said:
        return f"{said}. Install the same versions of Ray and Python here and on every node."
    if address == "local":
        return f"Ray could not be started: {gist(error)}."
    remedy = "" if "token" in said else " Run this on one of its nodes, or use --ray local."
    return f"cannot join the Ray cluster ({address}): {said}.{remedy}"


def _set(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


@contextlib.contextmanager
def _hushed(name: str) -> Iterator[None]:
    """Off the terminal. Ray's own log files keep everything."""
    handlers = [each for each in logging.getLogger(name).handlers if each.name == "console"]
    with contextlib.ExitStack() as stack:
        for handler in handlers:
            stack.callback(handler.setLevel, handler.level)
            handler.setLevel(logging.CRITICAL)
        yield


def _room(needs: dict[str, float]) -> int:
    """How many workers fit. A job that has just ended takes a moment to free what it had."""
    import ray

    def fitting(resources: dict[str, float]) -> int:
        return min(int(resources.get(name, 0) / amount + 1e-6) for name, amount in needs.items())

    most = sum(fitting(node["Resources"]) for node in ray.nodes() if node["Alive"])
    deadline = time.monotonic() + _FREEING_SECONDS
    while (free := fitting(ray.available_resources())) < most and time.monotonic() < deadline:
        time.sleep(0.1)
    if not min(most, free):
        wanted = " and ".join(f"{amount:g} {name}" for name, amount in needs.items())
        remedy = "Wait for its other jobs" if most else f"Add a node, or lower {CPUS} or {GPUS}"
        raise InputError(f"no node of the Ray cluster has {wanted} free for a worker. {remedy}.")
    return min(most, free)
