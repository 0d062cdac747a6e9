"""The standard library on rows of CSV."""

import csv
import json
import os
import sqlite3

INPUT = "table"
EDITS = {
    "sum_column": ("in csv.DictReader(file)", "in list(csv.DictReader(file))"),
    "load_rows": ("csv.DictReader", "csv.reader"),
    "to_json": ("json.dumps(rows)", "json.dumps(rows, indent=2)"),
    "to_json_lines": ("json.dumps(row)", "json.dumps(row, sort_keys=True)"),
    "into_sqlite": ("':memory:'", "''"),
    "latest_by_customer": ("row[1]", "row[0]"),
}


def sum_column(path):
    with open(path) as file:
        return sum(float(row["amount"]) for row in csv.DictReader(file))


def load_rows(path):
    with open(path) as file:
        return len(list(csv.DictReader(file)))


def to_json(path):
    with open(path) as file:
        rows = list(csv.reader(file))
    return len(json.dumps(rows))


def to_json_lines(path):
    with open(path) as file, open(os.devnull, "w") as out:
        for row in csv.DictReader(file):
            out.write(json.dumps(row) + "\n")


def into_sqlite(path):
    database = sqlite3.connect(":memory:")
    database.execute("create table sales (id, customer, city, day, amount, note)")
    with open(path) as file:
        database.executemany("insert into sales values (?, ?, ?, ?, ?, ?)", csv.reader(file))
    return database.execute("select count(*) from sales").fetchone()


def latest_by_customer(path):
    with open(path) as file:
        return len({row[1]: row for row in csv.reader(file)})
