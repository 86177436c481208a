import pytest
import torch

from skyvigil import pol
from skyvigil.pol.metrics import SplidScores, compute_correct_mask, compute_scores
from skyvigil.pol.model.decoding import decode_nodes
from skyvigil.pol.model.orbit import convert_to_states
from skyvigil.pol.nodes import AD, EW, ID, IK, NK, SS
from skyvigil.pol.predictor import padded
from skyvigil.pol.training.examples import simulate_observations

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def inputs(tles):
    return padded(pol.read_histories(tles).histories)


@pytest.mark.parametrize("seed", range(4))
def test_random_network_output_decodes_to_valid_node_sequence(seed):
    torch.manual_seed(seed)
    valid_mask = torch.arange(150) < torch.randint(28, 151, (20, 1))
    density = torch.rand(20, 5, 900) ** 60 * valid_mask.repeat_interleave(6, 1)[:, None]
    nodes, probability = decode_nodes(
        4 * torch.randn(20, 2, 150, 4),
        density,
        torch.rand(20, 5, 150),
        torch.randn(20, 3, 900),
        valid_mask,
    )
    assert ((probability >= 0) & (probability <= 1)).all() and set(nodes[:, 3].tolist()) == {
        SS,
        ID,
        IK,
        AD,
    }
    latest = {}
    for object_index, step, direction, kind, mode in nodes.tolist():
        previous_step, previous_mode = latest.get((object_index, direction), (-1, None))
        assert previous_step < step < 6 * valid_mask[object_index].sum()
        assert {
            SS: previous_mode is None and step == 0,
            ID: previous_mode not in (None, NK) and mode == NK,
            IK: previous_mode == NK and mode != NK,
            AD: previous_mode == mode == NK and direction == EW,
        }[kind]
        latest[object_index, direction] = step, mode
    assert len(latest) == 40


def test_nodes_and_burn_windows_match_truth_on_clean_states(marker):
    scores, contains_burn = SplidScores(), []
    for observed in simulate_observations(192, 2172, 77, CPU, 1.0, 0.6):
        pattern = marker.method(*observed[:3])
        scores.update(pattern.nodes, observed.nodes)
        contains_burn += [
            observed.burns[n, d, a : b + 1].any() for n, d, a, b in pattern.burns.tolist()
        ]
    assert compute_scores(scores)["f2"] >= 0.95 and torch.stack(contains_burn).float().mean() > 0.95


def test_confidence_is_calibrated_on_element_sets(marker):
    confidences, correct_flags = [], []
    for observed in simulate_observations(320, 2172, 78, CPU, 0.0, 0.6):
        nodes, confidence = marker.method(*observed[:3])[:2]
        confidences.append(confidence)
        correct_flags.append(compute_correct_mask(nodes, observed.nodes).float())
    confidences, correct_flags = torch.cat(confidences), torch.cat(correct_flags)
    for group in (confidences < 0.9, confidences >= 0.9):
        assert (
            abs(confidences[group].mean() - correct_flags[group].mean()) < 1.2 / group.sum().sqrt()
        )


def test_a_burn_of_known_size_lies_in_its_window(marker):
    days = torch.arange(1200).double() / 12
    elements = torch.zeros(1, 6, 1200, dtype=torch.float64)
    elements[0, 0] = -3 * days - 1.0 * (days - 50).clamp_min(0)
    elements[0, 1], elements[0, 2] = -3 - 1.0 * (days >= 50), 7.4
    start_s = torch.tensor([1.77e9], dtype=torch.float64)
    pattern = marker(convert_to_states(elements, start_s + 86400 * days[None]), start_s)
    # A constant inclination and a linear drift are no natural motion, so the network explains the
    # unmodelled perturbations by further burns. Together they must stay a small part of the total.
    assert float(pattern.delta_v_m_s.sum() - pattern.delta_v_m_s.max()) < 0.1 * 2.84
    _, direction, first, last = pattern.burns[pattern.delta_v_m_s.argmax()].tolist()
    assert direction == EW and first <= 600 <= last
    assert float(pattern.delta_v_m_s.max()) == pytest.approx(2.84, rel=0.03)
    assert pattern.nodes[:, 3].tolist() == [SS, SS, AD]


def test_data_gap_yields_at_most_two_false_nodes(marker):
    observed = next(simulate_observations(64, 2640, 79, CPU, 1.0, 0.0))
    states = convert_to_states(
        observed.elements, observed.start_s[:, None] + 7200 * torch.arange(2640)
    )
    states[:, 1000:1500] = torch.nan
    assert (marker(states, observed.start_s).nodes[:, 3] != SS).sum() <= 2


@pytest.mark.parametrize("model", ["network", "snict", "forest"])
def test_batched_and_single_results_match_on_input_device(inputs, model):
    marker, (states, start_s) = pol.load_marker(model)[0], inputs
    states = states.clone()
    states[0, 701:] = torch.nan
    with torch.device("meta"):
        batched, single = marker(states, start_s), marker(states[:1, :701], start_s[:1])
    for rows, values in ((0, 1), (2, 3)):
        first = batched[rows][:, 0] == 0
        assert torch.equal(batched[rows][first], single[rows])
        torch.testing.assert_close(batched[values][first], single[values], atol=1e-3, rtol=1e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_agrees_with_the_cpu(inputs, marker):
    on_gpu = pol.load_marker(device="cuda")[0](*(part.cuda() for part in inputs))
    assert torch.equal(on_gpu.nodes.cpu(), marker(*inputs).nodes)
    assert (
        next(simulate_observations(8, 600, 0, torch.device("cuda"), 0.5, 1.0))
        .elements.isfinite()
        .all()
    )
