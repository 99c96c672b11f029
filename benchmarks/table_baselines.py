"""CatBoost and scikit-learn baselines with default hyperparameters and standard preprocessing."""

import pandas as pd
from catboost import CatBoostClassifier, CatBoostRegressor
from sklearn.base import BaseEstimator
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
from sklearn.impute import SimpleImputer
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, StandardScaler


def add_preprocessing(X: pd.DataFrame, estimator: BaseEstimator) -> Pipeline:
    """Return `estimator` after imputation and scaling of numeric columns, and one-hot encoding of the others."""
    numeric_columns = X.select_dtypes("number").columns.tolist()
    transformer = make_column_transformer(
        (make_pipeline(SimpleImputer(strategy="median"), StandardScaler()), numeric_columns),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), X.columns.drop(numeric_columns).tolist()),
    )
    return make_pipeline(transformer, estimator)


def make_sklearn_mlp(X: pd.DataFrame, is_classification: bool, seed: int = 0) -> Pipeline:
    """Return scikit-learn's MLP. A regression target is standardized."""
    if is_classification:
        return add_preprocessing(X, MLPClassifier(random_state=seed))
    return add_preprocessing(
        X, TransformedTargetRegressor(MLPRegressor(random_state=seed), transformer=StandardScaler())
    )


def make_gradient_boosting(X: pd.DataFrame, is_classification: bool, seed: int = 0) -> Pipeline:
    """Return scikit-learn's histogram gradient boosting."""
    estimator_class = HistGradientBoostingClassifier if is_classification else HistGradientBoostingRegressor
    return add_preprocessing(X, estimator_class(random_state=seed))


def make_catboost(X: pd.DataFrame, is_classification: bool, seed: int = 0) -> Pipeline:
    """Return CatBoost, which handles missing numeric values and categorical columns natively."""
    categorical_columns = X.columns.drop(X.select_dtypes(["number", "bool"]).columns).tolist()
    estimator_class = CatBoostClassifier if is_classification else CatBoostRegressor
    model = estimator_class(
        random_seed=seed, cat_features=categorical_columns, verbose=False, allow_writing_files=False
    )
    return make_pipeline(FunctionTransformer(lambda table: table.fillna(dict.fromkeys(categorical_columns, ""))), model)
