"""Gaps that are normal, skipped rows in a life history, state codes, and letter labels."""

import numpy as np
import polars as pl
import pytest
import torch
from health_helpers import ROW, replace_cells

from skyvigil import health
from skyvigil.health import api
from skyvigil.health.data.labels import find_classes
from skyvigil.io.errors import UserError
from skyvigil.io.tables.fill_values import find_fill_values

SENSORS = list("abcdef")
LIFE_SENSORS = ["s0", "s1", "s2"]


def build_table(seed, row_count=1200, fault_size=6):
    rng = np.random.default_rng(seed)
    is_faulty = np.arange(row_count) % 200 >= 170
    columns = {name: rng.normal(size=row_count) for name in SENSORS}
    columns["a"] += fault_size * is_faulty
    return pl.DataFrame(columns).with_columns(
        t=ROW,
        heater=pl.Series(rng.choice(["on", "off"], row_count)),
        gear=rng.integers(0, 3, row_count),
        count=rng.poisson(1.0, row_count),
        mode=pl.Series(rng.choice(["sun", "nadir"], row_count)),
        fault=is_faulty.astype(int),
    )


def train_diagnosis(table):
    return health.train(table, target="fault", time="t", model="plsda", folds=3)


def compute_healthy_fraction(model, table):
    return (model.predict(table)["verdict"] == "healthy").mean()


def build_lives(seed, lengths):
    rng = np.random.default_rng(seed)
    units = []
    for unit, length in enumerate(lengths):
        cycle = np.arange(1, length + 1)
        wear = 10 * np.exp((cycle - length) / 35)
        sensors = {name: wear + 0.2 * rng.normal(size=length) for name in LIFE_SENSORS}
        units.append(pl.DataFrame({"unit": unit, "cycle": cycle, **sensors}))
    return pl.concat(units)


def build_clock_lives(seed, lengths):
    hours = pl.col("cycle") + 1000 * pl.col("unit")
    return build_lives(seed, lengths).with_columns(cycle=pl.format("{}:00:00", hours))


@pytest.fixture(scope="module")
def clock_model():
    lives = build_clock_lives(0, range(120, 200, 16))
    return health.train(lives, experiment="rul", group="unit", time="cycle")


@pytest.fixture(scope="module")
def diagnosis_model():
    return train_diagnosis(build_table(0))


@pytest.fixture(scope="module")
def life_model():
    lives = build_lives(0, range(120, 200, 8))
    return health.train(lives, experiment="rul", group="unit", time="cycle")


@pytest.mark.parametrize(
    ("name", "value", "end_row"),
    [("heater", "STANDBY", 70), ("heater", "TRIPPED", 160), ("heater", "2", 70), ("gear", 5, 70)],
)
def test_new_state_code_gives_unrecognised_event(diagnosis_model, name, value, end_row):
    table = replace_cells(build_table(1, 160), ROW.is_between(50, end_row - 1), value, name)
    events = diagnosis_model.events(table).select("first_row", "last_row", "fault", "channels")
    assert events.rows() == [(51, end_row, "unrecognised", name)]


def test_count_is_not_a_state_code(diagnosis_model):
    assert diagnosis_model.schema.state_codes == {"heater": [0, 1], "gear": [0, 1, 2]}


@pytest.mark.parametrize(("name", "value"), [("mode", "-999"), ("heater", "--"), ("gear", -999)])
def test_fill_value_in_category_is_missing(diagnosis_model, name, value):
    table = replace_cells(build_table(1, 160), ROW.is_between(50, 69), value, name)
    assert diagnosis_model.events(table).is_empty()
    assert (diagnosis_model.predict(table)["verdict"][50:70] == "unknown").all()


def test_fill_value_is_not_a_class():
    labels = find_classes(pl.Series("fault", [0, 0, 1, -999]), None, [])
    assert (labels.classes, labels.codes.tolist()) == (["0", "1"], [0, 0, 1, -1])


def test_fill_value_is_found_in_wide_channel():
    altitude = np.random.default_rng(0).uniform(-20, 10_000, 500)
    assert find_fill_values(np.r_[altitude, -999, -9999]) == [-9999, -999]


