"""Training examples for a vetter: the detector's candidates, labelled from ground truth."""

import dataclasses
import math
import random
import time
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Settings
from skyvigil.io.errors import UserError
from skyvigil.io.progress import track_progress
from skyvigil.neo.data.reading import Sequence
from skyvigil.neo.data.truth import Truth
from skyvigil.neo.detectors import build_detector, select_method_settings
from skyvigil.neo.metrics import match_tracklets
from skyvigil.neo.model.candidates import Candidates, select
from skyvigil.neo.model.detector import Findings
from skyvigil.neo.model.maps import apply_maps
from skyvigil.neo.model.vetting import NetworkVetter, track_facts, track_stamps, track_windows
from skyvigil.neo.search import run_detector
from skyvigil.neo.simulation.injection import inject
from skyvigil.neo.simulation.scenarios import simulator_settings
from skyvigil.neo.simulation.sequences import simulate

_MAX_CANDIDATES_PER_CLASS = 60
# With diverse=true: the fractions of sequences with only slow movers, and with search=vote.
_SLOW_SEQUENCE_FRACTION, _VOTE_ONLY_FRACTION = 0.2, 0.3
_FRAME_COUNTS = (3, 3, 4, 4, 4, 4, 5, 5, 6, 8, 11, 16, 32)


class Batch(NamedTuple):
    """The K candidates of one sequence."""

    stamps: Tensor  # (K, 5, 5, 15, 15) float16
    track_features: Tensor  # (K, 17)
    windows: Tensor  # (K, 25 * frames)
    is_real: Tensor  # (K,)
    seconds: Tensor  # (2,) to simulate, and to search


def match_candidates(
    candidates: Candidates, used_indices: Tensor, truth: Truth, match_px: float
) -> Tensor:
    """Return the `(K,)` mover index of each candidate, or -1.

    `used_indices` maps the scene's frames to those of `truth`.
    """
    tracklet, column = candidates.seen.nonzero().unbind(1)
    return match_tracklets(
        tracklet, used_indices[column], candidates.xy[tracklet, column], truth, match_px
    ).mover_index


