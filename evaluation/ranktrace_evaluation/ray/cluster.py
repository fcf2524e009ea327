"""A Ray cluster: joining it, sending it the project, running one job, and leaving it as it was found.

Messages are pickles, as Ray's own are.
"""

from __future__ import annotations

import contextlib
import json
import logging
import math
import os
import pickle
import signal
import socket
import sys
import tempfile
import threading
import time
import zipfile
from collections import Counter
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeVar
from urllib.parse import urlsplit

from ranktrace import __version__
from ranktrace.internal import InputError, require_extra, spool_folder
from ranktrace_collector import uncollected
from ranktrace_evaluation.datasets.files import open_text
from ranktrace_evaluation.ray.scheduling import CrashError, answers, cause_of
from ranktrace_evaluation.runner import provenance

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

MAX_BYTES = 100_000_000
MAX_FILES = 20_000
_LEFT_OUT = (".*", "*.env", "*.pem", "*.key", "*.duckdb*", "__pycache__/", "node_modules/")
_ENVIRONMENTS = ("pyvenv.cfg", "conda-meta")

_Rules = Sequence[tuple[Path, "GitIgnoreSpec"]]
"""Each with the folder that its patterns start from. The first to match a path decides."""


def pack(folder: Path, store: str | None, archive: Path) -> None:
    """Write the folder's files to a zip archive, without those of the store at `store`."""
    paths, sizes = [], Counter[str]()
    own = [(folder, _listed(folder / ".rayignore")), (folder, _patterns(_LEFT_OUT))]
    total = 0
    try:
        for path in _files(folder, own, (), store):
            paths.append(path)
            total += (size := path.stat().st_size)
            sizes[path.relative_to(folder).parts[0]] += size
            if total > MAX_BYTES or len(paths) > MAX_FILES:
                limit = f"{MAX_BYTES // 10**6} MB" if total > MAX_BYTES else f"{MAX_FILES:,} files"
                culprit = sizes.most_common(1)[0][0] if total > MAX_BYTES else path.relative_to(folder).parts[0]
                raise InputError(
                    f"--ray sends {folder} to each node, and it has over {limit}. List what the pipeline does not "
                    f"read, such as {culprit}, in a .rayignore file there; put large files where every node finds them."
                )
        with zipfile.ZipFile(archive, "w", strict_timestamps=False) as zipped:
            for path in paths:
                zipped.write(path, path.relative_to(folder))
    except OSError as error:
        raise InputError(
            f"--ray cannot send {error.filename}: {error.strerror}. List it in {folder / '.rayignore'}."
        ) from None


def _files(folder: Path, own: _Rules, gits: _Rules, store: str | None) -> Iterator[Path]:
    gits = [(folder, _listed(folder / ".gitignore")), *gits]
    for path in sorted(folder.iterdir()):
        if _ignored(path, [*own, *gits]) or (store and _of_store(path, store)):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not path.is_symlink() and not any((path / mark).exists() for mark in _ENVIRONMENTS):
            yield from _files(path, own, gits, store)


def _of_store(path: Path, store: str) -> bool:
    """A file's lock and owner's key are named after it. A folder, whose name ends in a separator, has only a spool."""
    return path in (Path(store), spool_folder(Path(store))) or str(path).startswith(f"{store}.")


def _ignored(path: Path, rules: _Rules) -> bool:
    slash = "/" if path.is_dir() else ""
    verdicts = (spec.check_file(path.relative_to(start).as_posix() + slash).include for start, spec in rules)
    return next((verdict for verdict in verdicts if verdict is not None), False)


def _patterns(lines: Sequence[str]) -> GitIgnoreSpec:
    # It comes with the `ray` extra, and every evaluation imports this module.
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines(lines)


def _listed(file: Path) -> GitIgnoreSpec:
    lines: list[str] = []
    if file.is_file():
        with open_text(file) as text:
            lines = text.read().splitlines()
    try:
        return _patterns(lines)
    except ValueError as error:
        raise InputError(f"{file} says what --ray leaves out, and cannot be read: {error}. Correct it.") from None


CPUS, GPUS, FORWARDED = "RANKTRACE_RAY_CPUS", "RANKTRACE_RAY_GPUS", "RANKTRACE_RAY_ENV"
_CONNECT_SECONDS = 5.0
_HTTP2_PREFACE, _SETTINGS_FRAME = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\x04"
_FORMS = "`local`, `auto`, or the HOST:PORT that `ray start --head` prints, usually port 6379"
T = TypeVar("T")
P = TypeVar("P", contravariant=True)
R = TypeVar("R", covariant=True)
_PER_WORKER = 8
"""Partitions, so that a slow one does not leave the other workers idle for long."""
_FREEING_SECONDS = 3.0
_UV = "RAY_ENABLE_UV_RUN_RUNTIME_ENV"


