"""scikit-learn's estimator interface, without importing scikit-learn at module load."""

import dataclasses
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from skyvigil.heads.feature_names import FeatureNames, check_feature_names, get_feature_names
from skyvigil.heads.validation import convert_to_matrix, convert_to_numpy
from skyvigil.io.errors import UserError, create_unknown_name_error


@dataclasses.dataclass(eq=False)
class Estimator:
    """Parameters are the dataclass's fields. Fitting sets `module_`, an exportable `nn.Module`."""

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def set_params(self, **params: Any) -> Self:
        for name, value in params.items():
            if name not in self.get_params():
                raise create_unknown_name_error("parameter", name, self.get_params())
            setattr(self, name, value)
        return self

    def _store_feature_names(self, names: FeatureNames) -> None:
        """Set `feature_names_in_`; a fit without names deletes those of an earlier fit."""
        if names is None:
            vars(self).pop("feature_names_in_", None)
        else:
            self.feature_names_in_ = names

    def _validate_features(self, x: Any) -> Tensor:
        """`x` in the type and on the device of the fitted model."""
        fitted, name = vars(self), type(self).__name__
        if "module_" not in fitted:
            from sklearn.exceptions import NotFittedError

            raise NotFittedError(f"This {name} is not fitted yet. Call fit first.")
        expected_names = fitted.get("feature_names_in_")
        check_feature_names(get_feature_names(x), expected_names, name)
        matrix, expected_count = convert_to_matrix(x), fitted["n_features_in_"]
        if matrix.shape[1] != expected_count:
            raise UserError(
                f"X has {matrix.shape[1]} features, but {name} is expecting {expected_count} "
                "features as input."
            )
        return matrix.to(next(fitted["module_"].buffers()))

    def __sklearn_tags__(self) -> Any:
        # Only scikit-learn calls this method, so the import is already loaded.
        from sklearn import utils

        is_classifier = isinstance(self, Classifier)
        return utils.Tags(
            "classifier" if is_classifier else "regressor",
            utils.TargetTags(True, multi_output=not is_classifier),
            utils.TransformerTags() if hasattr(self, "transform") else None,
            utils.ClassifierTags() if is_classifier else None,
            None if is_classifier else utils.RegressorTags(),
        )


class Classifier(Estimator):
    classes_: NDArray[Any]

    def _predict_codes(self, x: Tensor) -> Tensor:
        raise NotImplementedError

    def predict(self, x: Any) -> Any:
        """The class of each row: a tensor for a tensor, if the classes are numbers."""
        with torch.no_grad():
            codes = self._predict_codes(self._validate_features(x))
        labels = self.classes_[codes.cpu().numpy()]
        is_tensor = isinstance(x, Tensor) and labels.dtype.kind in "biuf"
        return torch.as_tensor(labels, device=x.device) if is_tensor else labels

    def score(self, x: Any, y: Any, sample_weight: Any = None) -> float:
        """The accuracy of `predict`."""
        return float(
            np.average(
                convert_to_numpy(self.predict(x)) == convert_to_numpy(y).ravel(),
                weights=sample_weight,
            )
        )
