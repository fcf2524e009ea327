"""What capture needs to know of the process's configuration. `configure` replaces `settings` as a whole."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from ranktrace._lineage import Feedback, Trace
from ranktrace._redaction import Redactor

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider


@dataclass(frozen=True, slots=True)
class Settings:
    service: str = "unknown_service"
    submit: Callable[[Trace | Feedback], None] | None = None
    """Takes a redacted record without waiting. None while unconfigured or disabled: then nothing is recorded."""
    redactor: Redactor = field(default_factory=Redactor)
    sample_rate: float = 1.0
    keep_errors: bool = False
    keep_slower_than_ms: float | None = None
    labels: Mapping[str, str] = field(default_factory=dict)
    """`version`, `corpus`, `index` and `model`, where given."""
    tracer_provider: TracerProvider | None = None
    """The application's, if it is not the global one."""
    operator_spans: bool = True
    """Whether that provider gets a span for each operator, or only one for the search."""


settings = Settings()
intercept: Callable[[Settings], Settings] | None = None
"""While set, it decides what becomes of the settings that the application configures, and nothing is exported."""


def current_settings() -> Settings:
    return settings


def use_settings(new: Settings) -> None:
    global settings
    settings = intercept(new) if intercept else new


def intercept_settings(function: Callable[[Settings], Settings]) -> None:
    """Apply `function` to the settings in force, and to all later ones."""
    global intercept
    intercept = function
    use_settings(settings)
