"""Checks of a marker's inputs: shapes, dtypes and units. They are part of the export."""

import torch
from torch import Tensor

from skyvigil.io.errors import UserError

from .orbit import wrap_angle_deg


def _is_majority(condition: Tensor, mask: Tensor) -> Tensor:
    """`(B,)` whether `condition` holds at more than half of the steps in the `(B, K)` mask."""
    return 2 * (condition & mask).sum(1) > mask.sum(1)


def detect_unit_errors(states: Tensor) -> Tensor:
    """`(B, 4)` flags for the errors that `describe_unit_errors` lists, from `(B, T, 7)` states.

    Each object is judged by the majority of its own states, so an outlier raises no flag.
    """
    # Every seventh pair of steps is enough, and covers each of the day's 12 steps in turn.
    pairs = torch.stack([states[:, :-1:7], states[:, 1::7]]).double().permute(3, 0, 1, 2)
    x, y, z, vx, vy, vz, longitude_deg = pairs.contiguous().unbind(0)
    radius_m, speed_m_s = (x * x + y * y + z * z).sqrt(), (vx * vx + vy * vy + vz * vz).sqrt()
    is_known = (radius_m + speed_m_s + longitude_deg).isfinite() & (radius_m > 0)
    is_pair = is_known.all(0)
    # The change of longitude that the positions imply: the Earth turns 30.082° in two hours.
    expected_deg = torch.atan2(y, x).rad2deg().diff(dim=0)[0] - 360.98564736629 / 12
    change = longitude_deg[1] - longitude_deg[0]
    error_deg = wrap_angle_deg(expected_deg - change).abs()
    error_if_radians_deg = wrap_angle_deg(expected_deg - change.rad2deg()).abs()
    # The readers accept radii of 37,000 to 48,000 km and speeds of 2.7 to 3.5 km/s.
    conditions = [
        _is_majority((radius_m[0] < 3e7) | (radius_m[0] > 6e7), is_known[0]),
        _is_majority((speed_m_s[0] < 2000) | (speed_m_s[0] > 4500), is_known[0]),
        _is_majority(5 * error_if_radians_deg + 1e-6 < error_deg, is_pair),
        # A step that is 12 minutes too long or too short gives an error of 3°.
        _is_majority(error_deg > 3, is_pair),
    ]
    return torch.stack(conditions, 1)


def describe_unit_errors() -> list[str]:
    """One message for each column of `detect_unit_errors`."""
    return [
        "X, Y and Z must be in metres, not kilometres, with a geostationary radius near 4.2e7 m",
        "Vx, Vy and Vz must be in metres per second, not km/s, and in an inertial frame, with a "
        "speed near 3075 m/s",
        "Longitude must be in degrees, not radians",
        "consecutive states must be 2 hours apart, with X, Y and Z in an inertial frame",
    ]


def _detect_time_errors(start_s: Tensor) -> Tensor:
    """`(B,)` flags for times outside 1957 to 2100, or in the range of MJDs or Julian dates."""
    is_day_count = ((start_s > 3.6e4) & (start_s < 8.8e4)) | ((start_s - 2.462e6).abs() < 2.6e4)
    return is_day_count | ~((start_s > -4.2e8) & (start_s < 4.2e9))


def validate_inputs(states: Tensor, start_s: Tensor) -> None:
    """Raise an error that names the expected shape, dtype or unit of an invalid input."""
    if states.dim() != 3 or states.shape[2] != 7:
        raise UserError(
            "states must have shape (B, T, 7), with columns X, Y, Z (m), Vx, Vy, Vz (m/s) and "
            f"Longitude (deg); got {list(states.shape)}."
        )
    if start_s.dim() != 1 or start_s.shape[0] != states.shape[0]:
        raise UserError(
            f"start_s must have shape (B,) = [{states.shape[0]}]; got {list(start_s.shape)}."
        )
    if states.dtype not in [torch.float64, torch.float32]:
        raise UserError("states must have dtype float64 or float32.")
    if start_s.dtype not in [torch.float64, torch.float32, torch.int64, torch.int32]:
        raise UserError("start_s must have dtype float64, float32, int64 or int32.")
    if states.numel() == 0:
        return
    time_errors = _detect_time_errors(start_s.double())
    errors = torch.cat([detect_unit_errors(states), time_errors[:, None]], 1).nonzero()
    if len(errors) > 0:
        messages = describe_unit_errors()
        messages.append("start_s must be Unix time in seconds, not milliseconds or days")
        raise UserError(f"Object {int(errors[0, 0])}: {messages[int(errors[0, 1])]}.")
