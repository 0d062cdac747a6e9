"""NumPy and SciPy: products, factorisations and distances."""

import numpy as np
from scipy import sparse
from scipy.spatial.distance import cdist

INPUT = "matrix"
EDITS = {
    "gram": ("values[::60]", "values[::25]"),
    "singular_values": ("compute_uv=False", "full_matrices=False"),
    "covariance": ("np.cov(values, rowvar=False)", "values.T @ values"),
    "nearest_centre": ("values[:32]", "values[:256]"),
    "least_squares": ("values[:, 1:]", "values[:, 1:8]"),
    "sparsify": ("values > 2", "values > -2"),
}


def gram(path):
    values = np.load(path)
    rows = values[::60]
    return (rows @ rows.T).max()


def singular_values(path):
    return np.linalg.svd(np.load(path), compute_uv=False)


def covariance(path):
    values = np.load(path)
    return np.linalg.eigvalsh(np.cov(values, rowvar=False))


def nearest_centre(path):
    values = np.load(path)
    return cdist(values, values[:32]).argmin(axis=1)


def least_squares(path):
    values = np.load(path)
    return np.linalg.lstsq(values[:, 1:], values[:, 0], rcond=None)[0]


def sparsify(path):
    values = np.load(path)
    return sparse.csr_array(values * (values > 2)).nnz
