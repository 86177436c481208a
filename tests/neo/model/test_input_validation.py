"""The detector's input checks, in the TorchScript form that an export holds."""

import pytest
import torch

from skyvigil.neo import build_detector
from skyvigil.neo.model.input_validation import check_inputs
from skyvigil.neo.simulation.sequences import simulate

VALID = {"frames": torch.zeros(3, 32, 32), "mjd": torch.arange(3.0).double()}
VALID |= dict.fromkeys(("exposure_s", "saturation", "sky"))


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("frames", torch.zeros(3, 1, 32, 32), r"has shape \[3, 1, 32, 32\]"),
        ("frames", torch.zeros(3, 32, 32, dtype=torch.bool), "frames must have an integer or"),
        ("mjd", torch.zeros(4).double(), r"mjd must have shape \[3\]"),
        ("mjd", torch.arange(3), "mjd must be float64"),
        ("mjd", torch.tensor([0, 1, torch.nan]).double(), "mjd must be finite"),
        ("exposure_s", torch.tensor(60.0), r"exposure_s must have shape \[3\]"),
        ("saturation", torch.zeros(3, 1), r"saturation must have shape \[3\]"),
        ("sky", torch.zeros(3, 81, 2).double(), r"sky must have shape \[3, 81, 3\]"),
        ("sky", torch.zeros(3, 81, 3), "sky must be float64"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_raises_with_the_expected_form(name, value, message):
    with pytest.raises(torch.jit.Error, match=message):
        torch.jit.script(check_inputs)(**VALID | {name: value})
    with pytest.raises(ValueError, match=message):
        build_detector(vet=False)(**VALID | {name: value})


def test_integer_frames_give_the_result_of_float_frames():
    made = simulate(size_px=192, stars=60, movers=2, min_snr=20, hot_pixel_fraction=0.01, seed=1)
    pixels, mjd = made.sequence.detector_inputs(torch.device("cpu"))[:2]
    pixels = pixels.nan_to_num(0).clamp(0, 65535).round()
    detector = torch.jit.script(build_detector())
    with torch.jit.optimized_execution(False):
        expected = detector(pixels, mjd)
        assert len(expected.score) == 2
        for dtype in (torch.uint16, torch.int32):
            torch.testing.assert_close(detector(pixels.to(dtype), mjd), expected, equal_nan=True)
