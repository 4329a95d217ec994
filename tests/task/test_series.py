"""`task=series`: windows, gaps, and forecasts."""

from pathlib import Path

import numpy as np
import pandas
import pytest
from helpers import data_for
from hypothesis import given, strategies

import undrift
from conf.compose import compose
from conf.errors import BadInputError
from task.data.examples import Examples
from task.data.windows import windows_of

SERIES = ("task=series", "task.label=load", "task.time=date", "task.window=4", "task.horizon=2")


def frame_of(values, step="h", **more):
    dates = pandas.date_range("2024-01-01", periods=len(values), freq=step)
    return pandas.DataFrame({"date": dates, "load": values, **more})


def read(frame, *settings):
    frame.to_csv("series.csv", index=False)
    return data_for(*SERIES, "task.path=series.csv", *settings)


def values_of(windows):
    """Return each window's past and future values as one row."""
    past = np.asarray(windows.take().inputs)[..., 0]
    return np.hstack([past[:, :-1] + past[:, -1:], past[:, -1:], windows.labels + past[:, -1:]])


@given(strategies.lists(strategies.integers(1, 12), max_size=5))
def test_every_window_within_a_stretch_is_made_and_no_other(lengths):
    task = compose([*SERIES, "task.path=x.csv"]).task
    stretches = np.arange(len(lengths)).repeat(lengths)
    values = (np.arange(len(stretches)) + 100 * stretches).astype(np.float32)[:, None]
    found = values_of(windows_of(Examples(values, values, stretches=stretches), task))
    assert len(found) == sum(max(0, length - 5) for length in lengths)
    assert (np.diff(found) == 1).all()


def test_the_last_rows_are_held_out_whatever_the_order_and_scale_nothing():
    shuffled = frame_of(np.arange(100.0)).sample(frac=1, random_state=0)
    data = read(shuffled)
    [target] = data.signature.targets
    assert (target.mean, data.signature.shape) == (35.5, [4, 1])
    spans = [
        values_of(e) * target.sd + target.mean for e in (data.train, data.validation, data.test)
    ]
    assert np.allclose(
        [[s.min(), s.max()] for s in spans], [[0, 71], [72, 79], [80, 99]], atol=1e-3
    )


def test_no_window_spans_a_gap_or_two_series_and_months_are_no_gaps():
    one = frame_of(np.arange(100.0), "MS", meter="a")
    data = read(
        pandas.concat([one.drop([30, 31]), one.assign(load=one.load + 1000, meter="b")]),
        *["task.group=meter", "task.standardize=false", "task.validation=0"],
    )
    assert (np.diff(values_of(data.train)) == 1).all()
    assert len(data.train) == (30 - 5) + (48 - 5) + (80 - 5)
    assert data.raw.notes == [
        "Column 'date' has 1 gap, the first before row 32. No window spans one"
    ]


@pytest.mark.parametrize("form", ["%m/%d/%Y", "%d/%m/%Y"])
def test_the_first_of_each_month_is_read_in_either_order(form):
    frame = frame_of(np.arange(100.0), "MS")
    data = read(frame.assign(date=frame.date.dt.strftime(form)))
    assert (len(data.train), data.raw.notes) == (72 - 5, [])


def test_a_repeated_time_and_too_few_rows_are_refused():
    frame = frame_of(np.arange(100.0))
    with pytest.raises(BadInputError, match=r"row 102: the time in 'date' is also.*task\.group"):
        read(pandas.concat([frame, frame[7:8]]))
    with pytest.raises(BadInputError, match=r"need 6 rows with no gap.*test rows have 4"):
        read(frame[:20])
    with pytest.raises(BadInputError, match="have 5 at most"):
        read(frame_of(np.arange(100.0), "B"))


def test_sites_forecast_a_wave_exactly_beside_the_last_value(cli):
    Path("sites").mkdir()
    waves = {"low": np.sin(np.arange(203) / 2), "high": 50 + 3 * np.cos(np.arange(203) / 2)}
    for name, wave in waves.items():
        frame_of(wave[:200], note="x").to_csv(f"sites/{name}.csv", index=False)
    run = undrift.run(
        *SERIES, "task.sites=sites", "refit=ridge", "refit.penalty=1e-9", rounds=1, out="r"
    )
    assert run.summary["test_rmse"] < 0.01
    ahead = np.concatenate(
        [waves["high"][163 + n : 198 + n] - waves["high"][163:198] for n in (1, 2)]
    )
    last_value = run.summary["sites"]["high"]["test_last_value_rmse"]
    assert last_value == pytest.approx(np.sqrt(np.mean(ahead**2)), rel=1e-3)
    assert run.summary["constant"]["test_rmse"] == pytest.approx(
        run.summary["test_last_value_rmse"]
    )

    forecast = run.predict(frame_of(waves["high"][:200]))
    assert forecast.filter(like="prediction_").to_numpy() == pytest.approx(
        waves["high"][None, 200:202], abs=0.02
    )
    assert forecast["date"][0].startswith("2024-01-09 07:00")
    with pytest.raises(BadInputError, match="needs 4 rows with no gap up to here, not 2"):
        run.predict(frame_of(waves["low"]).drop(200))
    with pytest.raises(BadInputError, match="column 'load' is empty"):
        run.predict(frame_of([1, 2, 3, np.nan, 5]))
    status, printed = cli("export", "r", "r.onnx")
    assert (status, "task=series" in printed) == (2, True)
