"""Time shift-and-stack beside a plain brute force over the same tracks, on simulated frames.

Both start from the same weighted frames, and the same code refines the peaks of each.
"""

import math
import time

import torch
import torch.nn.functional as F
from common import DEVICE, table

from skyvigil.engine.devices import choose_device
from skyvigil.neo import build_detector
from skyvigil.neo.metrics import match_tracklets
from skyvigil.neo.model import stacking
from skyvigil.neo.model.sweeping import make_plan, sweep
from skyvigil.neo.simulation.sequences import simulate


def sweep_brute_force(scores, plan, rows, level, clip):
    """Reference for `sweep`: loop over velocities and frames, keeping each pixel's maximum sum."""
    velocities = (plan.blocks[:, None] + plan.within).view(-1, 2)
    shifts = (velocities[:, None] * plan.time[:, None]).round().long()
    pad, (height, width) = int(shifts.abs().max()), scores.shape[1:]
    frames = F.pad(scores.clamp(-clip, clip) * plan.share[:, None, None], [pad] * 4)
    best, best_index = torch.full_like(scores[0], -math.inf), torch.zeros_like(scores[0]).int()
    total = torch.empty_like(best)
    for velocity_index, offsets in enumerate((shifts + pad).tolist()):
        total.zero_()
        for frame, (x, y) in zip(frames, offsets, strict=True):
            total += frame[y : y + height, x : x + width]
        best_index.masked_fill_(total > best, velocity_index)
        torch.maximum(best, total, out=best)
    y, x = (best[rows[0] : rows[1]] > level).nonzero().unbind(1)
    y = y + rows[0]
    return torch.column_stack([x, y, velocities[best_index[y, x]], best[y, x]]).float()


def wrap_with_timer(function, device, seconds):
    def call_timed(*arguments):
        torch.accelerator.synchronize() if device != "cpu" else None
        start = time.perf_counter()
        result = function(*arguments)
        torch.accelerator.synchronize() if device != "cpu" else None
        seconds.append(time.perf_counter() - start)
        return result

    return call_timed


def compare_sweeps(frames, seed, device):
    snr = 7.8 / math.sqrt(frames)
    field = {
        "size_px": 1024,
        "stars": 1000,
        "movers": 250,
        "min_travel_px": 15,
        "max_travel_px": 55,
    }
    simulation = simulate(
        **field, frames=frames, min_snr=0.65 * snr, max_snr=1.6 * snr, seed=seed, device=device
    )
    inputs = simulation.sequence.detector_inputs(torch.device(device))
    span_hours = 24 * float(inputs[1][-1] - inputs[1][0])
    detector = build_detector(search="stack", max_rate_px_per_hour=80 / span_hours).to(device)
    detector(*inputs)
    cells, detected_sets = [], []
    for function in (sweep, sweep_brute_force):
        seconds = []
        stacking.sweep = wrap_with_timer(function, device, seconds)
        findings = detector(*inputs)
        mover_indices = match_tracklets(
            findings.tracklet, findings.frame, findings.xy, simulation.truth, 3.0
        ).mover_index
        detected_sets.append(set(mover_indices[mover_indices >= 0].tolist()))
        cells.append(sum(seconds))
    stacking.sweep = sweep
    lost = f"{len(detected_sets[1] - detected_sets[0])} of {len(detected_sets[1])}"
    return [frames, f"{float(findings.stack[2]):.1e}", *cells, lost]


def time_ten_billion_tracks(device):
    plan = make_plan(
        torch.linspace(-0.5, 0.5, 32, device=device).double(),
        torch.ones(32, device=device),
        2.2,
        0.0,
        80.0,
    )
    velocities = len(plan.blocks) * len(plan.within)
    side = math.ceil(math.sqrt(1e10 / velocities))
    scores, seconds = torch.randn(32, side, side, device=device), []
    for _ in range(2):
        wrap_with_timer(sweep, device, seconds)(scores, plan, [0, side], 4.8, 3.5)
    return [32, f"{velocities * side**2:.1e}, of noise", seconds[1], "", ""]


@torch.inference_mode()
def peer():
    device = choose_device(DEVICE).type
    rows = [
        compare_sweeps(4, 1, device),
        compare_sweeps(32, 1, device),
        time_ten_billion_tracks(device),
    ]
    header = "frames | tracks | sweep (s) | brute force (s) | its finds that the sweep lacks"
    return table(header, rows)
