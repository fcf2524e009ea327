"""Times on the command line mean what they do in a dataset."""

import time
from datetime import UTC, datetime, timedelta

import pytest

from ranktrace_cli import units
from ranktrace_evaluation import InputError
from ranktrace_evaluation.datasets import parse_time

NINE = datetime(2024, 3, 1, 9, tzinfo=UTC)


@pytest.fixture(autouse=True)
def far_from_greenwich(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "JST-9")
        time.tzset()
        yield
    time.tzset()


def since(text):
    return units.moment(text, "--since")


@pytest.mark.parametrize("text", ["2024-03-01T09:00", "2024-03-01T09:00Z", "2024-03-01 10:00+01:00", "1709283600"])
def test_a_time_is_utc_unless_it_says_otherwise(text):
    assert since(text) == parse_time(text) == NINE


def test_a_printed_time_can_be_given_back():
    assert since(units.local_time(int(NINE.timestamp()) * 10**9)) == NINE


def test_an_age_needs_its_unit():
    assert abs(datetime.now(UTC) - since("3600s") - timedelta(hours=1)) < timedelta(minutes=1)
    with pytest.raises(InputError, match="--since"):
        since("3600")
