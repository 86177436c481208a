"""scikit-learn's rules for the column names of data frames, without importing any frame library."""

import warnings
from typing import Any

import numpy as np
from numpy.typing import NDArray

from skyvigil.io.errors import UserError, format_name_list

FeatureNames = NDArray[np.object_] | None


def get_feature_names(features: Any) -> FeatureNames:
    """The column names of a pandas or polars frame, or None if it has no string names."""
    columns = list(getattr(features, "columns", ()))
    is_string = [isinstance(column, str) for column in columns]
    if not any(is_string):
        return None
    if not all(is_string):
        raise TypeError(
            "Feature names are only supported if all input features have string names, but X "
            f"has a column named {columns[is_string.index(False)]!r}. Convert the names with "
            "X.columns = X.columns.astype(str)."
        )
    return np.array(columns, dtype=object)


def check_feature_names(names: FeatureNames, expected: FeatureNames, estimator_name: str) -> None:
    """Raise if `names` differ from the `expected` names of the fit; warn if only one is None.

    The messages begin as scikit-learn's do, so that its users' warning filters apply.
    """
    if names is None or expected is None:
        if names is not None:
            message = f"X has feature names, but {estimator_name} was fitted without feature names"
            warnings.warn(message, stacklevel=4)
        elif expected is not None:
            message = (
                f"X does not have valid feature names, but {estimator_name} was fitted with "
                "feature names"
            )
            warnings.warn(message, stacklevel=4)
        return
    if np.array_equal(names, expected):
        return
    lines = ["The feature names should match those that were passed during fit."]
    if unseen := sorted(set(names) - set(expected)):
        lines.append(f"Feature names unseen at fit time: {format_name_list(unseen)}.")
    if missing := sorted(set(expected) - set(names)):
        lines.append(
            f"Feature names seen at fit time, yet now missing: {format_name_list(missing)}."
        )
    if not (unseen or missing):
        lines.append("Feature names must be in the same order as they were in fit.")
    raise UserError(
        "\n".join([*lines, "Select the columns with X[list(model.feature_names_in_)]."])
    )