@dataclass(frozen=True)
class RaySettings:
    address: str
    cpus: float
    gpus: float
    """For each worker."""
    variables: Mapping[str, str] = field(repr=False)

    @classmethod
    def checked(cls, address: str) -> RaySettings:
        require_extra("ray", "ray", "pathspec")
        names = os.environ.get(FORWARDED, "").replace(",", " ").split()
        if not all(name in os.environ for name in names):
            # What is there may be a secret, so it is not repeated.
            raise InputError(f"{FORWARDED} lists a variable that is not set. Give only names, as in API_KEY,HF_TOKEN.")
        settings = cls(address, _amount(CPUS, 1), _amount(GPUS, 0), {name: os.environ[name] for name in names})
        if not settings.cpus:
            raise InputError(f"{CPUS} is 0. Give each worker some.")
        named = os.environ.get("RAY_ADDRESS") or address if address == "auto" else address
        if named not in ("local", "auto"):
            _check_address(named)
        return settings


def _amount(name: str, default: float) -> float:
    try:
        amount = float(os.environ.get(name) or default)
    except ValueError:
        amount = math.nan
    if not (0 <= amount < 1 or (amount > 0 and amount.is_integer())):
        raise InputError(f"{name} is {os.environ[name]!r}. Give a whole number, or a fraction below 1.")
    return amount


def _check_address(address: str) -> None:
    """Ray itself would try a wrong address for minutes."""
    if "://" in address:
        raise InputError(f"--ray takes {_FORMS}. It works through neither a ray:// nor a dashboard address.")
    try:
        parts = urlsplit(f"//{address}")
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port:
        raise InputError(f"--ray takes {_FORMS}; not {address!r}.")
    try:
        with socket.create_connection((host, port), _CONNECT_SECONDS) as connection:
            if os.environ.get("RAY_USE_TLS", "").lower() in ("1", "true"):
                return
            connection.sendall(_HTTP2_PREFACE)
            if connection.recv(4, socket.MSG_WAITALL)[3:] == _SETTINGS_FRAME:
                return
            cause = "something else answers there"
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", None) or str(error)
    raise InputError(f"there is no Ray cluster at {address}: {cause}. --ray takes {_FORMS}.")


class Task(Protocol[P, R]):
    def open(self, stack: contextlib.ExitStack, folder: Path) -> Callable[[P], R]:
        """Called once in each worker. `folder` is where the project's code is there."""


class ProjectLocation(NamedTuple):
    """Where a worker finds the project."""

    folder: Path
    """As the driver knows it."""
    working: Path | None
    """The driver's working folder, unless Ray has sent one."""
    within: Path | None
    """If it has: the project's place in it."""


@dataclass
class Cluster:
    size: int
    needs: Mapping[str, float]
    settings: RaySettings
    site: ProjectLocation
    workers: int = 0
    """The most that answered in any one job. A worker that Ray restarted is still one."""

    def __post_init__(self) -> None:
        self.machines: dict[int, Mapping[str, str]] = {}
        """Of the workers that have answered in the latest job."""

    @property
    def partitions(self) -> int:
        """How many a job should have at least."""
        return self.size * _PER_WORKER

    def split(self, items: Sequence[T], most: int) -> list[Sequence[T]]:
        step = max(1, min(most, math.ceil(len(items) / self.partitions)))
        return [items[start : start + step] for start in range(0, len(items), step)]

    def map(self, task: Task[P, R], partitions: Iterable[P]) -> Generator[R, None, None]:
        """Each partition's result, once and in order. Closing it ends the workers."""
        import ray

        # One at a time, so that what does not fit in memory is spilled by Ray.
        references = [ray.put(pickle.dumps(partition)) for partition in partitions]
        setup = ray.put(pickle.dumps((task, self.site, dict(self.settings.variables))))
        self.machines, waiting, due = {}, {}, 0
        with contextlib.closing(self._replies(setup, references)) as replies:
            for reply in replies:
                if reply["refusal"]:
                    raise InputError(reply["refusal"])
                self.machines[reply["worker"]] = dict(reply["machine"])
                self.workers = max(self.workers, len(self.machines))
                waiting[reply["number"]] = reply["result"]
                while due in waiting:
                    yield pickle.loads(waiting.pop(due))
                    due += 1

    def _replies(self, setup: Any, references: list[Any]) -> Generator[dict[str, Any], None, None]:
        import ray

        actor = ray.remote(_actor()).options(num_cpus=self.needs["CPU"], num_gpus=self.needs["GPU"])
        try:
            yield from answers(lambda: actor.remote(__version__, setup), self.size, references)
        except CrashError:
            raise InputError(
                f"a Ray worker keeps dying over the same searches. If memory runs out, raise {CPUS} to have fewer "
                "workers. With `evaluate --timeout`, a crash fails only its own query."
            ) from None
        except ray.exceptions.RayTaskError:
            raise
        except ray.exceptions.RayError as error:
            raise InputError(f"Ray could not finish: {cause_of(error)}. See its logs, and try again.") from None