@dataclass
class Examples(Dataset[Batch]):
    """Example i depends only on `seed` and `first_index + i`, on any worker or rank.

    With `user_frames` (a sequence and its findings), `user_fraction` of the sequences are cropped
    from those frames.
    """

    settings: Settings
    first_index: int
    count: int
    user_frames: tuple[Sequence, Findings] | None = None
    user_fraction: float = 0.5

    def __post_init__(self) -> None:
        options = select_method_settings(self.settings) | {"vet": False, "checkpoint": None}
        self.detector = build_detector(**options)
        self.voter = build_detector(**options | {"search": "vote"})

    def __len__(self) -> int:
        return self.count

    def create_loader(self, worker_count: int, indices: range | None = None) -> DataLoader[Batch]:
        return DataLoader(
            self, None, sampler=indices, num_workers=worker_count, collate_fn=Batch._make
        )

    def _sample_options(self, rng: random.Random, seed: int) -> Settings:
        options = simulator_settings(self.settings) | {"seed": seed, "wcs": False}
        if self.settings["diverse"]:
            frame_count, is_slow = rng.choice(_FRAME_COUNTS), rng.random() < _SLOW_SEQUENCE_FRACTION
            max_snr = rng.choice([12, 16, 25, 80, 300, 3000]) / math.sqrt(frame_count)
            options |= {
                "frames": frame_count,
                "movers": round(4 * 20 ** rng.random()),
                "varied": True,
            }
            options |= {"min_snr": rng.choice([5, 8]) / math.sqrt(frame_count), "max_snr": max_snr}
            options |= {
                "min_travel_px": 3,
                "max_travel_px": 20 if is_slow else 0.4 * options["size_px"],
            }
        return options

    def _sample_user_frames(
        self, user_frames: tuple[Sequence, Findings], options: Settings, rng: random.Random
    ) -> tuple[Sequence, Truth]:
        """Inject movers into cropped user frames, shuffled so that real movers form no tracks."""
        sequence, findings = user_frames
        used = findings.used.nonzero()[:, 0].tolist()
        sampled_indices = sorted(rng.sample(used, min(len(used), options["frames"])))
        order = sampled_indices
        while order in (sampled_indices, sampled_indices[::-1]):
            order = rng.sample(sampled_indices, len(sampled_indices))
        height, width = sequence.pixels.shape[1:]
        centre = findings.to_canvas[sampled_indices, :1]
        corners = apply_maps(findings.to_canvas[sampled_indices], 0 * centre)[:, 0]
        side_px = options["size_px"] + 3 * int(
            (corners - corners.median(0)[0]).norm(dim=1).quantile(0.7)
        )
        top, left = (rng.randint(0, max(0, size - side_px)) for size in (height, width))
        frames = [
            dataclasses.replace(
                sequence.frames[t], mjd=sequence.frames[time_index].mjd, solution=None
            )
            for t, time_index in zip(order, sampled_indices, strict=True)
        ]
        maps = {name: getattr(findings, name)[order].clone() for name in ("to_canvas", "to_frame")}
        maps["to_canvas"][:, 0] -= torch.tensor([left, top])
        maps["to_frame"][:, 2] -= torch.tensor([left, top])
        frame_values = {
            name: getattr(findings, name)[order]
            for name in ("used", "transparency", "fwhm_px", "depth_counts")
        }
        crop = Sequence(frames, sequence.pixels[order, top : top + side_px, left : left + side_px])
        return inject(crop, findings._replace(**maps, **frame_values), options)

    @torch.no_grad()
    def __getitem__(self, index: int) -> Batch:
        # An odd multiplier is one-to-one in 32 bits, which is all the seed that torch keeps.
        seed = (self.settings["seed"] * 2654435761 + self.first_index + index) % 2**32
        rng, start_time = random.Random(f"examples {seed}"), time.perf_counter()
        options, device = self._sample_options(rng, seed), choose_device(self.settings["device"])
        if self.user_frames and rng.random() < self.user_fraction:
            sequence, truth = self._sample_user_frames(self.user_frames, options, rng)
        else:
            simulation = simulate(**options)
            sequence, truth = simulation.sequence, simulation.truth
        simulated_time = time.perf_counter()
        detector = (
            self.voter
            if self.settings["diverse"] and rng.random() < _VOTE_ONLY_FRACTION
            else self.detector
        )
        _, _, _, alignment, scene, matched, hours = detector.register(
            *sequence.detector_inputs(device)
        )
        frames = self.settings["frames"]
        shapes = (0, 5, 5, 15, 15), (0, 17), (0, 25 * frames), (0,)
        parts = [torch.zeros(shape, device=device) for shape in shapes]
        if scene is not None and matched is not None:
            candidates = detector.propose(scene, matched, hours).candidates
            if len(candidates.shape):
                used = alignment.used.nonzero()[:, 0]
                is_real = match_candidates(candidates, used, truth, max(3.0, scene.fwhm_px)) >= 0
                class_indices = [mask.nonzero()[:, 0].tolist() for mask in (is_real, ~is_real)]
                kept_indices = [
                    k
                    for indices in class_indices
                    for k in rng.sample(indices, min(len(indices), _MAX_CANDIDATES_PER_CLASS))
                ]
                track_features, candidates = (
                    track_facts(scene, candidates)[kept_indices],
                    select([candidates], used.new_tensor(kept_indices)),
                )
                stamps = track_stamps(scene, matched, candidates)
                parts = [
                    stamps,
                    track_features,
                    track_windows(scene, candidates, frames),
                    is_real[kept_indices].float(),
                ]
        seconds = torch.tensor([simulated_time - start_time, time.perf_counter() - simulated_time])
        return Batch(parts[0].half(), parts[1], parts[2], parts[3], seconds)


def register_user_frames(sequence: Sequence, settings: Settings) -> tuple[Sequence, Findings]:
    detector = build_detector(align=settings["align"], search="vote", vet=False)
    return sequence, run_detector(detector, sequence, choose_device(settings["device"]))


def concatenate_batches(batches: list[Batch]) -> Batch:
    return Batch(*(torch.cat(parts) for parts in zip(*batches, strict=True)))


def collect_batches(examples: Examples, description: str) -> list[Batch]:
    loader = examples.create_loader(get_worker_count(examples.settings))
    # Clone, because each tensor from a worker process keeps a file descriptor open.
    return [
        Batch(*(part.clone() for part in batch))
        for batch in track_progress(loader, description, len(examples))
    ]


def get_worker_count(settings: Settings) -> int:
    """Return the number of data loader workers. With a GPU, the main process makes the examples."""
    if choose_device(settings["device"]).type != "cpu":
        return 0
    if settings["workers"] is None:
        return min(16, torch.get_num_threads()) if settings["sequences"] >= 50 else 0
    return int(settings["workers"])


@torch.no_grad()
def predict_log_odds(vetter: NetworkVetter, batch: Batch) -> Tensor:
    if not len(batch.stamps):
        raise UserError("The detector proposed no candidates. Raise sequences= or movers=.")
    blocks = zip(batch.stamps.split(256), batch.track_features.split(256), strict=True)
    return torch.cat(
        [vetter.steady_odds(stamps.float(), track_features) for stamps, track_features in blocks]
    )
