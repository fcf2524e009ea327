"""A command's `--help` as plain text: Rich takes longer to import than the rest takes to run."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from typer.core import TyperCommand, TyperGroup


class Command(TyperCommand):
    """Lists options under their `rich_help_panel`, and shows no Python types."""

    def collect_usage_pieces(self, ctx: Any) -> list[str]:
        return [*(_spelling(each) for each in self.params if each.param_type_name == "argument"), "[OPTIONS]"]

    def format_options(self, ctx: Any, formatter: Any) -> None:
        for heading, rows in sections(self.get_params(ctx)).items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)


class Group(TyperGroup):
    """Gives each command's first sentence whole."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, each.get_short_help_str(1000)) for name, each in self.commands.items()])


def sections(parameters: Iterable[Any]) -> dict[str, list[tuple[str, str]]]:
    """Under each heading, how each parameter is written and what it means."""
    found: dict[str, list[tuple[str, str]]] = {"Arguments": [], "Options": []}
    for each in parameters:
        usual = "Arguments" if each.param_type_name == "argument" else "Options"
        found.setdefault(getattr(each, "rich_help_panel", None) or usual, []).append(_row(each))
    return found


def _spelling(parameter: Any) -> str:
    value: str = parameter.metavar or parameter.name.upper()
    if parameter.param_type_name == "argument":
        return value if parameter.required or value.startswith("[") else f"[{value}]"
    return ", ".join(sorted(parameter.opts, key=len)) + ("" if parameter.is_flag else f" {value}")


def _row(parameter: Any) -> tuple[str, str]:
    default = parameter.show_default if isinstance(parameter.show_default, str) else parameter.default
    if parameter.required:
        note = " Required." if parameter.param_type_name == "option" else ""
    else:
        note = f" [default: {default}]" if default and parameter.show_default else ""
    return _spelling(parameter), f"{parameter.help or ''}{note}"