def _actor() -> type:
    class Ranktrace:
        """Defined here so that it is sent whole, and can tell of a node that lacks this version of this package."""

        def __init__(self, version: str, setup: bytes) -> None:
            import importlib

            try:
                found = importlib.import_module("ranktrace._version").__version__
            except ImportError:
                found = None
            self.refusal = f"Ray's node {socket.gethostname()} has {f'ranktrace {found}' if found else 'no ranktrace'}"
            self.refusal += f'. Run there: pip install "ranktrace[ray]=={version}"'
            here = importlib.import_module("ranktrace_evaluation.ray.cluster") if found == version else None
            self.worker = here and here.RayActor(setup)

        def ready(self) -> None:
            pass

        def answer(self, partition: bytes) -> dict[str, Any]:
            return self.worker.answer(partition) if self.worker else {"refusal": self.refusal}

    return Ranktrace


class RayActor:
    """The task is set up at the first partition, so that a failure to load is an answer, and is not tried again."""

    def __init__(self, setup: bytes) -> None:
        self._task, self._site, variables = pickle.loads(setup)
        self._stack = contextlib.ExitStack()
        self._run: Callable[[Any], Any] | None = None
        self._refusal: str | None = None
        os.environ.update(variables)
        site = self._site
        if site.working is not None and site.working.is_dir():
            os.chdir(site.working)
        self._folder = site.folder if site.within is None else Path.cwd() / site.within

    def answer(self, partition: bytes) -> dict[str, Any]:
        if self._refusal is None:
            try:
                self._run = self._run or self._task.open(self._stack, self._folder)
                result = pickle.dumps(self._run(pickle.loads(partition)))
                return {"refusal": None, "result": result, "machine": provenance.machine()}
            except InputError as error:
                said = str(error).replace(str(self._folder), str(self._site.folder)).rstrip(".")
                self._refusal = f"on Ray's node {socket.gethostname()}: {said}."
                if self._site.within is not None:
                    self._refusal += (
                        f" A node gets no hidden or ignored files, and only the variables that {FORWARDED} lists."
                    )
        return {"refusal": self._refusal}


@contextlib.contextmanager
def connected(settings: RaySettings, folder: Path | None = None, store: str | None = None) -> Iterator[Cluster]:
    """`folder` holds the code that workers will load. The store at `store` is not sent with it."""
    with contextlib.ExitStack() as stack:
        archive = None
        if folder is not None and settings.address != "local" and not _joined() and not _job_has_folder():
            archive = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="ranktrace-")), "project.zip")
            pack(folder, store, archive)
        # Ray's core writes to the terminal.
        level = os.environ.get("RAY_BACKEND_LOG_LEVEL", "fatal")
        for name, value in {"RAY_USAGE_STATS_ENABLED": "0", "RAY_BACKEND_LOG_LEVEL": level}.items():
            stack.callback(_set_variable, name, os.environ.get(name))
            _set_variable(name, value)
        with uncollected():
            import ray

        if not ray.is_initialized():
            _initialise(stack, settings.address, archive)
        elif settings.address not in ("auto", ray.get_runtime_context().gcs_address):
            raise InputError("this process is connected to Ray already. Pass ray='auto' to use that connection.")
        here = Path.cwd()
        if archive is not None:
            site = ProjectLocation(folder or here, None, Path())
        elif "working_dir" in ray.get_runtime_context().runtime_env and (folder or here).is_relative_to(here):
            site = ProjectLocation(folder or here, None, (folder or here).relative_to(here))
        else:
            site = ProjectLocation(folder or here, here, None)
        needs = {"CPU": settings.cpus, "GPU": settings.gpus} if folder else {"CPU": settings.cpus, "GPU": 0.0}
        yield Cluster(_free_workers({name: amount for name, amount in needs.items() if amount}), needs, settings, site)


def _joined() -> bool:
    return "ray" in sys.modules and bool(sys.modules["ray"].is_initialized())


def _job_has_folder() -> bool:
    """`ray job submit --working-dir` has sent one, and Ray refuses a second."""
    job = json.loads(os.environ.get("RAY_JOB_CONFIG_JSON_ENV_VAR") or "{}")
    return "working_dir" in (job.get("runtime_env") or {})


def _initialise(stack: contextlib.ExitStack, address: str, archive: Path | None) -> None:
    """Start Ray or join it, until `stack` is closed."""
    import ray
    from ray._private import ray_constants

    options: dict[str, Any] = {"include_dashboard": False} if address == "local" else {}
    if archive is not None:
        options["runtime_env"] = {"working_dir": str(archive)}
    if threading.current_thread() is threading.main_thread() and (own := signal.getsignal(signal.SIGTERM)) is not None:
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


def _refusal(address: str, error: Exception) -> str:
    said = " ".join(str(error).split()).rstrip(".")
    if "Version mismatch" in said:
        return f"{said}. Install the same versions of Ray and Python here and on every node."
    if address == "local":
        return f"Ray could not be started: {cause_of(error)}."
    remedy = "" if "token" in said else " Run this on one of its nodes, or use --ray local."
    return f"cannot join the Ray cluster ({address}): {said}.{remedy}"


def _set_variable(name: str, value: str | None) -> None:
    if value is None:
        os.environ.pop(name, None)
    else:
        os.environ[name] = value


def _free_workers(needs: dict[str, float]) -> int:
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
