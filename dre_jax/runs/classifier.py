"""The ensemble as a scikit-learn estimator."""

from typing import Any

import numpy as np
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.utils.validation import check_is_fitted

from dre_jax import terminal
from dre_jax.config.fields import ConfigLike, given_fields
from dre_jax.runs.fit import fit


class Classifier(ClassifierMixin, BaseEstimator):
    """``X`` is whatever `fit` takes as images, and ``config`` is as there.

    No test split is held out, since scikit-learn does the testing. The result is ``ensemble_``.
    """

    def __init__(self, config: ConfigLike = None) -> None:
        self.config = config

    def fit(self, X: Any, y: Any) -> "Classifier":
        self.classes_, labels = np.unique(y, return_inverse=True)
        with terminal.silenced():
            self.ensemble_ = fit(
                {"data.test_size": 0} | given_fields(self.config), data=(X, labels)
            )
        return self

    def predict_proba(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.ensemble_.predict_proba(X)

    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        return self.classes_[self.ensemble_.predict(X).label.astype(int)]
