"""The public Python: names, parameters, and the fields of what is returned."""

import dataclasses
import functools
import importlib
import inspect
import pkgutil
import sys
import types
import typing
from collections.abc import Iterator, Mapping, Sequence

import pyarrow as pa
from pydantic import BaseModel

from ranktrace.rules import Rule

PACKAGES = ("ranktrace", "ranktrace_evaluation", "ranktrace_replay", "ranktrace_experiments")
_MADE_BY_USERS = ("Redaction", "Middleware", "Code", "Traffic", "LanguageModel")
"""With rules and stages. Any other class is a result, whose constructor is private."""
_INTERNAL = ("internal", "clients")
_LONGEST_DEFAULT = 60


def modules():
    yield from PACKAGES
    for package in ("ranktrace", "ranktrace_integrations"):
        found = pkgutil.iter_modules(importlib.import_module(package).__path__)
        yield from (f"{package}.{each.name}" for each in found if each.name[0] != "_" and each.name not in _INTERNAL)


def _default(field):
    """A prompt's wording is not promised, and a stage has its own entry."""
    value = field.get_default(call_default_factory=True)
    return type(value).__name__ if isinstance(value, BaseModel) or len(repr(value)) > _LONGEST_DEFAULT else repr(value)


def parameters(function):
    for at, each in enumerate((p for p in inspect.signature(function).parameters.values() if p.name != "self"), 1):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield str(each.replace(annotation=each.empty))
        else:
            detail = "!" if each.default is each.empty else f"={each.default!r}"
            yield ("" if each.kind == each.KEYWORD_ONLY else f"{at}.") + each.name + detail


def _annotations(owner):
    """Those of a class or a function. One that only a type checker can resolve is left out."""
    owner = inspect.unwrap(owner)
    for source in reversed(getattr(owner, "__mro__", [owner])):
        for name, hint in inspect.get_annotations(source).items():
            try:
                yield (
                    name,
                    eval(hint, {"pa": pa, **vars(sys.modules[source.__module__])}) if type(hint) is str else hint,
                )
            except NameError:
                continue


def _choices(hint):
    if typing.get_origin(hint) is typing.Literal:
        return list(map(str, typing.get_args(hint)))
    return [choice for part in typing.get_args(hint) for choice in _choices(part)]


class Shapes:
    """Only exported classes go by their names. Any other is known by the path that leads to it."""

    def __init__(self):
        self.exports = {
            f"{module}.{name}": getattr(importlib.import_module(module), name)
            for module in modules()
            for name in importlib.import_module(module).__all__
        }
        self._names = {each: name for name, each in self.exports.items() if inspect.isclass(each)}

    def python(self):
        found = {}
        for name, each in self.exports.items():
            if inspect.isfunction(each):
                self._function(found, name, each)
            elif inspect.isclass(each) and issubclass(each, BaseException):
                found[name] = [each.__base__.__name__]
            elif inspect.isclass(each) and issubclass(each, BaseModel):
                self._settings(found, name, each)
            elif inspect.isclass(each):
                if made := each.__name__ in _MADE_BY_USERS or issubclass(each, Rule):
                    self._function(found, name, each)
                if not (made and dataclasses.is_dataclass(each)):
                    self._object(found, name, each, {})
            else:
                found[name] = []
        return found

    def _function(self, found, name, function):
        found[f"{name}()"] = list(parameters(function))
        for parameter, hint in _annotations(function):
            if parameter == "return":
                found[f"{name}()"].append(f"return<{self.type(found, f'{name}() result', hint)}>")
            elif typing.get_origin(hint) is not typing.ClassVar and (choices := _choices(hint)):
                found[f"{name}({parameter}) is one of"] = choices

    def _settings(self, found, name, stage):
        fields = stage.model_fields
        found[f"{name}()"] = [
            key + ("!" if field.is_required() else f"={_default(field)}") for key, field in fields.items()
        ]
        for key, field in fields.items():
            if key != "type" and (choices := _choices(field.annotation)):
                found[f"{name}({key}) is one of"] = choices

    def _object(self, found, path, kind, variables):
        hints = dict(_annotations(kind)) if not hasattr(kind, "model_fields") else {}
        hints |= {name: field.annotation for name, field in getattr(kind, "model_fields", {}).items()}
        # A dataclass that is not exported is promised as its JSON is: by its fields.
        plain = dataclasses.is_dataclass(kind) and kind not in self._names
        for name, member in () if plain else vars(kind).items():
            if name.startswith("_"):
                continue
            if isinstance(member, property | functools.cached_property):
                hints[name] = dict(_annotations(getattr(member, "fget", None) or member.func))["return"]
            elif inspect.isroutine(member):
                self._function(found, f"{path}.{name}", getattr(kind, name))
        found[path] = [
            f"{name}<{self.type(found, f'{path}.{name}', hint, variables)}>"
            for name, hint in hints.items()
            if not name.startswith("_")
        ]

    def type(self, found, path, hint, variables=types.MappingProxyType({})):
        """A type in a few words. The classes and choices within it are added to `found`."""
        hint = variables.get(hint, hint) if isinstance(hint, typing.TypeVar) else hint
        origin, parts = typing.get_origin(hint) or hint, typing.get_args(hint)
        if origin in (typing.Union, types.UnionType):
            return "|".join(dict.fromkeys(self.type(found, path, part, variables) for part in parts))
        if origin is typing.Literal:
            found.setdefault(f"{path} is one of", []).extend(_choices(hint))
            return type(parts[0]).__name__
        if not inspect.isclass(origin) or origin is typing.Any or origin.__name__.startswith("_"):
            return "None" if hint is None else "any"
        if origin in self._names:
            return self._names[origin]
        if origin.__module__.startswith("ranktrace"):
            self._object(found, path, origin, dict(zip(getattr(origin, "__parameters__", ()), parts, strict=False)))
            return "object"
        if parts and issubclass(origin, Mapping):
            return f"map({self.type(found, path, parts[1], variables)})"
        if parts and issubclass(origin, Sequence | Iterator):
            item = self.type(found, path, parts[0], variables)
            return f"yields({item})" if issubclass(origin, Iterator) else f"list({item})"
        return "None" if origin is types.NoneType else origin.__name__
