from pathlib import Path

import pytest
import torch

from skyvigil import health
from skyvigil.cli.main import main

STORED = Path(__file__).with_name("stored")


@pytest.fixture(scope="module", params=["diagnosis", "rul"])
def exported(request, tmp_path_factory):
    """An export of a format 1 checkpoint, with that checkpoint's example inputs."""
    output_directory = tmp_path_factory.mktemp("export")
    checkpoint = STORED / f"{request.param}.ckpt"
    assert main(["health", "export", f"checkpoint={checkpoint}", f"out={output_directory}"]) == 0
    inputs = torch.load(STORED / f"{request.param}_example.pt")["inputs"]
    return (
        torch.jit.load(output_directory / "model.pt"),
        inputs,
        health.Model.load(checkpoint, "cpu"),
    )


def test_invalid_shapes_and_dtypes_are_rejected_by_name(exported):
    module, (values, group, time), _ = exported
    expected_shape = rf"shape \(N, {values.shape[1]}\)"
    for inputs, message in [
        ((torch.cat([values, values[:, :1]], 1), group, time), expected_shape),
        ((values[:, 1:], group, time), expected_shape),
        ((values[0], group, time), expected_shape),
        ((values.half(), group, time), "values must have dtype float64"),
        ((values, group[1:], time), "group must have shape"),
        ((values, group.double(), time), "group must have an integer dtype"),
        ((values, group, time[:, None]), "time must have shape"),
        ((values, group, time * torch.nan), "time must be finite"),
        ((values, group, time.float() + 1.7e9), "float32 rounds it"),
    ]:
        with pytest.raises(torch.jit.Error, match=message):
            module(*inputs)


def test_no_rows_give_empty_outputs(exported):
    module, inputs, _ = exported
    expected = tuple(output[:0] for output in module(*inputs))
    torch.testing.assert_close(tuple(module(*(tensor[:0] for tensor in inputs))), expected)


def test_fill_values_are_missing_as_in_the_checkpoint(exported):
    module, (values, group, time), model = exported
    filled, empty = values.clone(), values.clone()
    filled[15:20, model.module.channels.numeric] = 9.97e36
    empty[15:20, model.module.channels.numeric] = torch.nan
    expected = model.module(empty, group, time)
    torch.testing.assert_close(
        tuple(module(filled, group, time)), tuple(expected), atol=1e-3, rtol=1e-3
    )
    assert filled.isfinite().all()
