import polars as pl
import pytest
import torch
from scipy.spatial.transform import Rotation

from skyvigil import health
from skyvigil.health.simulation.spacecraft import (
    FAULTS,
    INERTIA_KG_M2,
    build_wheel_axes,
    integrate_step,
)


def compute_inertial_momentum(q, rate, wheels):
    body = rate.new_tensor(INERTIA_KG_M2) * rate + wheels @ build_wheel_axes(rate)
    return torch.from_numpy(Rotation.from_quat(q, scalar_first=True).apply(body.numpy()))


def test_angular_momentum_is_conserved_without_external_torque():
    generator = torch.Generator().manual_seed(0)

    def draw(size):
        return torch.randn(20, size, generator=generator, dtype=torch.float64)

    state = torch.nn.functional.normalize(draw(4)), 0.01 * draw(3), 0.05 * draw(4)
    before = compute_inertial_momentum(*state)
    for _ in range(300):
        state = integrate_step(*state, 1e-3 * draw(4), 0 * before, 2.0)
    assert (
        (compute_inertial_momentum(*state) - before).norm(dim=1) / before.norm(dim=1)
    ).max() < 1e-3
    pushed = integrate_step(*state, 0 * draw(4), torch.full_like(before, 1e-3), 2.0)
    change = (compute_inertial_momentum(*pushed) - compute_inertial_momentum(*state)).norm(dim=1)
    assert change.tolist() == pytest.approx([2e-3 * 3**0.5] * 20, rel=0.01)


def test_controller_holds_attitude_through_modes_and_eclipses():
    table, _ = health.simulate(runs=20, faults=[])
    assert set(table["fault"]) == {"nominal"}
    assert set(table["mode"]) == {"pointing", "slew", "unloading"}
    assert 0.1 < table["eclipse"].mean() < 0.6
    assert table.select(pl.col("^pointing_error.*$").abs()).to_numpy().max() < 1


def test_tables_are_seeded_padded_and_contain_every_fault():
    table, truth = health.simulate(runs=9, rows=30, channels=1150)
    assert table.width == 1150 + 3
    assert set(truth["fault"]) == {"nominal", *FAULTS}
    assert table.equals(health.simulate(runs=9, rows=30, channels=1150)[0])
    assert not table.equals(health.simulate(runs=9, rows=30, channels=1150, seed=1)[0])


def test_a_worn_bearing_draws_more_current_up_to_its_last_row():
    table, truth = health.simulate(runs=4, rows=100, experiment="rul")
    assert truth.group_by("run").agg(pl.min("rul"))["rul"].to_list() == [0] * 4
    for (run,), rows in table.group_by("run"):
        wheel = truth.filter(run=run)["unit"][0]
        friction = (0.03 * rows[f"{wheel}_current_ma"] - rows[f"{wheel}_demand_mnm"]).abs()
        assert friction.tail(3).mean() > 2 * friction.head(3).mean()
