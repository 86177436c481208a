"""The fallback, the limits of a trim, and the input checks of an export."""

import json

import numpy as np
import pandas as pd
import pytest
import torch

from skyvigil import flight
from skyvigil.flight.training.fallback import select_model


@pytest.fixture(scope="module")
def exported(model):
    return torch.jit.script(model.dynamics)


def create_scores(**skills):
    return {
        name: {"0.2": {"skill": short}, "2": {"skill": long}}
        for name, (short, long) in (skills | {"dummy": (0.9999999, 1.0)}).items()
    }


@pytest.mark.parametrize(
    ("network", "arx", "expected"),
    [
        ((1.1, 1.0), (3.0, 3.0), "network"),
        ((0.9, 5.0), (1.2, 1.1), "arx"),
        ((1.2, 0.1), (1.2, 1.1), "arx"),
        ((float("nan"), 2.0), (0.5, 9.0), "dummy"),
    ],
)
def test_only_a_model_worse_than_the_dummy_is_replaced(network, arx, expected):
    name, record = select_model(create_scores(network=network, mlp=(1.05, 0.8), arx=arx))
    assert name == expected and (record is None) == (expected == "network")


def create_random_walk():
    """Return a table that only overfitting can learn from."""
    steps = np.random.default_rng(0).normal(size=(300, 9))
    return pd.DataFrame(steps.cumsum(0), columns=list("abcdefghi")).assign(time=np.arange(300) / 10)


def test_fallback_is_reported_everywhere(run, tmp_path):
    table = create_random_walk()
    table.to_csv("a.csv", index=False)
    options = {"state": "[a,b,c,d,e,f]", "controls": "[g,h,i]", "model": "arx"}
    words = [f"{key}={value}" for key, value in options.items()]
    assert "worse than the dummy" in run("flight", "train", "a.csv", *words, "out=m")
    metrics = json.loads((tmp_path / "m/metrics.json").read_text())
    assert metrics["model"] == "dummy" and metrics["fallback"]["requested"] == "arx"
    assert metrics["skill"] == pytest.approx(1) and metrics["models"]["arx"]["0.2"]["skill"] < 1
    assert "worse than the dummy" in (tmp_path / "m/report.html").read_text()
    assert "worse than the dummy" in run("flight", "predict", "a.csv", "checkpoint=m", "out=o")
    np.testing.assert_allclose(pd.read_csv("o/predictions.csv")["a"], table["a"][6:], atol=1e-5)
    with pytest.warns(RuntimeWarning, match="worse than the dummy"):
        assert flight.train("a.csv", **options).fallback["requested"] == "arx"


def test_evaluation_averages_the_model_that_each_fold_delivered(run, tmp_path):
    table = create_random_walk()
    table.to_csv("a.csv", index=False)
    table[list("abcdef")] = np.sin(np.outer(table["time"], np.arange(1, 7)))
    table.to_csv("b.csv", index=False)
    options = "state=[a,b,c,d,e,f]", "controls=[g,h,i]", "model=arx", "out=o"
    assert "Without b.csv. Fallback" in run("flight", "evaluate", "a.csv", "b.csv", *options)
    metrics = json.loads((tmp_path / "o/metrics.json").read_text())
    first, second = metrics["flights"].values()
    expected = (first["arx"]["0.2"]["skill"] + second["dummy"]["0.2"]["skill"]) / 2
    assert metrics["skill"] == pytest.approx(expected)


@pytest.mark.parametrize("speed_m_s", [38.0, 45.0, 52.0])
def test_trim_is_consistent_and_matches_jsbsim(model, speed_m_s):
    trim, aircraft = model.trim(speed_m_s), flight.Aircraft("c172p", speed_m_s)
    state = dict(zip(model.layout.state, trim.state.tolist(), strict=True))
    assert state["airspeed"] == speed_m_s
    assert np.hypot(state["u"], state["w"]) == pytest.approx(speed_m_s, abs=0.3)
    assert state["gps_speed"] == pytest.approx(speed_m_s, abs=0.3)
    assert np.arctan2(state["w"], state["u"]) == pytest.approx(state["pitch"], abs=0.003)
    assert state["pitch"] == pytest.approx(aircraft.state()[1], abs=0.02)
    assert state["az"] == pytest.approx(-9.8, abs=0.3)


@pytest.mark.parametrize("speed_m_s", [100.0, 5.0, -40.0, float("nan")])
def test_trim_outside_the_flown_speeds_is_an_error(model, speed_m_s):
    with pytest.raises(ValueError, match="training flights have airspeed from"):
        model.trim(speed_m_s)


def test_trim_beyond_a_controls_range_is_an_error(model):
    envelope = [*model.card["envelope"][:-1], [0.0, 0.0, 0.1, 0.2, 0.2]]
    underpowered = flight.Model(model.dynamics, model.card | {"envelope": envelope})
    with pytest.raises(ValueError, match="needs throttle="):
        underpowered.trim(50)


def test_non_finite_inputs_are_outside_the_envelope(model, exported):
    state, controls = (part.repeat(5, 1, 1) for part in model.trim().held(model.layout, 3))
    state[1, -1, 4], state[2, 0, 2], controls[3, 0, 0] = torch.nan, torch.nan, torch.inf
    controls[4, -2, 1] = torch.nan
    expected = [[False] * 6, *[[True] * 6] * 3, [False] * 4 + [True] * 2]
    for dynamics in (exported, model.baselines["dummy"]):
        assert dynamics(state, controls).outside.tolist() == expected


@pytest.mark.parametrize("method", ["forward", "rollout", "step"])
def test_export_validates_inputs_and_accepts_an_empty_batch(model, exported, method):
    call, (state, controls) = getattr(exported, method), model.trim().held(model.layout, 2)
    for inputs in [
        (state[0], controls[0]),
        (state[..., 1:], torch.cat([controls, controls[..., :1]], 2)),
        (state, controls[..., 1:]),
        (state, controls[:, 1:]),
        (state.repeat(2, 1, 1), controls),
    ]:
        with pytest.raises(torch.jit.Error, match=r"shape \(B, 7, 17\)"):
            call(*inputs)
    with pytest.raises(torch.jit.Error, match="floating-point dtype"):
        call(state.long(), controls)
    expected, empty = call(state, controls), call(state[:0], controls[:0])
    torch.testing.assert_close(call(state.double(), controls.double()), expected)
    parts = zip(empty, expected, strict=True) if method == "forward" else [(empty, expected)]
    assert all(part.shape == (0, *full.shape[1:]) for part, full in parts)
