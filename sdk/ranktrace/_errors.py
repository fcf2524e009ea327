"""The errors that users are meant to see."""

from importlib.util import find_spec


class InputError(ValueError):
    """Bad usage or bad input. The message names the cause and the remedy; the command line exits with 2."""


class MissingExtraError(InputError, ModuleNotFoundError):
    pass


def require_extra(extra: str, *modules: str) -> None:
    """Refuse to go on unless these modules, which the extra installs, can be imported."""
    for module in modules:
        if find_spec(module.partition(".")[0]) is None or find_spec(module) is None:
            raise MissingExtraError(f'this needs {module}. Run: pip install "ranktrace[{extra}]"')
