"""`plan`: read the project, watch a call if there is one, and write down what to decorate."""

from __future__ import annotations

import ast
import functools
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from ranktrace.internal import InputError
from ranktrace_cli.integrate import apply, classify, plan_file
from ranktrace_cli.integrate.apply import replace_all
from ranktrace_cli.integrate.behaviour import Behaviour, behaviours
from ranktrace_cli.integrate.classify import TRANSFORMS, Guess, Use, guess
from ranktrace_cli.integrate.plan_file import Plan, PlannedFunction, PlannedOperator
from ranktrace_cli.integrate.probe import Probe, watch
from ranktrace_cli.integrate.scan import BodyWalk, CallSite, Function, Module, Origins, Resolver, read_project
from ranktrace_cli.project import Project

_ROUNDS = 12
_NO_RANKING = (
    "What it returns is not a list of candidates. Give `candidates`, such as lambda result: result.hits, or the "
    "operators' function if the hits have no `id`; or name as the pipeline a function that returns the ranking."
)


_FRAMEWORKS = {"langchain": "LangChain", "llama_index": "LlamaIndex", "haystack": "Haystack", "dspy": "DSPy"}


def plan(project: Project, probe: Probe | None = None, *, force: bool = False) -> apply.Preview:
    path = project.path(plan_file.FILE)
    if apply.read_journal(project):
        raise InputError(
            f"a plan is already applied. Amend {plan_file.FILE} and apply it again, or revert first. To keep the "
            f"edits and plan more, delete {apply.JOURNAL}; they can then no longer be reverted."
        )
    if path.exists() and not force and plan_file.was_edited(path):
        raise InputError(f"{path} has been edited. See its edits with the `diff` phase, or replace it with --force.")
    modules, notes = read_project(project)
    if not modules:
        raise InputError(" ".join([f"{project.root} has no Python files to read. Name your code's folder.", *notes]))
    watched = None
    if probe:
        keys = frozenset(function.key for module in modules for function in module.functions.values())
        job = functools.partial(watch, probe, project.root, keys)
        if not (watched := behaviours(probe.in_fresh_process(job, project))):
            raise InputError(f"{probe.call} ran no function in {project.root}. Name one that runs a search there.")
    made = _plan(project, modules, Planner(project.root, modules, watched))
    replace_all({path: plan_file.to_text(made).encode()})
    return replace(apply.preview(project), notes=(*notes, *_advice(made, modules, probe)))


def _plan(project: Project, modules: Sequence[Module], planner: Planner) -> Plan:
    pipelines = planner.pipelines()
    operators = {step: planner.operator(step) for pipeline in pipelines for step in planner.steps(pipeline)}
    names = _names(pipelines, _pipeline_name) | _names(operators, classify.title)

    def entry(function: Function, guess: Guess) -> dict[str, Any]:
        return {
            "function": function.key,
            "name": names[function],
            "candidates": f"lambda result: result{guess.place}" if guess.place and not function.declared else None,
            "confidence": guess.confidence,
            "reason": guess.reason,
            "unresolved": guess.unresolved,
        }

    def required(function: Function, guess: Guess) -> bool:
        return guess.kind in ("filter", "rerank") and not function.declared and classify.guards_access(function)

    configured = any("ranktrace.configure" in module.called for module in modules)
    return Plan(
        version=1,
        service=None if configured else project.root.name or "search",
        pipelines=tuple(PlannedFunction(**entry(*each)) for each in pipelines.items()),
        operators=tuple(
            PlannedOperator.model_validate(entry(*each) | {"kind": each[1].kind, "required": required(*each)})
            for each in operators.items()
        ),
        files={function.module.file: function.module.digest for function in names},
    )


def _pipeline_name(function: Function) -> str:
    return classify.title(function) if function.name in ("__call__", "run") else function.name


def _names(functions: Iterable[Function], usual: Callable[[Function], str]) -> dict[Function, str]:
    """For each, the shortest name that no other has."""

    def choices(function: Function) -> tuple[str, ...]:
        if function.declared:
            return (function.declared[1],)
        module, title = function.module.dotted, classify.title(function)
        longer = f"{module.rpartition('.')[2]}.{title}", f"{module}.{function.qualname}"
        return usual(function), title, *(name.replace(".", "_") for name in longer)

    options = {function: choices(function) for function in functions}
    uses = Counter(name for names in options.values() for name in set(names))
    return {each: next((name for name in names if uses[name] == 1), names[-1]) for each, names in options.items()}


def _advice(made: Plan, modules: Sequence[Module], probe: Probe | None) -> Iterator[str]:
    imported = {name.partition(".")[0] for module in modules for name in module.imports.values()}
    for package, framework in _FRAMEWORKS.items():
        if any(name.startswith(package) for name in imported):
            yield f"The project uses {framework}. Its components are traced by that integration's `instrument()`."
    if not made.operators:
        yield "If the steps are written inline in one function, mark each with `ranktrace.step` by hand."
    if probe is None:
        yield "No code was run. With --call MODULE:CALLABLE --query TEXT, a real search shows what each function does."


