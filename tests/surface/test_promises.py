import pytest

from tests.surface import promises, python
from tests.surface.gathering import surface


@pytest.fixture(scope="module")
def actual():
    return surface()


def test_nothing_that_was_promised_is_gone_or_changed(actual):
    assert list(promises.broken(promises.load(), actual)) == []


def test_nothing_is_public_by_accident(actual):
    found = list(promises.unlisted(promises.load(), actual))
    assert found == [], "make these private; or, to list them, run: python -m tests.surface"


@pytest.mark.parametrize(
    ("now", "breaks"),
    [
        (lambda run, k=10, *, db=None, more=1: 0, False),
        (lambda run="last", k=10, *, db=None: 0, False),
        (lambda run, k=10, db=None: 0, False),
        (lambda run, k=10: 0, True),
        (lambda name, k=10, *, db=None: 0, True),
        (lambda run, k=20, *, db=None: 0, True),
        (lambda run, k, *, db=None: 0, True),
        (lambda run, *, k=10, db=None: 0, True),
        (lambda run, more=1, k=10, *, db=None: 0, True),
        (lambda run, k=10, *, more, db=None: 0, True),
    ],
)
def test_a_change_is_told_as_a_break_or_as_an_addition(now, breaks):
    old, new = ({"python": {"f()": list(python.parameters(f))}} for f in (lambda run, k=10, *, db=None: 0, now))
    assert any(promises.broken(old, new)) is breaks
    assert breaks or any(promises.unlisted(old, new))
    assert list(promises.broken(old, {})) == ["f() is gone"]
