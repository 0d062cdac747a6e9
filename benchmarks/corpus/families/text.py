"""The standard library on plain text."""

import heapq
import re
from collections import Counter, defaultdict
from itertools import pairwise
from pathlib import Path

INPUT = "text"
EDITS = {
    "count_lines": ("for _ in file", "for _ in file.readlines()"),
    "word_counts": ("for line in file", "for line in [file.read()]"),
    "all_words": (".split()", ".splitlines()"),
    "bigrams": ("line.split()[:3]", "line.split()"),
    "longest_lines": ("heapq.nlargest(10, file, key=len)", "sorted(file, key=len)[-10:]"),
    "find_words": ("q\\\\w+", "[a-m]\\\\w+"),
    "inverted_index": ("line.split()[:2]", "line.split()"),
}


def count_lines(path):
    with open(path) as file:
        return sum(1 for _ in file)


def word_counts(path):
    counts = Counter()
    with open(path) as file:
        for line in file:
            counts.update(line.split())
    return counts.most_common(10)


def all_words(path):
    return len(Path(path).read_text().lower().split())


def bigrams(path):
    with open(path) as file:
        return len({pair for line in file for pair in pairwise(line.split()[:3])})


def longest_lines(path):
    with open(path) as file:
        return heapq.nlargest(10, file, key=len)


def find_words(path):
    return len(re.findall(r"q\w+", Path(path).read_text()))


def inverted_index(path):
    index = defaultdict(list)
    with open(path) as file:
        for number, line in enumerate(file):
            for word in line.split()[:2]:
                index[word].append(number)
    return len(index)
