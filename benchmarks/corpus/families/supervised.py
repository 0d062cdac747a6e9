"""scikit-learn: fitting predictors."""

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor, RandomForestRegressor
from sklearn.kernel_approximation import RBFSampler
from sklearn.linear_model import LogisticRegression, Ridge, SGDRegressor
from sklearn.preprocessing import PolynomialFeatures

INPUT = "matrix"
EDITS = {
    "ridge": ("Ridge()", "Ridge(solver='svd')"),
    "logistic": ("max_iter=10", "max_iter=20"),
    "polynomial": ("data[:, 1:11]", "data[:, 1:21]"),
    "forest": ("max_depth=4", "max_depth=6"),
    "boosting": ("data[:, 1:]", "data[:, 1:9]"),
    "random_features": ("n_components=100", "n_components=400"),
    "online": ("count=64 * 2048", "count=64 * 2048 * 512"),
}


def ridge(path):
    data = np.load(path)
    return Ridge().fit(data[:, 1:], data[:, 0]).coef_


def logistic(path):
    data = np.load(path)
    return LogisticRegression(max_iter=10).fit(data[:, 1:], data[:, 0] > 0).coef_


def polynomial(path):
    data = np.load(path)
    features = PolynomialFeatures(2).fit_transform(data[:, 1:11])
    return Ridge().fit(features, data[:, 0]).coef_


def forest(path):
    data = np.load(path)
    model = RandomForestRegressor(3, max_depth=4, max_features=2)
    return model.fit(data[:, 1:], data[:, 0]).feature_importances_


def boosting(path):
    data = np.load(path)
    return HistGradientBoostingRegressor(max_iter=3).fit(data[:, 1:], data[:, 0]).n_iter_


def random_features(path):
    data = np.load(path)
    features = RBFSampler(n_components=100).fit_transform(data[:, 1:])
    return Ridge().fit(features, data[:, 0]).coef_


def online(path):
    model = SGDRegressor()
    with open(path, "rb") as file:
        file.seek(128)
        while (block := np.fromfile(file, np.float32, count=64 * 2048)).size:
            rows = block.reshape(-1, 64)
            model.partial_fit(rows[:, 1:], rows[:, 0])
    return model.coef_
