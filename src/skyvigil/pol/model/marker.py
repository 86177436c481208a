"""The exportable modules that map orbit states to nodes and burns."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .decoding import decode_burns, decode_nodes
from .features import compute_features
from .network import Network
from .orbit import convert_to_elements
from .validation import validate_inputs


class Pattern(NamedTuple):
    nodes: Tensor  # (N, 5) object, step, direction, kind and mode, in time order per object
    confidence: Tensor  # (N,)
    burns: Tensor  # (M, 4) object, direction, first step and last step
    delta_v_m_s: Tensor  # (M,)


class Learned(nn.Module):
    """The network with its decoder."""

    calibration: Tensor  # (2, 2) slope and offset of the log odds, for starts and for other nodes

    def __init__(self, network: Network) -> None:
        super().__init__()
        self.network = network
        self.register_buffer("calibration", torch.tensor([[1.0, 0.0], [1.0, 0.0]]))

    def forward(self, elements: Tensor, known: Tensor, start_s: Tensor) -> Pattern:
        values, valid_mask, present, cumulative_thrust = compute_features(elements, known, start_s)
        modes, events, nearby_logits = self.network(values, valid_mask)
        density = events.sigmoid() * present[:, None]
        nodes, probability = decode_nodes(
            modes, density[:, :5], nearby_logits[:, :5].sigmoid(), cumulative_thrust, valid_mask
        )
        slope, offset = self.calibration[nodes[:, 3].clamp_max(1)].unbind(1)
        confidence = (slope * probability.clamp(1e-3, 1 - 1e-3).logit() + offset).sigmoid()
        burns, delta_v_m_s = decode_burns(
            density[:, 5:], nearby_logits[:, 5:].sigmoid(), cumulative_thrust, present.sum(1)
        )
        return Pattern(nodes, confidence, burns, delta_v_m_s)


class Marker(nn.Module):
    """Marks `(B, T, 7)` states that begin at `(B,)` Unix times.

    A state is SPLID's X, Y, Z, Vx, Vy, Vz and Longitude, or NaN in a gap or after a history's end.
    An object's results do not depend on the rest of the batch; one with no state has no rows.
    """

    def __init__(self, method: nn.Module) -> None:
        super().__init__()
        self.method = method

    def forward(self, states: Tensor, start_s: Tensor) -> Pattern:
        validate_inputs(states, start_s)
        if states.numel() == 0:
            rows = torch.zeros([0, 5], dtype=torch.long, device=states.device)
            return Pattern(rows, rows[:, 0].float(), rows[:, :4], rows[:, 0].float())
        if states.shape[1] < 12:
            # The heuristic baseline pools over a day of 12 steps.
            states = F.pad(states, [0, 0, 0, 12], value=float("nan"))
        elements, known = convert_to_elements(states)
        pattern: Pattern = self.method(elements, known, start_s.double())
        rows = known.any(1)[pattern.nodes[:, 0]].nonzero()[:, 0]
        return Pattern(
            pattern.nodes[rows], pattern.confidence[rows], pattern.burns, pattern.delta_v_m_s
        )
