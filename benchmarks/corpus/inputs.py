"""Seeded input files of about a given size."""

import numpy as np
import pandas as pd
from PIL import Image

SUFFIXES = {"table": ".csv", "matrix": ".npy", "image": ".jpg", "text": ".txt"}


def make_input(folder, kind, megabytes):
    path = folder / f"{kind}-{megabytes}{SUFFIXES[kind]}"
    if not path.exists():
        globals()[f"_{kind}"](path, megabytes * 10**6, np.random.default_rng(megabytes))
    return path


def _sentences(rng, count, length):
    letters = np.array(list("abcdefghijklmnopqrstuvwxyz"))
    words = np.array(["".join(rng.choice(letters, rng.integers(3, 9))) for _ in range(20_000)])
    return [" ".join(row) for row in words[rng.integers(len(words), size=(count, length))]]


def _table(path, size, rng):
    rows = size // 70
    days = pd.date_range("2024-01-01", periods=365).strftime("%Y-%m-%d")
    columns = {
        "id": np.arange(rows),
        "customer": rng.integers(rows // 4, size=rows),
        "city": [f"city{number}" for number in rng.integers(120, size=rows)],
        "day": rng.choice(days, rows),
        "amount": rng.uniform(0, 100, rows).round(2),
        "note": _sentences(rng, rows, 5),
    }
    pd.DataFrame(columns).to_csv(path, index=False)


def _matrix(path, size, rng):
    np.save(path, rng.standard_normal((size // 256, 64), dtype=np.float32))


def _image(path, size, rng):
    side = int((size * 0.9) ** 0.5)  # Noise takes about a byte a pixel at this quality.
    Image.fromarray(rng.integers(256, size=(side, side, 3), dtype=np.uint8)).save(path, quality=95)


def _text(path, size, rng):
    path.write_text("\n".join(_sentences(rng, size // 78, 12)))
