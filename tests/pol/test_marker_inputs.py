"""A marker's input validation and batch independence, in eager mode and as an export."""

import functools
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from skyvigil import pol
from skyvigil.pol.predictor import MODELS, padded

NAN = float("nan")


@functools.cache
def load_module(model, is_export):
    module = pol.load_marker(model)[0].requires_grad_(False)
    if not is_export:
        return module
    return torch.jit.load(io.BytesIO(torch.jit.script(module).save_to_buffer()))


@pytest.fixture(scope="module")
def inputs(tles, splid):
    return padded(pol.read_histories(tles).histories + pol.read_histories(splid).histories)


def select_object(pattern, index):
    nodes, confidence, burns, delta_v_m_s = pattern
    node_rows, burn_rows = nodes[:, 0] == index, burns[:, 0] == index
    return nodes[node_rows, 1:], confidence[node_rows], burns[burn_rows, 1:], delta_v_m_s[burn_rows]


@pytest.mark.parametrize("is_export", [False, True])
@pytest.mark.parametrize("model", MODELS)
@settings(derandomize=True, deadline=None, database=None, max_examples=12)
@given(st.lists(st.tuples(st.integers(0, 17), st.integers(1, 1000)), min_size=3, max_size=5))
def test_results_do_not_depend_on_the_batch(inputs, model, is_export, selection):
    module, indices = load_module(model, is_export), [index for index, _ in selection]
    states, start_s = inputs[0][indices], inputs[1][indices]
    for row, (_, step_count) in enumerate(selection):
        states[row, step_count:] = NAN
    together = module(states, start_s)
    for row, (_, step_count) in enumerate(selection):
        alone = module(states[row, None, :step_count], start_s[row, None])
        # Matrix products round differently for each batch shape.
        torch.testing.assert_close(
            select_object(together, row), select_object(alone, 0), atol=2e-5, rtol=1e-5
        )


def test_burn_at_the_end_of_a_padded_history_keeps_its_size(inputs):
    module, (states, start_s) = load_module("network", False), inputs
    burns = module(states, start_s).burns
    for index, _, _, last_step in burns[burns[:, 3] > 300][::9].tolist():
        truncated = states[index, None].clone()
        truncated[:, last_step + 9 :] = NAN
        alone = module(truncated[:, : last_step + 9], start_s[index, None])
        torch.testing.assert_close(
            module(truncated, start_s[index, None]), alone, atol=2e-5, rtol=0
        )


def scale_columns(states, columns, factor):
    states = states.clone()
    states[1, :, columns] *= factor
    return states


@pytest.mark.parametrize("is_export", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x, t: (scale_columns(x, slice(6), 1e-3), t), "Object 1: .* metres, not kilometres"),
        (lambda x, t: (scale_columns(x, slice(3, 6), 1e-3), t), "metres per second, not km/s"),
        (lambda x, t: (scale_columns(x, 6, torch.pi / 180), t), "degrees, not radians"),
        (lambda x, t: (x[:, ::2], t), "2 hours apart"),
        (lambda x, t: (x, t * 1000), "Unix time in seconds"),
        (lambda x, t: (x, t / 86400 + 40587), "Unix time in seconds"),
        (lambda x, t: (x, t * NAN), "Unix time in seconds"),
        (lambda x, t: (x[..., :6], t), r"shape \(B, T, 7\)"),
        (lambda x, t: (x[0], t), r"shape \(B, T, 7\)"),
        (lambda x, t: (x, t[:1]), r"shape \(B,\) = \[18\]"),
        (lambda x, t: (x.half(), t), "dtype float64 or float32"),
        (lambda x, t: (x, t.bool()), "start_s must have dtype"),
    ],
)
def test_invalid_inputs_raise_with_the_expected_shape_or_unit(inputs, is_export, change, message):
    with pytest.raises(torch.jit.Error if is_export else ValueError, match=message):
        load_module("network", is_export)(*change(*inputs))


def test_float32_states_and_integer_times_give_the_same_nodes(inputs):
    module, (states, start_s) = load_module("network", True), inputs
    nodes = module(states.float(), start_s.long())[0]
    assert torch.equal(nodes[:, 2:], module(states, start_s)[0][:, 2:])


@pytest.mark.parametrize("model", MODELS)
@pytest.mark.parametrize("shape", [(0, 200), (0, 0), (2, 0), (2, 200)])
def test_batch_without_states_gives_empty_results(model, shape):
    states, start_s = torch.full((*shape, 7), NAN).double(), torch.full(shape[:1], 1.7e9).double()
    outputs = load_module(model, True)(states, start_s)
    assert [tuple(output.shape) for output in outputs] == [(0, 5), (0,), (0, 4), (0,)]
    assert [output.dtype for output in outputs] == [torch.int64, torch.float32] * 2
