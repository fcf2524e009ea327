"""The callable under evaluation: how it is called, and how a live replay finds it again."""

from __future__ import annotations

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from types import CodeType
from typing import Any

from ranktrace.internal import InputError, Interceptor, Session, Trace, name_of, signature_of
from ranktrace_evaluation import fingerprint
from ranktrace_evaluation.callables import CallableRef
from ranktrace_evaluation.chunks import ChunkNames
from ranktrace_evaluation.datasets import ColumnNames, Query, Source, read_queries
from ranktrace_evaluation.files import digest
from ranktrace_evaluation.identifiers import stored_query_id
from ranktrace_evaluation.run_notes import evaluated_as, names_callable, read_note, save_note
from ranktrace_evaluation.runs import Run, read_manifest

_OFFERED = ("k", "filters", "query_id")
_Parameter = inspect.Parameter
_TEXT_ONLY = inspect.Signature([_Parameter("query", _Parameter.POSITIONAL_ONLY)])


@dataclass(frozen=True)
class Target:
    function: Callable[..., Any]
    name: str
    signature: inspect.Signature
    k: int | None = None
    """What is passed as `k`. None leaves the callable its own default."""
    spec: str | None = None
    folder: Path | None = None
    """The working folder that `spec` was given in, and that its relative paths assume."""

    @classmethod
    def load(
        cls, target: str | Callable[..., Any], *, k: int | None = None, depth: int = 10, folder: Path | None = None
    ) -> Target:
        """`depth` stands in for `k` only where the callable has no default for it."""
        spec = None
        if isinstance(target, str):
            spec, folder = target, folder or Path.cwd()
            with _within(folder):
                function = CallableRef.parse(spec).resolve(folder)
        elif callable(target):
            function = target
        else:
            raise InputError(f"a {type(target).__name__} cannot be evaluated. Give a callable, or 'MODULE:CALLABLE'.")
        try:
            signature = signature_of(function)
        except (TypeError, ValueError):
            signature = _TEXT_ONLY
        if k is None and "k" in signature.parameters and signature.parameters["k"].default is _Parameter.empty:
            k = depth
        loaded = cls(function, target_name(target), signature, k, spec, folder)
        if k is not None and not loaded.accepts_k:
            raise InputError(f"--k was given, but {loaded.name}{signature} takes no `k`. Add one, or leave out --k.")
        args, kwargs = loaded.arguments(Query("", ""))
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise InputError(
                f"{loaded.name}{signature} cannot be called with a query: {error}. It gets the query's text, and `k`, "
                "`filters` or `query_id` if it names them; give other parameters defaults, or wrap it in a function. "
                "To pass on a column of the queries, such as the user, take `filters` and add --column filters=NAME."
            ) from None
        return loaded

    def takes(self, name: str) -> bool:
        return name in self.signature.parameters

    @property
    def accepts_k(self) -> bool:
        return self.takes("k") or any(p.kind is _Parameter.VAR_KEYWORD for p in self.signature.parameters.values())

    def arguments(self, query: Query) -> tuple[tuple[Any, ...], dict[str, Any]]:
        parameters = self.signature.parameters
        named: dict[str, Any] = {} if self.k is None else {"k": self.k}
        if self.takes("query_id"):
            named["query_id"] = query.id
        if self.takes("filters") and (query.filters or parameters["filters"].default is _Parameter.empty):
            # A callable that edits its filters must not change the next replay's.
            named["filters"] = copy.deepcopy(dict(query.filters))
        text = next((p for p in parameters.values() if p.name not in _OFFERED), None)
        if text is None and self.takes("query_id"):
            return (), named
        leads = text is None or text is next(iter(parameters.values()))
        if text is None or (leads and text.kind not in (_Parameter.KEYWORD_ONLY, _Parameter.VAR_KEYWORD)):
            return (query.text,), named
        return (), {"query" if text.kind is _Parameter.VAR_KEYWORD else text.name: query.text, **named}

    def record(
        self,
        session: Session,
        query: Query,
        *,
        run: str | None = None,
        interceptor: Interceptor | None = None,
        candidates: list[tuple[str, Any]] | None = None,
        namer: ChunkNames | None = None,
    ) -> Trace:
        """The working folder belongs to the process: to record from several threads, use `settled`."""
        args, kwargs = self.arguments(query)
        query_id = stored_query_id(query.id)
        with _within(self.folder):
            trace = session.record(
                self.function,
                args,
                kwargs,
                query=query.text,
                run=run,
                query_id=query_id,
                interceptor=interceptor,
                candidates=candidates,
                namer=namer,
            )
        fingerprint.sync()
        return trace

    @contextlib.contextmanager
    def settled(self) -> Iterator[Target]:
        """Enter its folder once, and give a target that leaves the working folder alone."""
        with _within(self.folder):
            yield replace(self, folder=None)


