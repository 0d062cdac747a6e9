"""pandas: joins, pivots and conversions."""

import os

import pandas as pd

INPUT = "table"
EDITS = {
    "self_join": ("on='id'", "on='customer'"),
    "one_hot": ("dtype='bool'", "dtype='float64'"),
    "pivot_days": ("index='day'", "index='customer'"),
    "to_records": ("to_dict('records')", "to_numpy()"),
    "split_notes": (".explode()", ".str.len()"),
    "melt_columns": ("id_vars=['id']", "id_vars=['id', 'city', 'day']"),
    "filter_to_file": ("pd.read_csv(path, chunksize=10000)", "[pd.read_csv(path)]"),
}


def self_join(path):
    frame = pd.read_csv(path)
    return len(frame.merge(frame, on="id"))


def one_hot(path):
    frame = pd.read_csv(path, usecols=["city", "amount"])
    return pd.get_dummies(frame, columns=["city"], dtype="bool").sum()


def pivot_days(path):
    frame = pd.read_csv(path)
    return frame.pivot_table(index="day", columns="city", values="amount").shape


def to_records(path):
    return len(pd.read_csv(path).to_dict("records"))


def split_notes(path):
    notes = pd.read_csv(path)["note"]
    return notes.str.split().explode().value_counts()


def melt_columns(path):
    frame = pd.read_csv(path)
    return len(frame.melt(id_vars=["id"]).sort_values("id"))


def filter_to_file(path):
    for chunk in pd.read_csv(path, chunksize=10000):
        chunk[chunk["amount"] > 90].to_csv(os.devnull, mode="a", header=False)
