"""How bright an asteroid is, and how many electrons a telescope collects from it."""

import math

import torch
from torch import Tensor

from skyvigil.engine.settings import Settings
from skyvigil.io.errors import UserError

AU_M = 1.495978707e11
_LIGHT_M_S = 299792458.0
_SECOND_RADIATION_M_K = 1.438776877e-2
_STEFAN_W_M2_K4 = 5.670374419e-8
_SUNLIGHT_W_M2 = 1361.0
_SUN_K, _SUN_RADIUS_M, _SUN_V_MAG = 5772.0, 6.957e8, -26.76
_EMISSIVITY = 0.9
_ARCSEC_RAD = math.pi / 648000
BANDS_M = {"visible": (0.4e-6, 0.8e-6), "thermal": (6e-6, 10e-6)}


def absolute_magnitude(radius_m: Tensor, albedo: float) -> Tensor:
    return 5 * torch.log10(1329e3 / (2 * radius_m * math.sqrt(albedo)))


def apparent_magnitude(
    absolute: Tensor, slope: Tensor | float, sun_au: Tensor, observer_au: Tensor, phase_rad: Tensor
) -> Tensor:
    """V in the H-G system of Bowell et al. (1989)."""
    half = (phase_rad / 2).tan()
    phase = (1 - slope) * (-3.33 * half**0.63).exp() + slope * (-1.87 * half**1.22).exp()
    return absolute + 5 * torch.log10(sun_au * observer_au) - 2.5 * torch.log10(phase)


def photon_radiance(kelvin: Tensor, band_m: tuple[float, float]) -> Tensor:
    """Photons per s, m^2 and steradian from a black body."""
    metres = torch.linspace(*band_m, 65, dtype=torch.float64, device=kelvin.device)
    planck = (
        2 * _LIGHT_M_S / metres**4 / (_SECOND_RADIATION_M_K / (metres * kelvin[..., None])).expm1()
    )
    return torch.trapezoid(planck, metres)


def reflected_photons(v_mag: Tensor, band_m: tuple[float, float]) -> Tensor:
    """Photons per s and m^2 from a source of the Sun's colour."""
    sun = photon_radiance(v_mag.new_tensor(_SUN_K), band_m) * math.pi * (_SUN_RADIUS_M / AU_M) ** 2
    return sun * 10 ** (-0.4 * (v_mag - _SUN_V_MAG))


def thermal_photons(
    radius_m: Tensor,
    bond_albedo: float,
    beaming: float,
    sun_au: Tensor,
    observer_au: Tensor,
    phase_rad: Tensor,
    band_m: tuple[float, float],
) -> Tensor:
    """`(N,)` photons per s and m^2, by the near-Earth asteroid thermal model (Harris 1998)."""
    absorbed = (1 - bond_albedo) * _SUNLIGHT_W_M2 / sun_au**2
    noon_k = (absorbed / (beaming * _EMISSIVITY * _STEFAN_W_M2_K4)) ** 0.25
    angle = ((torch.arange(24, device=radius_m.device) + 0.5) / 24 - 0.5).double() * math.pi
    latitude, longitude = angle[:, None], angle
    kelvin = noon_k[:, None, None] * (latitude.cos() * longitude.cos()) ** 0.25
    facing = latitude.cos() ** 2 * (longitude - phase_rad[:, None, None]).cos().clamp_min(0)
    radiance = torch.cat([photon_radiance(part, band_m) for part in kelvin.split(256)])
    total = (radiance * facing).sum((1, 2)) * (math.pi / 24) ** 2
    return _EMISSIVITY * total * (radius_m / (observer_au * AU_M)) ** 2


def _collected(settings: Settings) -> float:
    """Electrons in one exposure for one photon per s and m^2."""
    area_m2 = math.pi * settings["aperture_m"] ** 2 / 4
    return float(area_m2 * settings["throughput"] * settings["exposure_s"])


def zero_point_mag(settings: Settings) -> float:
    """The V magnitude that gives one electron in the visible band."""
    photons = reflected_photons(torch.zeros((), dtype=torch.float64), BANDS_M["visible"])
    return 2.5 * math.log10(float(photons) * _collected(settings))


def background_electrons(settings: Settings) -> float:
    """Sky and dark current in one pixel and exposure."""
    pixel_arcsec2, (short_m, long_m) = settings["pixel_arcsec"] ** 2, BANDS_M["thermal"]
    if settings["band"] == "visible":
        sky = 10 ** (0.4 * (zero_point_mag(settings) - settings["sky_mag_arcsec2"])) * pixel_arcsec2
    else:
        # 1 MJy/sr is 1e-20 W per m^2, Hz and sr; a flat spectrum has that over h photons an e-fold.
        radiance = settings["sky_mjy_sr"] * 1e-20 / 6.62607015e-34 * math.log(long_m / short_m)
        sky = radiance * pixel_arcsec2 * _ARCSEC_RAD**2 * _collected(settings)
    return float(sky + settings["dark_electrons_s"] * settings["exposure_s"])


def asteroid_electrons(radius_m: Tensor, observer_au: Tensor, settings: Settings) -> Tensor:
    """`(N,)` electrons in one exposure. Without `sun_au`, the observer is 1 AU from the Sun."""
    phase = torch.full_like(radius_m, math.radians(settings["phase_deg"]))
    sun_au = observer_au * phase.cos() + (1 - (observer_au * phase.sin()) ** 2).sqrt()
    if settings["sun_au"] is not None:
        sun_au = torch.full_like(radius_m, settings["sun_au"])
    elif not (sun_au > 0).all():
        raise UserError("From 1 AU, no asteroid that far shows that phase_deg. Set sun_au=.")
    albedo, slope, band_m = settings["albedo"], settings["slope"], BANDS_M[settings["band"]]
    v_mag = apparent_magnitude(
        absolute_magnitude(radius_m, albedo), slope, sun_au, observer_au, phase
    )
    photons = reflected_photons(v_mag, band_m)
    if settings["band"] == "thermal":
        bond = albedo * (0.290 + 0.684 * slope)
        photons += thermal_photons(
            radius_m, bond, settings["beaming"], sun_au, observer_au, phase, band_m
        )
    return photons * _collected(settings)


def rate_px_per_s(observer_au: Tensor, settings: Settings) -> Tensor:
    rad_per_s: Tensor = 1e3 * settings["speed_km_s"] / (observer_au * AU_M)
    return rad_per_s / _ARCSEC_RAD / float(settings["pixel_arcsec"])