def target_name(target: str | Callable[..., Any]) -> str:
    return CallableRef.parse(target).name if isinstance(target, str) else name_of(target)


def _within(folder: Path | None) -> contextlib.AbstractContextManager[None]:
    return contextlib.nullcontext() if folder is None or folder == Path.cwd() else contextlib.chdir(folder)


_in_process: dict[str, tuple[Target | None, Mapping[str, Query] | None]] = {}
"""By run: its target if this process has loaded it, and its queries unless they are in a file."""


@dataclass(frozen=True)
class Profile:
    """What a loaded target is like. Unlike the target, it can be sent to another process."""

    name: str
    k: int | None
    takes_filters: bool
    spec: str | None
    folder: Path | None
    code_hash: str
    """Of the function itself, which in a notebook has no file."""

    @classmethod
    def of(cls, target: Target) -> Profile:
        code = compiled(getattr(inspect.unwrap(target.function), "__code__", None))
        return cls(target.name, target.k, target.takes("filters"), target.spec, target.folder, digest(code))


def compiled(value: object) -> object:
    if isinstance(value, CodeType):
        return [value.co_code, value.co_names, *map(compiled, value.co_consts)]
    return sorted(map(repr, value)) if isinstance(value, frozenset) else repr(value)


def remember(
    run: str,
    profile: Profile,
    target: Target | None,
    queries: Iterable[Query],
    files: Mapping[str, Path],
    columns: ColumnNames | None = None,
) -> None:
    """`files` are the dataset's. Raises OSError if the note cannot be written; this process still knows the run."""
    queries_file = files.get("queries")
    _in_process[run] = target, None if queries_file else _by_id(queries)
    note = {
        "spec": profile.spec,
        "folder": profile.folder and str(profile.folder),
        "k": profile.k,
        **({"columns": dict(columns)} if columns else {}),
        **{part: str(files[part].resolve()) for part in ("queries", "corpus") if part in files},
    }
    save_note(run, note)


@dataclass(frozen=True)
class Reference:
    """A target that need not have been loaded, since it may be meant for another machine."""

    given: str | Callable[..., Any]
    folder: Path
    k: int | None = None
    """Passed if it takes one."""
    loaded: Target | None = None

    @property
    def name(self) -> str:
        return target_name(self.given)

    def load(self) -> Target:
        if self.loaded is not None:
            return self.loaded
        target = Target.load(self.given, folder=self.folder if isinstance(self.given, str) else None)
        return replace(target, k=self.k) if self.k is not None and target.accepts_k else target


def live_setup(
    run: Run,
    *,
    callable: str | Callable[..., Any] | None = None,
    queries: Source | None = None,
    columns: ColumnNames | None = None,
) -> tuple[Reference, Mapping[str, Query]]:
    """The target to run again, and the raw queries by stored id: those named here, else those given to `evaluate`.

    A query whose text can no longer be found, or has been edited since, is left out.
    """
    manifest, note = read_manifest(run.manifest), read_note(run)
    target, known = _in_process.get(evaluated_as(run), (None, None))
    columns = columns or note.get("columns")
    raw: Mapping[str, Query]
    if queries is not None:
        raw = _by_id(read_queries(queries, columns=columns))
    else:
        raw = known or _unedited(run, note.get("queries"), columns)
    if callable is not None:
        reference = Reference(callable, Path.cwd(), manifest.k)
    elif target is not None:
        reference = Reference(target.spec or target.function, target.folder or Path.cwd(), target.k, target)
    elif names_callable(note):
        reference = Reference(note["spec"], Path(note["folder"]), note["k"])
    else:
        raise InputError(
            f"there is no callable on record for run {run.name!r} on this machine, and a store is never trusted to "
            "name code. Name the pipeline with --callable MODULE:CALLABLE."
        )
    return reference, {query.id: raw[query.id] for query in run.queries if query.id in raw}


def _by_id(queries: Iterable[Query]) -> dict[str, Query]:
    return {stored_query_id(query.id): query for query in queries}


def _unedited(run: Run, file: str | None, columns: ColumnNames | None) -> dict[str, Query]:
    try:
        found = _by_id(read_queries(file, columns=columns)) if file else {}
    except InputError:
        return {}
    for query in run.queries:
        if query.id in found and query.trace and query.trace.query_intact and query.trace.query != found[query.id].text:
            del found[query.id]
    return found