@pytest.mark.parametrize(
    ("name", "labels"),
    [
        ("result", ["P", "P", "F"]),
        ("label", ["H", "F"]),
        ("state", ["running", "running", "off"]),
        ("quality", [2, 2, 2, 1, 0]),
    ],
)
def test_ambiguous_labels_require_healthy_option(name, labels):
    with pytest.raises(UserError, match="set healthy="):
        find_classes(pl.Series(name, labels), None, [])


def test_balanced_flag_named_after_a_fault_needs_no_option():
    assert find_classes(pl.Series("leak", [1, 0]), None, []).classes == ["0", "1"]


def test_normally_empty_channel_allows_healthy():
    model = train_diagnosis(build_table(0).with_columns(burst=pl.when(ROW % 300 < 30).then("b")))
    table = build_table(1, 160).with_columns(burst=pl.lit(None, pl.Float64))
    assert compute_healthy_fraction(model, table) > 0.9


def test_usual_dropouts_allow_healthy_but_long_outage_does_not():
    rng = np.random.default_rng(2)

    def drop_samples(table):
        return table.with_columns(
            pl.when(pl.Series(rng.random(len(table)) > 0.1)).then(name) for name in SENSORS
        )

    model = train_diagnosis(drop_samples(build_table(0)))
    table = drop_samples(build_table(1, 160))
    assert compute_healthy_fraction(model, table) > 0.85
    verdicts = model.predict(replace_cells(table, ROW >= 100, None, "a"))["verdict"]
    assert "healthy" not in verdicts[102:]


@pytest.mark.parametrize(
    "is_kept",
    [(ROW < 90) | (ROW == 144), ROW % 4 == 0, ROW > 141],
    ids=["gap", "every fourth row", "last three rows"],
)
@pytest.mark.parametrize("is_deleted", [True, False])
def test_skipped_rows_do_not_lengthen_life(life_model, is_kept, is_deleted):
    history = build_lives(1, [150]).head(145)
    complete = life_model.predict(history).row(-1, named=True)
    blanked = replace_cells(history, ~is_kept, None, *LIFE_SENSORS)
    result = life_model.predict(history.filter(is_kept) if is_deleted else blanked)
    rul, low, high = result.row(-1)[-3:]
    assert rul < 5 + 4
    assert low <= 5
    assert high - low > complete["rul_high"] - complete["rul_low"]


def test_life_after_gap_is_causal_and_scriptable(life_model):
    lives = build_lives(1, [150, 140]).filter(~pl.col("cycle").is_between(60, 100))
    inputs = life_model.read(lives).to(torch.device("cpu"))
    expected = life_model.module(*inputs).rul
    scripted = torch.jit.script(life_model.wrap_for_export())
    for rows in (slice(0, 70), slice(109, None)):
        actual = scripted(*(tensor[rows] for tensor in inputs))[0]
        torch.testing.assert_close(actual, expected[rows], atol=1e-3, rtol=0)


def test_worn_first_reading_marks_late_history_on_a_clock(clock_model):
    history = build_clock_lives(1, [150])
    rul, low, high = clock_model.predict(history[140:145]).row(-1)[2:5]
    assert low <= 5 * 3600 <= high
    assert rul < 10 * 3600
    assert clock_model.predict(history[:5])["rul_hours"][-1] > 100


def test_life_on_a_clock_is_shown_in_hours(clock_model, tmp_path):
    clock_model.save(tmp_path / "model.ckpt")
    build_clock_lives(1, [120]).head(100).write_csv(tmp_path / "new.csv")
    settings = dict.fromkeys(["columns", "sheet", "missing", "fail_on"])
    settings |= {"checkpoint": tmp_path / "model.ckpt", "device": "cpu"}
    outcome = api.predict([tmp_path / "new.csv"], settings, tmp_path)
    assert " hours (" in str(outcome)
    assert "Life is in hours." in (tmp_path / "report.html").read_text()
    assert pl.read_csv(tmp_path / "predictions.csv")["rul_hours"][-1] == pytest.approx(20, abs=8)
