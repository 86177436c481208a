import runpy
from pathlib import Path

import jsbsim
import numpy as np
import polars as pl
import pytest
import torch
from scipy.spatial.transform import Rotation

from skyvigil import flight
from skyvigil.flight.data.examples import Track
from skyvigil.flight.linearisation import compute_step_responses
from skyvigil.flight.model import attitude
from skyvigil.flight.training import evaluation


@pytest.fixture(scope="module")
def held_out_flights(model, flights):
    return model.read(flights / "flight_4.csv")[0]


@pytest.fixture(scope="module")
def track(model, held_out_flights):
    return Track.of(held_out_flights, model.layout)


def test_rotations_match_scipy_including_gimbal_lock():
    rng = np.random.default_rng(0)
    angles = rng.uniform(-1, 1, (3, 200)) * np.array([[np.pi], [np.pi / 2], [np.pi]])
    angles[1, :2] = np.pi / 2, -np.pi / 2
    gibbs_vectors = rng.normal(size=(3, 200)) / 3
    rotation = Rotation.from_euler("ZYX", angles[::-1].T)
    after = rotation * Rotation.from_quat(np.r_[gibbs_vectors, np.ones((1, 200))].T)
    quaternion, gibbs_vector = (
        attitude.convert_euler_to_quaternion(torch.tensor(angles)),
        torch.tensor(gibbs_vectors),
    )
    rotated, gravity_direction = (
        attitude.rotate_quaternion(quaternion, gibbs_vector),
        attitude.compute_gravity_direction(torch.tensor(angles)),
    )
    for actual, expected in ((quaternion, rotation), (rotated, after)):
        round_trip = Rotation.from_euler(
            "ZYX", attitude.convert_quaternion_to_euler(actual).flip(0).t().numpy()
        )
        assert (round_trip.inv() * expected).magnitude().max() < 1e-7
    np.testing.assert_allclose(
        attitude.compute_gibbs_vector(quaternion, rotated), gibbs_vectors, atol=1e-12
    )
    np.testing.assert_allclose(
        attitude.transform_to_rotated_frame(gravity_direction, gibbs_vector).t(),
        after.inv().apply([0, 0, 1]),
        atol=1e-12,
    )
    np.testing.assert_allclose(
        attitude.transform_to_body(gibbs_vector, quaternion).t(),
        rotation.inv().apply(gibbs_vectors.T.copy()),
        atol=1e-12,
    )


def test_simulator_covers_manoeuvres_and_satisfies_kinematics(flights):
    truth = pl.read_csv(flights / "truth.csv").filter(flight="flight_1.csv")
    assert set(truth["manoeuvre"]) == {"doublets", "turn", "gusts", "stall"}
    assert truth["alpha"].max() > 0.26 and truth["roll"].abs().max() > 0.4
    rotations = Rotation.from_euler("ZYX", truth["yaw", "pitch", "roll"].to_numpy(writable=True))
    ground, force = (
        rotations.apply(truth[names].to_numpy(writable=True))
        for names in (["u", "v", "w"], ["ax", "ay", "az"])
    )
    acceleration = (force[1:] + force[:-1]) / 2 + [0, 0, 9.78]
    assert np.median(np.abs(np.diff(ground, axis=0) * 10 - acceleration)) < 0.03


def test_held_out_skill_exceeds_baselines_with_calibrated_coverage(model, held_out_flights):
    scores = evaluation.score_model(model, held_out_flights)[0]
    for seconds in ("0.2", "2"):
        actual = scores["network"][seconds]
        assert actual["skill"] > scores["arx"][seconds]["skill"] > 2
        assert scores["dummy"][seconds]["skill"] == pytest.approx(1, abs=1e-3)
        assert min(actual["variables"].values()) > 1 and 0.82 < actual["coverage"] < 0.96


@pytest.mark.parametrize("horizon", [0.2, 1.0])
def test_predictions_do_not_depend_on_future_rows(model, table, tmp_path, horizon):
    def predict_rows(name, rows):
        rows.write_csv(tmp_path / name)
        return model.predict(tmp_path / name, horizon).filter(pl.col("time") < 30.01 + horizon)[
            :, :-1
        ]

    layout, last_start = model.layout, 30.01 + horizon - 0.2
    changed = table.with_columns(
        pl.when(pl.col("time") > (30.01 if name in layout.state else last_start))
        .then(pl.col(name).reverse())
        .otherwise(name)
        .alias(name)
        for name in table.columns[1:]
    )
    clean = predict_rows("clean.csv", table)
    assert clean["time"][-1] == pytest.approx(30 + horizon)
    assert clean.equals(predict_rows("changed.csv", changed))
    earlier = table.with_columns(aileron=pl.col("aileron") + (pl.col("time") > last_start - 0.1))
    assert predict_rows("earlier.csv", earlier)["p"][-1] > clean["p"][-1] + 0.1


