"""Partial least squares and support vector machines in torch, with scikit-learn's interface."""

from skyvigil.heads.low_rank import LowRankSVM
from skyvigil.heads.pls import PLSDAClassifier, PLSRegressor
from skyvigil.heads.svm import SVMClassifier, cross_validate_svm

__all__ = ["LowRankSVM", "PLSDAClassifier", "PLSRegressor", "SVMClassifier", "cross_validate_svm"]
