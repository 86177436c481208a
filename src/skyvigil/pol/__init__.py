"""The pattern of life of geostationary satellites."""

from skyvigil.pol.data.reading import read_histories
from skyvigil.pol.predictor import Marked, load_marker, predict

__all__ = ["Marked", "load_marker", "predict", "read_histories"]