def test_chained_steps_match_differentiable_rollout(model, track):
    state, controls = track.inputs(torch.tensor([50, 700]), 3)
    controls[:, 7::2] = controls[:, 6:-1:2]
    predicted_states = model.rollout(state, controls.requires_grad_())
    for step in range(3):
        state = model.step(state, controls[:, 2 * step : 2 * step + model.layout.history])
    torch.testing.assert_close(state[:, -6:], predicted_states, atol=2e-3, rtol=1e-3)
    perturbation = torch.zeros_like(controls).index_fill(2, torch.tensor(0), 0.01)
    directional_derivative = (
        torch.autograd.grad(predicted_states[:, -1, 0].sum(), controls)[0] * perturbation
    ).sum()
    final_values = [
        model.rollout(*(track.inputs(torch.tensor([50, 700]), 3)[0], controls + s * perturbation))
        for s in (1, -1)
    ]
    assert float(directional_derivative) == pytest.approx(
        float((final_values[0] - final_values[1]).detach()[:, -1, 0].sum() / 2), rel=0.05
    )
    with pytest.raises(ValueError, match="7 rows of state"):
        model.rollout(state[:, 1:], controls)


def test_rollout_with_random_controls_is_bounded_and_flagged(model, track):
    state, controls = track.inputs(torch.tensor([50, 700, 1200]), 300)
    recorded_forecast = model.forecast(state, controls)
    random_forecast = model.forecast(
        state, 3 * torch.randn(controls.shape, generator=torch.Generator().manual_seed(0))
    )
    speed = random_forecast.state[..., model.layout.state.index("airspeed")]
    assert (
        random_forecast.state.isfinite().all()
        and random_forecast.within.isfinite().all()
        and 0 < speed.min() < speed.max() < 80
    )
    assert random_forecast.outside.all() and not recorded_forecast.outside[:, :10].any()


def test_modes_and_step_responses_match_jsbsim(model):
    trim = model.trim()
    aircraft = flight.Aircraft("c172p", float(trim.state[model.layout.state.index("airspeed")]))
    np.testing.assert_allclose(trim.controls, aircraft.trim, atol=0.06)
    expected_roots = np.linalg.eigvals(jsbsim.FGLinearization(aircraft.fdm).system_matrix)
    linear = model.linearise(trim)
    for name in ("short period", "roll", "Dutch roll"):
        assert (
            np.min(np.abs(expected_roots - linear.modes[name]) / np.abs(expected_roots).clip(1e-9))
            < 0.1
        ), name
        assert np.abs(np.linalg.eigvals(linear.a) - linear.modes[name]).min() < 1e-6
    effects = compute_step_responses(model.dynamics, model.layout, trim, torch.full([4], 0.1))
    for control, (name, ticks) in enumerate([("p", 4), ("q", 4), ("r", 4), ("u", 10)]):
        final_values = []
        for size in (0.1, 0.0):
            aircraft = flight.Aircraft("c172p")
            for _ in range(ticks):
                aircraft.tick(aircraft.trim + size * np.eye(4)[control])
            final_values.append(aircraft.state()[model.layout.state.index(name)])
        assert (
            0.5
            < effects[control, ticks - 1, model.layout.state.index(name)]
            / (final_values[0] - final_values[1])
            < 1.5
        )


def test_the_example_controller_holds_its_bank_in_jsbsim(model):
    example = runpy.run_path(Path(__file__).parents[2] / "examples/roll_controller.py")
    rolls = example["simulate_controller"](example["tune_gains"](model, updates=20), 0.2)
    assert np.degrees(np.abs(rolls[50:] - example["BANK_RAD"])).max() < 2.5


def test_tensors_are_allocated_on_the_input_device(model, track):
    inputs = track.inputs(torch.tensor([50]), 3)
    for dynamics in model.models.values():
        with torch.device("meta"):
            forecast = dynamics(*inputs)
        assert torch.equal(forecast.state, dynamics(*inputs).state)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_trains_and_agrees_with_the_cpu(checkpoint, model, track, flights):
    inputs = track.inputs(torch.tensor([50]), 3)
    on_gpu = flight.Model.load(checkpoint, "cuda").rollout(*(part.cuda() for part in inputs))
    torch.testing.assert_close(on_gpu.cpu(), model.rollout(*inputs), atol=1e-3, rtol=1e-3)
    assert flight.train(flights, updates=20, device="cuda").linearise().modes


def test_format_1_checkpoint_reproduces_stored_outputs():
    stored_directory = Path(__file__).with_name("stored")
    stored = torch.load(stored_directory / "format_1_example.pt", weights_only=True)
    forecast = flight.Model.load(stored_directory / "format_1.ckpt", "cpu").forecast(
        *stored["inputs"]
    )
    torch.testing.assert_close(tuple(forecast), stored["outputs"], atol=1e-3, rtol=1e-3)
