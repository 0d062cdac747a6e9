"""NumPy: element-wise work and reductions."""

import numpy as np

INPUT = "matrix"
EDITS = {
    "standardise": ("np.load(path)", "np.load(path).astype(np.float64)"),
    "column_sums": ("count=65536", "count=65536 * 1024"),
    "sort_order": ("np.argsort(values, axis=None)", "np.sort(values, axis=None)"),
    "spectrum": ("np.fft.rfft(values, axis=0)", "np.fft.fft(values.astype(np.complex128), axis=0)"),
    "augment": ("range(4)", "range(12)"),
    "histogram": ("bins=64", "bins=256"),
    "as_lists": ("values.tolist()", "list(values)"),
}


def standardise(path):
    values = np.load(path)
    return ((values - values.mean(axis=0)) / values.std(axis=0)).max()


def column_sums(path):
    total = 0.0
    with open(path, "rb") as file:
        file.seek(128)
        while (block := np.fromfile(file, np.float32, count=65536)).size:
            total += block.sum()
    return total


def sort_order(path):
    values = np.load(path)
    return np.argsort(values, axis=None)[-1]


def spectrum(path):
    values = np.load(path)
    return np.abs(np.fft.rfft(values, axis=0)).mean()


def augment(path):
    values = np.load(path)
    return np.concatenate([values + shift for shift in range(4)]).mean()


def histogram(path):
    return np.histogram(np.load(path), bins=64)


def as_lists(path):
    values = np.load(path)
    return len(values.tolist())
