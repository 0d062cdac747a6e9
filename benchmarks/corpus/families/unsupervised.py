"""scikit-learn: clustering, projections and text features."""

import numpy as np
from sklearn.cluster import AgglomerativeClustering, KMeans, MiniBatchKMeans
from sklearn.decomposition import PCA
from sklearn.metrics import pairwise_distances
from sklearn.mixture import GaussianMixture

INPUT = "matrix"
EDITS = {
    "kmeans": ("max_iter=3", "max_iter=3, copy_x=False"),
    "mini_batches": ("batch_size=1024", "batch_size=2048"),
    "components": ("PCA(8)", "PCA(48, svd_solver='full')"),
    "distances": ("[::80]", "[::30]"),
    "mixture": ("np.load(path)", "np.load(path).astype(np.float64)"),
    "hierarchy": ("[::100]", "[::40]"),
}


def kmeans(path):
    return KMeans(8, n_init=1, max_iter=3).fit(np.load(path)).inertia_


def mini_batches(path):
    return MiniBatchKMeans(8, batch_size=1024, max_iter=1).fit(np.load(path)).inertia_


def components(path):
    return PCA(8).fit_transform(np.load(path)).std()


def distances(path):
    return pairwise_distances(np.load(path)[::80]).mean()


def mixture(path):
    model = GaussianMixture(4, covariance_type="diag", max_iter=2, init_params="random")
    return model.fit(np.load(path)).means_


def hierarchy(path):
    return AgglomerativeClustering(5).fit(np.load(path)[::100]).labels_
