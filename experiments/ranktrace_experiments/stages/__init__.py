"""The parts that a sweep builds its pipelines from. Importing them loads no model and no client."""

import inspect

from ranktrace_experiments.stages import basic, factories, llm, local, remote
from ranktrace_experiments.stages.base import Stage

BY_TYPE: dict[str, type[Stage]] = {
    each.model_fields["type"].default: each
    for module in (local, factories, remote, llm, basic)
    for each in vars(module).values()
    if inspect.isclass(each) and issubclass(each, Stage) and not each.model_fields["type"].is_required()
}
"""Every stage that a config can name: each class in these modules that gives its `type` a value."""
STAGES = tuple(BY_TYPE.values())
