"""Nearest neighbours from a PostgreSQL table with a pgvector column."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

from ranktrace._errors import InputError
from ranktrace_integrations._services import CallError, from_environment, needed, quoted

Distance = Literal["cosine", "dot", "euclidean"]
_OPERATORS = {"cosine": "<=>", "dot": "<#>", "euclidean": "<->"}
_CLASSES = {"cosine": "vector_cosine_ops", "dot": "vector_ip_ops", "euclidean": "vector_l2_ops"}
_MAX_EF_SEARCH = 1000
_STRAY_AT = re.compile(r"postgres(?:ql)?://[^@/]*[@/][^?]*@")


class PgVector:
    """`dsn_env` names the environment variable that holds the connection string. `table` may be `schema.table`.

    A higher score is better: the cosine, the inner product, or the negated Euclidean distance.
    """

    def __init__(
        self,
        dsn_env: str,
        table: str,
        *,
        id_column: str = "id",
        vector_column: str = "embedding",
        distance: Distance = "cosine",
        ef_search: int = 100,
        timeout: float = 30.0,
    ) -> None:
        if distance not in _OPERATORS:
            raise InputError(f"the distance {distance!r} is unknown. Use {', '.join(_OPERATORS)}.")
        self._psycopg = needed("psycopg", "pgvector")
        self._sql = sql = needed("psycopg.sql", "pgvector")
        self._dsn, self._distance, self._ef_search, self._timeout = (
            from_environment(dsn_env),
            distance,
            ef_search,
            timeout,
        )
        # libpq would take a part of the password for the host or the port, and quote it in its error.
        if _STRAY_AT.match(self._dsn):
            raise InputError(f"{dsn_env} is ambiguous. In a user's name or a password, write @ as %40 and / as %2F.")
        try:
            self._password = self._psycopg.conninfo.conninfo_to_dict(self._dsn).get("password")
        except self._psycopg.Error:
            raise InputError(f"{dsn_env} is no connection string. Write postgresql://USER@HOST/DATABASE.") from None
        self._names = {
            "table": sql.Identifier(*table.split(".", 1)),
            "id": sql.Identifier(id_column),
            "vector": sql.Identifier(vector_column),
            "operator": sql.SQL(_OPERATORS[distance]),
            "operators": sql.SQL(_CLASSES[distance]),
        }
        self._connection: Any = None
        with self._transaction(InputError):
            pass

    def close(self) -> None:
        self._connection.close()

    def exists(self) -> bool:
        with self._transaction(InputError) as cursor:
            name = self._names["table"].as_string(cursor)
            return cursor.execute("SELECT to_regclass(%s)", [name]).fetchone()[0] is not None

    def create(self, ids: Iterable[str], vectors: Sequence[Sequence[float]] | Any, *, hnsw: bool = False) -> None:
        """Make and fill the table, all or nothing. One that exists is never touched."""
        size = self._sql.Literal(len(vectors[0]))
        with self._transaction(InputError) as cursor:
            cursor.execute("SET LOCAL statement_timeout = 0")
            cursor.execute("CREATE EXTENSION IF NOT EXISTS vector")
            cursor.execute(
                self._statement("CREATE TABLE {table} ({id} text PRIMARY KEY, {vector} vector({size}))", size=size)
            )
            with cursor.copy(self._statement("COPY {table} FROM STDIN")) as copy:
                for id, vector in zip(ids, vectors, strict=True):
                    copy.write_row((id, _literal(vector)))
            if hnsw:
                cursor.execute(self._statement("CREATE INDEX ON {table} USING hnsw ({vector} {operators})"))
            cursor.execute(self._statement("ANALYZE {table}"))

    def search(self, vector: Iterable[float], k: int) -> list[tuple[str, float]]:
        # An HNSW scan gives at most ef_search rows, whatever the LIMIT. Past that setting's maximum, scan the table.
        settings = {
            "transaction_read_only": "on",
            "hnsw.ef_search": min(max(k, self._ef_search), _MAX_EF_SEARCH),
            **({"enable_indexscan": "off"} if k > _MAX_EF_SEARCH else {}),
        }
        select = self._statement(
            "SELECT {id}::text, {vector} {operator} {query} FROM {table} ORDER BY 2 LIMIT {k}",
            query=self._sql.Literal(_literal(vector)),
            k=self._sql.Literal(k),
        )
        with self._transaction(CallError) as cursor:
            calls = ", ".join(["set_config(%s, %s, true)"] * len(settings))
            cursor.execute(f"SELECT {calls}", [str(part) for pair in settings.items() for part in pair])
            rows = cursor.execute(select, prepare=False).fetchall()
        offset = 1.0 if self._distance == "cosine" else 0.0
        # A row with no vector has no distance, and the cosine of a zero vector is NaN.
        return [(id, offset - far) for id, far in rows if far is not None and far == far]

    def _statement(self, text: str, **more: Any) -> Any:
        return self._sql.SQL(text).format(**self._names, **more)

    @contextlib.contextmanager
    def _transaction(self, when_lost: type[Exception]) -> Iterator[Any]:
        try:
            if self._connection is None or self._connection.closed:
                self._connection = self._psycopg.connect(self._dsn, autocommit=True, connect_timeout=10)
                self._connection.execute(f"SET statement_timeout = {max(1, round(self._timeout * 1000))}")
            with self._connection.transaction(), self._connection.cursor() as cursor:
                yield cursor
        except self._psycopg.Error as error:
            said = quoted(error.diag.message_primary or error, self._dsn, self._password)
            if isinstance(error, self._psycopg.OperationalError):
                raise when_lost(f"PostgreSQL failed: {said}.") from None
            raise InputError(f"PostgreSQL refused: {said}. Check the table, its columns and the model.") from None


def _literal(vector: Iterable[float]) -> str:
    return f"[{','.join(repr(float(value)) for value in vector)}]"
