"""The simulator's settings: their limits, and random draws of them."""

import math
import random

from skyvigil.engine.settings import Choice, Number, Settings, validate_options
from skyvigil.io.errors import UserError
from skyvigil.neo.data.reading import MAX_FRAMES
from skyvigil.neo.simulation import physics

RULES: dict[str, Number | Choice] = {
    "frames": Number(3, MAX_FRAMES, whole=True),
    "size_px": Number(32, 16384, whole=True),
    "interval_s": Number(0.01, 1e7),
    "cadence_jitter": Number(0, 0.99),
    "exposure_s": Number(1e-3, 1e5),
    "wcs": Choice(),
    "varied": Choice(),
    "movers": Number(0, 1e5, whole=True),
    "min_snr": Number(0.01, 1e6),
    "max_snr": Number(0.01, 1e6),
    "min_travel_px": Number(0, 1e5),
    "max_travel_px": Number(0, 1e5),
    "light_curve_mag": Number(0, 3),
    "comet_share": Number(0, 1),
    "stars": Number(0, 5e6, whole=True),
    "variable_share": Number(0, 1),
    "galaxies": Number(0, 1e6, whole=True),
    "fwhm_px": Number(0.8, 30),
    "moffat_beta": Number(1.5, 50, optional=True),
    "ellipticity": Number(0, 0.5),
    "seeing_change": Number(0, 0.6),
    "cloud_mag": Number(0, 5),
    "sky_counts": Number(0, 1e9),
    "gradient": Number(0, 1),
    "read_noise": Number(0.01, 1e4),
    "full_well": Number(1000),
    "pixel_arcsec": Number(1e-3, 600),
    "dither_px": Number(0, 1e4),
    "drift_px": Number(0, 1e4),
    "rotation_deg": Number(0, 180),
    "spikes": Choice(),
    "ghosts": Number(0, 1000, whole=True),
    "satellites": Number(0, 100),
    "hot_pixel_fraction": Number(0, 0.2),
    "unruly_share": Number(0, 1),
    "hot_columns": Number(0, 1000, whole=True),
    "pattern_noise": Number(0, 10),
    "dust": Number(0, 1e4, whole=True),
    "smoothing": Number(0, 0.25),
    "cosmic_rays_per_megapixel": Number(0, 1e5),
    "aperture_m": Number(1e-3, 100, optional=True),
    "band": Choice(tuple(physics.BANDS_M)),
    "throughput": Number(1e-6, 1),
    "sky_mag_arcsec2": Number(0, 40),
    "sky_mjy_sr": Number(0),
    "dark_electrons_s": Number(0),
    "min_radius_m": Number(0.01),
    "max_radius_m": Number(0.01),
    "min_distance_au": Number(1e-5, 1000),
    "max_distance_au": Number(1e-5, 1000),
    "sun_au": Number(0.01, 1000, optional=True),
    "phase_deg": Number(0, 150),
    "albedo": Number(0.005, 1),
    "slope": Number(0, 0.6),
    "beaming": Number(0.5, 3.2),
    "speed_km_s": Number(0, 1000, optional=True),
}


def check_simulator(settings: Settings) -> None:
    validate_options(settings, RULES)
    for key in ("snr", "travel_px", "radius_m", "distance_au"):
        low, high = settings[f"min_{key}"], settings[f"max_{key}"]
        if low > high:
            raise UserError(f"min_{key}={low} is above max_{key}={high}; set both.")
    if settings["band"] == "thermal" and settings["aperture_m"] is None:
        raise UserError("band=thermal needs a telescope. Set aperture_m=.")


def simulator_settings(settings: Settings) -> Settings:
    """The part of a verb's settings that makes a sequence."""
    return {key: settings[key] for key in (*RULES, "seed", "device")}


def varied_settings(settings: Settings) -> Settings:
    """A telescope, a sky and their flaws, drawn from the seed. Sizes and movers are as given."""
    draw = random.Random(settings["seed"])

    def decades(low: float, high: float) -> float:
        return math.exp(draw.uniform(math.log(low), math.log(high)))

    def sometimes(chance: float, value: float) -> float:
        return value if draw.random() < chance else 0

    fwhm_px, megapixels = decades(1.6, 5.5), settings["size_px"] ** 2 / 1e6
    stars = max(25, round(megapixels * decades(200, 12000) * min(1, 3 / fwhm_px) ** 2))
    return settings | {
        "cadence_jitter": draw.choice([0.02, 0.2, 0.6, 0.95]),
        "exposure_s": settings["interval_s"] * decades(0.03, 0.8),
        "light_curve_mag": sometimes(0.5, draw.uniform(0, 0.4)),
        "comet_share": 0.04,
        "stars": stars,
        "variable_share": 0.05,
        "galaxies": round(stars * sometimes(0.7, draw.uniform(0, 0.4))),
        "fwhm_px": fwhm_px,
        "moffat_beta": sometimes(0.75, draw.uniform(2.4, 5)) or None,
        "ellipticity": sometimes(0.6, draw.uniform(0, 0.2)),
        "seeing_change": decades(0.03, 0.35),
        "cloud_mag": sometimes(0.5, decades(0.05, 1.2)),
        "sky_counts": decades(50, 10000),
        "gradient": decades(0.005, 0.2),
        "read_noise": decades(2, 15),
        "dither_px": sometimes(0.8, decades(0.3, 20)),
        "drift_px": sometimes(0.45, decades(3, 60)),
        "rotation_deg": sometimes(0.7, decades(0.02, 3)),
        "spikes": draw.random() < 0.5,
        "ghosts": int(sometimes(0.4, draw.randint(1, 4))),
        "satellites": sometimes(0.4, decades(0.05, 0.6)),
        "hot_pixel_fraction": decades(2e-5, 1e-2),
        "unruly_share": draw.uniform(0, 0.3),
        "hot_columns": int(sometimes(0.4, draw.randint(1, 4))),
        "pattern_noise": sometimes(0.45, decades(0.15, 1.5)),
        "dust": round(sometimes(0.3, megapixels * decades(20, 400))),
        "smoothing": sometimes(0.2, draw.uniform(0.05, 0.22)),
        "cosmic_rays_per_megapixel": decades(10, 800),
    }
