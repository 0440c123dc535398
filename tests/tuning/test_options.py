import pytest

from strop.errors import UsageError
from strop.tuning.options import make_options, parse_duration


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("2m", 120),
        ("1h", 3600),
        ("1h30m", 5400),
        ("0.5m", 30),
        ("250ms", 0.25),
        ("7", 7),
    ],
)
def test_durations(text, seconds):
    assert parse_duration(text, "it") == seconds


@pytest.mark.parametrize("text", ["", "soon", "-3s", "0", "2d", "nan", "inf", "1m30", None])
def test_a_bad_duration_is_refused(text):
    with pytest.raises(UsageError, match="length of time"):
        parse_duration(text, "it")


def test_trials_alone_lift_the_default_budget():
    assert make_options().budget == 120
    assert make_options(trials=5).budget is None
    assert make_options(trials=5, budget="1m").budget == 60


@pytest.mark.parametrize(
    "given",
    [{"trials": 0}, {"trials": 1.5}, {"seed": -1}, {"repeat": 0}, {"min_repeat_ms": float("nan")}],
)
def test_bad_numbers_are_refused(given):
    with pytest.raises(UsageError):
        make_options(**given)
