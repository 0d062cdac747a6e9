"""pandas: summaries of a table."""

import pandas as pd

INPUT = "table"
EDITS = {
    "total_by_city": ("read_csv(path)", "read_csv(path, usecols=['city', 'amount'])"),
    "describe_all": ("read_csv(path)", "read_csv(path, dtype=object)"),
    "monthly_means": ("'mean'", "['mean', 'median', 'std']"),
    "top_customers": ("nlargest(100)", "nlargest(10)"),
    "running_total": ("chunksize=20000", "chunksize=2000000"),
    "count_rows": ("chunksize=5000, usecols=['id']", "chunksize=500000"),
    "distinct_notes": ("seen.update(chunk['city'])", "seen.update(chunk['note'])"),
}


def total_by_city(path):
    return pd.read_csv(path).groupby("city")["amount"].sum()


def describe_all(path):
    frame = pd.read_csv(path)
    return frame.describe(include="all")


def monthly_means(path):
    frame = pd.read_csv(path, parse_dates=["day"])
    return frame.groupby([frame["day"].dt.month, "city"])["amount"].agg("mean")


def top_customers(path):
    frame = pd.read_csv(path, usecols=["customer", "amount"])
    return frame.groupby("customer")["amount"].sum().nlargest(100)


def running_total(path):
    total = 0.0
    for chunk in pd.read_csv(path, chunksize=20000):
        total += chunk["amount"].sum()
    return total


def count_rows(path):
    return sum(len(chunk) for chunk in pd.read_csv(path, chunksize=5000, usecols=["id"]))


def distinct_notes(path):
    seen = set()
    for chunk in pd.read_csv(path, chunksize=10000):
        seen.update(chunk["city"])
    return len(seen)
