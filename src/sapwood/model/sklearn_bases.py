"""scikit-learn's base classes and `clone`.

Importing scikit-learn takes as long as all the rest of `sapwood predict`. A command that passes no estimator to it
clears `environment.uses_sklearn` first, and its estimators get the minimal bases below. Python programs never do.
"""

from copy import deepcopy
from typing import TYPE_CHECKING, Self

from sapwood.model.parameters import get_parameter_types
from sapwood.runtime import environment

__all__ = [
    "BaseEstimator",
    "ClassifierMixin",
    "ClusterMixin",
    "OutlierMixin",
    "RegressorMixin",
    "TransformerMixin",
    "clone",
]

if TYPE_CHECKING or environment.uses_sklearn:
    from sklearn.base import (
        BaseEstimator,
        ClassifierMixin,
        ClusterMixin,
        OutlierMixin,
        RegressorMixin,
        TransformerMixin,
        clone,
    )
else:

    class BaseEstimator:
        def get_params(self, deep: bool = True) -> dict[str, object]:
            return {name: getattr(self, name) for name in sorted(get_parameter_types(type(self)))}

        def set_params(self, **parameters: object) -> Self:
            vars(self).update(parameters)
            return self

    class ClassifierMixin: ...

    class ClusterMixin: ...

    class OutlierMixin: ...

    class RegressorMixin: ...

    class TransformerMixin: ...

    def clone[Estimator: BaseEstimator](estimator: Estimator) -> Estimator:
        return type(estimator)(**deepcopy(estimator.get_params()))