class Planner:
    def __init__(self, root: Path, modules: Sequence[Module], watched: Mapping[str, Behaviour] | None) -> None:
        resolver = Resolver(root, modules)
        self._functions = {function.key: function for module in modules for function in module.functions.values()}
        self._flows = {function: BodyWalk(function, resolver).run() for function in self._functions.values()}
        self._watched = watched
        self._guesses: dict[Function, Guess | None] = {}
        self._steps: dict[Function, list[Function]] = {}
        self._uses = dict.fromkeys(self._flows, Use())
        self._settle()

    def pipelines(self) -> dict[Function, Guess]:
        """The innermost function that runs each largest set of operators: not the route or the script around it."""
        able = [function for function in self._flows if self._can_lead(function)]
        # A trace is of one query, so a function that takes a batch leads only if no other can.
        able = [f for f in able if f.declared or not ((seen := self._seen(f)) and seen.takes_batch)] or able
        declared = [function for function in able if function.declared]
        sets = {function: frozenset(self.steps(function)) for function in able}
        largest = [function for function in able if not any(sets[function] < other for other in sets.values())]
        chosen = declared + [
            function
            for function in largest
            if not any(sets[function] <= sets[other] for other in declared)
            and not any(sets.get(inner) == sets[function] for inner in self._below(function))
        ]
        operators = {step for function in chosen for step in sets[function]}
        # A retriever's own steps make no second pipeline.
        inside = {each for step in operators for each in self._below(step) if not each.declared}
        chosen = [function for function in chosen if function not in inside] or chosen
        return {function: self._as_pipeline(function) for function in chosen if function not in operators}

    def operator(self, function: Function) -> Guess:
        found = self._guesses[function]
        assert found is not None
        if self._seen(function) is None:
            found = replace(found, place=self._place(function, found))
            if self._watched is not None:
                return replace(found, confidence="low", reason=f"{found.reason}; it did not run when watched")
        return found

    def steps(self, function: Function) -> list[Function]:
        """The operators that it runs, looking through functions that only put operators together."""
        if function not in self._steps:
            self._steps[function] = []  # For a function that calls itself.
            seen = self._seen(function)
            self._steps[function] = [
                step
                for step in self._through(self._callees(function))
                if step is not function and (not seen or not self._seen(step) or step.key in seen.below)
            ]
        return self._steps[function]

    def _through(self, callees: Iterable[Function]) -> list[Function]:
        found = (step for callee in callees for step in ([callee] if self._is_operator(callee) else self.steps(callee)))
        return list(dict.fromkeys(found))

    def _settle(self) -> None:
        """What takes an operator's result may be an operator, whose result then goes on to others."""
        uses = self._uses
        self._guesses = {function: guess(function, use, self._seen(function)) for function, use in uses.items()}
        for _ in range(_ROUNDS):
            before = dict(uses)
            for function, flow in self._flows.items():
                if flow.returns and all(self._kind(origin) == "retrieve" for origin in flow.returns):
                    uses[function] = replace(uses[function], relays=True)
                for site in flow.sites:
                    self._note(site)
            if not (changed := [function for function in uses if uses[function] != before[function]]):
                break
            self._guesses |= {each: guess(each, uses[each], self._seen(each)) for each in changed}

    def _note(self, site: CallSite) -> None:
        uses, kind = self._uses, self._kind(site.callee)
        if site.discarded:
            return
        lists = {
            origins
            for name, origins in site.arguments
            if not classify.names_query(name) and self._are_candidates(origins)
        }
        if len(lists) > uses[site.callee].fed:
            uses[site.callee] = replace(uses[site.callee], fed=len(lists))
        for name, origins in site.arguments:
            for origin in origins:
                # Terms may be taken from a first search's hits, so a retriever's name counts for more than this.
                if classify.names_encoded_query(name) and (kind == "retrieve" or not classify.named_kinds(origin)):
                    uses[origin] = replace(uses[origin], encodes=True)
                if kind == "retrieve" and classify.names_query(name):
                    uses[origin] = replace(uses[origin], as_query=True)
                elif kind in TRANSFORMS and classify.names_list(name):
                    uses[origin] = replace(uses[origin], as_list=True)

    def _are_candidates(self, origins: Origins, depth: int = 4) -> bool:
        for function in origins:
            if found := self._guesses[function]:
                if found.gives_candidates:
                    return True
            elif depth and not classify.returns_no_list(function) and self._passes_on(function, depth - 1):
                return True
        return False

    def _passes_on(self, function: Function, depth: int) -> bool:
        converts = classify.takes_lists(function) and classify.only_converts(function)
        return converts or self._are_candidates(self._flows[function].returns, depth)

    def _seen(self, function: Function) -> Behaviour | None:
        return self._watched.get(function.key) if self._watched else None

    def _callees(self, function: Function) -> list[Function]:
        sites = [site for site in self._flows[function].sites if not site.discarded]
        if not (seen := self._seen(function)):
            return list(dict.fromkeys(site.callee for site in sites))
        # Of the branches that were not taken, only a fallback that is plainly an operator is worth planning.
        spare = (site.callee for site in sites if site.certain and self._is_named(site.callee))
        return list(dict.fromkeys([*(self._functions[key] for key in seen.callees), *spare]))

    def _is_named(self, function: Function) -> bool:
        return bool(function.declared) or self._kind(function) in classify.named_kinds(function)

    def _below(self, function: Function) -> list[Function]:
        found = [function]
        for each in found:
            found += [callee for callee in self._callees(each) if callee not in found]
        return found[1:]

    def _kind(self, function: Function) -> str | None:
        found = self._guesses[function]
        return found.kind if found else None

    def _is_operator(self, function: Function) -> bool:
        """A retriever with helpers of its own is one operator. A function that joins several is none."""
        if self._guesses[function] is None or function.declared:
            return self._guesses[function] is not None
        kind, inner = self._kind(function), self.steps(function)
        if self._is_named(function) and not self._seen(function):
            # Several classes that could serve one call, such as the backends of an index, are not several lanes.
            unsure = {site.callee for site in self._flows[function].sites if not site.certain}
            sure = self._through(each for each in self._callees(function) if each not in unsure)
            inner = inner if any(self._kind(step) == "fuse" for step in sure) else sure
        kinds = [self._kind(step) for step in inner]
        if kinds.count("retrieve") > 1 and ("fuse" in kinds or kind not in classify.named_kinds(function)):
            return False
        if kind in classify.named_kinds(function):
            # Such as `search_and_rerank`, which retrieves for itself.
            if "retrieve" in kinds and any(classify.named_kinds(step)[:1] == ["rerank"] for step in inner):
                return False
            return (
                kind in ("retrieve", "expand", "rewrite") or "retrieve" not in kinds or bool(self._uses[function].fed)
            )
        named = [step for step in inner if self._is_named(step)]
        if seen := self._seen(function):
            scorers = all((each := self._seen(step)) and each.by_position for step in inner)
            if (kind == "retrieve" and seen.lane and not named) or (kind == "rerank" and scorers):
                return True
        if len(inner) == 1 and not inner[0].declared and self._is_shared(inner[0]):
            return True
        return not named and sum(not step.name.startswith("_") for step in inner) < 2

    def _is_shared(self, step: Function) -> bool:
        """Whether a retriever that is named as such runs it too, as two lanes may run one index."""
        return any(
            self._kind(function) == "retrieve"
            and classify.named_kinds(function) == ["retrieve"]
            and [site.callee for site in flow.sites if self._kind(site.callee)] == [step]
            for function, flow in self._flows.items()
        )

    def _can_lead(self, function: Function) -> bool:
        if self._watched is not None and self._seen(function) is None:
            return False
        if function.declared:
            return function.declared[0] == "pipeline"
        seen = self._seen(function)
        asked = classify.takes_query(function) or classify.takes_request(function) or (seen and seen.takes_text)
        if classify.is_helper(function) or not asked:
            return False
        if self._kind(function) in classify.named_kinds(function) and self._is_operator(function):
            return False
        steps = self.steps(function)
        kinds = [self._kind(step) for step in steps]
        if self._watched is None and len(steps) == 1 and "retrieve" not in classify.named_kinds(steps[0]):
            # Any program has a `find` or a `query`. By itself, that makes no pipeline.
            return False
        return "retrieve" in kinds

    def _place(self, function: Function, found: Guess | None = None) -> str:
        """The field of the record that it returns which holds the list."""
        wrapped = self._flows[function].wrapped
        if found and not found.gives_candidates:
            return ""
        made = [place for place, origins in wrapped.items() if self._are_candidates(origins)]
        named = [place for place in wrapped if classify.names_place(place)]
        return next(iter([place for place in made if place in named] or made or named), "")

    def _as_pipeline(self, function: Function) -> Guess:
        steps, seen = self.steps(function), self._seen(function)
        if function.declared:
            return Guess(None, "high", "it is already decorated")
        reason = f"it is the innermost function that runs {'all ' if len(steps) > 1 else ''}its operators"
        generates = any(self._kind(step) == "generate" for step in steps)
        if seen and seen.returns != "stream" and not seen.empty:
            # An answer has the last list before it as its ranking.
            readable = seen.returned is not None or generates or (seen.replies and not seen.blind)
            return Guess(None, "high", f"{reason}; it was watched", None if readable else _NO_RANKING, seen.place)
        place = "" if generates else self._place(function)
        response = any(
            isinstance(node, ast.Call) and function.module.full_name(node).endswith(("Response", "jsonify"))
            for node in function.returned
        )
        listed = self._are_candidates(self._flows[function].returns) and not classify.returns_no_list(function)
        readable = generates or bool(place) or (listed and not response)
        return Guess(None, "medium", reason, None if readable else _NO_RANKING, place)
