"""One simulated observing run, from its times and weather to its pixels."""

import math

import torch
from torch import Tensor

from skyvigil.engine.devices import choose_device
from skyvigil.engine.settings import Settings
from skyvigil.io.errors import UserError
from skyvigil.neo.data.truth import Truth
from skyvigil.neo.model.filters import blur
from skyvigil.neo.model.maps import inside
from skyvigil.neo.simulation import artefacts, physics
from skyvigil.neo.simulation.rendering import (
    Dice,
    add_sources,
    add_trails,
    flux_per_snr,
    trail_loss,
)

_BIAS = 100.0


class Run:
    """One sequence's times, pointings and weather. Sky places are measured from the centre."""

    def __init__(self, settings: Settings) -> None:
        self.settings, count = settings, settings["frames"]
        self.dice = dice = Dice(settings["seed"], choose_device(settings["device"]))
        steps_s = settings["interval_s"] * (
            1 + settings["cadence_jitter"] * dice.uniform(-1, 1, count)
        )
        self.seconds = steps_s.cumsum(0).round(decimals=3)
        self.span_s = float(self.seconds[-1] - self.seconds[0])
        self.phase = ((self.seconds - self.seconds[0]) / self.span_s - 0.5)[:, None]
        drift = settings["drift_px"] * dice.directions(1) * self.phase
        self.shifts = dice.places(settings["dither_px"], count, 1) + drift
        self.turns = torch.exp(
            1j * dice.uniform(-1, 1, count, 1) * math.radians(settings["rotation_deg"])
        )
        self.seeing = settings["fwhm_px"] * (
            1 + settings["seeing_change"] * dice.uniform(-1, 1, count, 1)
        )
        self.shear = settings["ellipticity"] * (
            0.6 * dice.directions(1) + 0.4 * dice.directions(count, 1)
        )
        self.beta = settings["moffat_beta"] or math.inf
        dimming = settings["cloud_mag"] * dice.uniform(0, 1, count, 1).square()
        self.clearness = 10 ** (-0.4 * (dimming - dimming.median()))
        is_physical = settings["aperture_m"] is not None
        self.sky = physics.background_electrons(settings) if is_physical else settings["sky_counts"]
        self.noise = math.sqrt(self.sky + settings["read_noise"] ** 2)
        self.unit_flux = flux_per_snr(settings["fwhm_px"], self.noise, self.beta)
        if self.sky * (1 + settings["gradient"]) > 0.9 * settings["full_well"]:
            raise UserError(
                f"The sky alone, at {self.sky:,.0f} electrons a pixel, would saturate. Shorten "
                "exposure_s= or raise full_well=."
            )

    def on_frames(self, place: Tensor) -> Tensor:
        centre: complex = (self.settings["size_px"] - 1) / 2 * (1 + 1j)
        pixels: Tensor = place * self.turns + self.shifts + centre
        return pixels

    def add_static_sky(self, images: Tensor) -> None:
        settings, dice, size = self.settings, self.dice, self.settings["size_px"]
        tilt = math.radians(min(settings["rotation_deg"], 45))
        wander = settings["dither_px"] + settings["drift_px"] / 2
        half = (size / 2 + wander) * (math.cos(tilt) + math.sin(tilt)) + 10

        def population(key: str, faintest_snr: float) -> tuple[Tensor, Tensor]:
            number = round(settings[key] * (2 * half / size) ** 2)
            # Counts grow by about 2.2 times a magnitude.
            flux = faintest_snr * self.unit_flux * dice.uniform(1e-9, 1, number) ** (-1 / 0.85)
            return self.on_frames(dice.places(half, number)), flux.clamp_max(3e7)

        stars, flux = population("stars", 3.0)
        varies = dice.uniform(0, 1, len(flux)) < settings["variable_share"]
        swing = dice.decades(0.03, 0.8, len(flux)) * varies
        light = flux * self.clearness * self.waves(swing)
        add_sources(images, stars, light, self.seeing, self.beta, self.shear)
        if settings["spikes"]:
            peaks = flux / settings["fwhm_px"] ** 2
            artefacts.add_spikes(images, dice, stars, peaks, self.seeing, self.noise)
        galaxies, flux = population("galaxies", 1.0)
        sizes = (
            settings["fwhm_px"] * dice.decades(0.3, 1.5, len(flux)) * (flux / self.unit_flux) ** 0.2
        )
        shear = dice.uniform(0, 0.45, len(flux)) * dice.directions(len(flux)) * self.turns**2
        add_sources(images, galaxies, flux * self.clearness, self.seeing.hypot(sizes), 3.0, shear)

    def waves(self, amplitude_mag: Tensor) -> Tensor:
        """`(T, N)` factors on the flux of sources that vary."""
        number = len(amplitude_mag)
        angle = self.dice.decades(2, 30, number) * self.phase + self.dice.uniform(0, 7, number)
        return torch.pow(10, 0.4 * amplitude_mag * angle.sin())

    def add_movers(self, images: Tensor) -> Truth:
        settings, dice, number = self.settings, self.dice, self.settings["movers"]
        travel = dice.uniform(settings["min_travel_px"], settings["max_travel_px"], number)
        properties = {}
        if settings["aperture_m"] is not None:
            properties = {
                key: dice.decades(settings[f"min_{key}"], settings[f"max_{key}"], number)
                for key in ("radius_m", "distance_au")
            }
            if settings["speed_km_s"] is not None:
                travel = physics.rate_px_per_s(properties["distance_au"], settings) * self.span_s
        motion = travel * dice.directions(number)
        trail = motion * min(settings["exposure_s"] / self.span_s, 1 / (len(images) - 1))
        per_snr = self.unit_flux / trail_loss(trail.abs(), settings["fwhm_px"], self.beta)
        # A comet's coma spreads its light, which would lower the ratio in proportion.
        coma = dice.uniform(1.4, 3, number).where(
            dice.uniform(0, 1, number) < settings["comet_share"], 1.0
        )
        flux = dice.decades(settings["min_snr"], settings["max_snr"], number) * per_snr * coma
        if properties:
            flux = physics.asteroid_electrons(
                properties["radius_m"], properties["distance_au"], settings
            )
        size = settings["size_px"]
        room = (size / 2 - settings["dither_px"] - 10 - travel / 2).clamp_min(size / 8)
        place = self.on_frames(dice.places(1, number) * room + motion * self.phase)
        light = (
            flux
            * self.clearness
            * self.waves(settings["light_curve_mag"] * dice.uniform(0, 1, number))
        )
        add_trails(
            images, place, trail * self.turns, light, self.seeing * coma, self.beta, self.shear
        )
        xy = torch.view_as_real(place).transpose(0, 1).cpu()
        xy = xy.masked_fill(~inside(xy, size, size)[:, :, None], math.nan)
        properties |= {"snr": flux / per_snr / coma, "travel_px": travel}
        names = [f"mover_{k + 1}" for k in range(number)]
        return Truth(names, xy, xy[..., 0].isfinite(), {k: v.cpu() for k, v in properties.items()})

    def expose(self) -> tuple[Tensor, Truth]:
        settings, dice, noise = self.settings, self.dice, self.noise
        count, size = settings["frames"], settings["size_px"]
        images = torch.zeros(count, size, size, device=dice.device)
        artefacts.add_sky(images, dice, self.sky / self.clearness[:, 0] ** 0.3, settings)
        self.add_static_sky(images)
        truth = self.add_movers(images)
        artefacts.add_ghosts(images, dice, settings["ghosts"], self.shifts[:, 0], noise)
        streaks = dice.count(settings["satellites"] * count)
        artefacts.add_satellites(images, dice, streaks, self.seeing, noise)
        artefacts.add_hot_pixels(images, dice, noise, settings)
        for block in images.view(-1).split(1 << 18 if images.is_cpu else 1 << 27):
            block.addcmul_(
                (block + settings["read_noise"] ** 2).clamp_min_(0).sqrt_(), dice.normal(len(block))
            )
        artefacts.add_pattern(images, dice, noise, settings)
        artefacts.add_cosmic_rays(images, dice, noise, settings)
        if spill := settings["smoothing"]:
            kernel = images.new_tensor([[spill, 1 - 2 * spill, spill]])
            images[:, 1:-1, 1:-1] = blur(images, kernel, kernel)
        return images.add_(_BIAS).round_().clamp_(0, settings["full_well"]), truth
