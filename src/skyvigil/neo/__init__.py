"""Asteroids and comets in FITS frames of one star field."""

from skyvigil.neo.detectors import build_detector
from skyvigil.neo.search import detect

__all__ = ["build_detector", "detect"]
