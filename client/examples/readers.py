"""The examples' data: Criteo click logs and MovieLens ratings, read from a file or made up."""

from __future__ import annotations

import array
import csv
import gzip
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import numpy.typing as npt

Floats = npt.NDArray[np.float32]
Keys = npt.NDArray[np.int64]

COUNTS, CATEGORIES = 13, 26
NO_ID = -1  # the key of an empty cell

# A spreadsheet's error in the first cell, such as #N/A, is no comment.
_COMMENT = re.compile(r"#(?![A-Z][A-Z/0]+[!?]?[\t;,|:])|sep=")


class DataError(ValueError):
    """A file cannot be read, for the reason given."""


def _lines(path: Path) -> Iterator[str]:
    with path.open("rb") as raw:
        stream = gzip.GzipFile(fileobj=raw) if raw.peek(2)[:2] == b"\x1f\x8b" else raw
        wide = stream.peek(2)[:2] in (b"\xff\xfe", b"\xfe\xff")
        yield from io.TextIOWrapper(stream, "utf-16" if wide else "utf-8-sig", errors="replace")


def _records(path: Path) -> Iterator[tuple[int, list[str]]]:
    """Yields the number and the cells of each line that has any, whatever separates them."""
    separator = None
    try:
        for number, line in enumerate(_lines(path), 1):
            if not line.strip(" \t\n,;\x1a") or _COMMENT.match(line):
                continue
            line = line.rstrip("\n").replace("::", "\t")
            separator = separator or next((s for s in "\t;,|" if s in line), " ")
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            yield number, [cell.strip() for cell in cells]
    except (OSError, EOFError, csv.Error) as error:
        raise DataError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _number(cell: str, what: str) -> float:
    try:
        value = float(cell)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f'{what} must be a plain number, not "{cell}"')
    return value


def _count(cell: str) -> float:
    """pandas writes 5 as 5.0. In 1.382 or 1.000, the point may mark thousands."""
    if "." in cell.removesuffix(".0"):
        raise ValueError(f'a count must be a whole number without separators, not "{cell}"')
    return _number(cell or "0", "a count")


def _key(cell: str, base: int, what: str) -> int:
    try:
        value = int(cell.removesuffix(".0"), base)
    except ValueError:
        value = -1
    if not 0 <= value < 2**64:
        kind = "hexadecimal" if base == 16 else "whole"
        raise ValueError(f'{what} must be a {kind} number of up to 64 bits, not "{cell}"')
    return value - 2**64 if value >= 2**63 else value


def _is_header(cells: list[str]) -> bool:
    return len(cells) > 1 and all(cell[:1].isalpha() for cell in cells[:2])


def read_criteo(path: Path, limit: int | None = None) -> tuple[Floats, Floats, Keys]:
    """Returns labels [N], the logarithms of the counts [N, 13] and ids [N, 26]."""
    labels, counts, ids = array.array("f"), array.array("f"), array.array("q")
    for number, cells in _records(path):
        if len(labels) == limit:
            break
        try:
            if len(cells) < 1 + COUNTS + CATEGORIES or any(cells[1 + COUNTS + CATEGORIES :]):
                raise ValueError(f"expected a label, 13 counts and 26 ids, not {len(cells)} cells")
            if not labels and _is_header(cells):
                continue
            if _number(cells[0], "the label") not in (0, 1):
                raise ValueError(f'the label must be 0 or 1, not "{cells[0]}"')
            labels.append(float(cells[0]))
            counts.extend(map(_count, cells[1 : 1 + COUNTS]))
            hexadecimal = cells[1 + COUNTS :][:CATEGORIES]
            ids.extend(_key(cell, 16, "an id") if cell else NO_ID for cell in hexadecimal)
        except ValueError as error:
            raise DataError(f"{path}:{number}: {error}") from None
    if not labels:
        raise DataError(f"{path} has no rows")
    scaled = np.log1p(np.maximum(np.array(counts), 0)).reshape(-1, COUNTS)
    return np.array(labels), scaled, np.array(ids).reshape(-1, CATEGORIES)


def _rating_columns(header: list[str]) -> list[int]:
    columns = []
    for prefixes in (("user",), ("movie", "item"), ("rating",)):
        matches = [at for at, name in enumerate(header) if name.lower().startswith(prefixes)]
        if len(matches) != 1:
            raise ValueError(f"the header must name one {prefixes[0]} column, but it is {header}")
        columns += matches
    return columns


def read_movielens(path: Path) -> tuple[Keys, Keys, Floats]:
    """Returns users, movies and ratings, from ratings.csv, ratings.dat or u.data."""
    users, movies, ratings = array.array("q"), array.array("q"), array.array("f")
    columns, width = [0, 1, 2], 3
    for index, (number, cells) in enumerate(_records(path)):
        try:
            if index == 0:
                width = max(len(cells), width)
                if any(cell.lower().startswith("user") for cell in cells):
                    columns = _rating_columns(cells)
                    continue
            if len(cells) <= max(columns) or any(cells[width:]):
                raise ValueError(f"expected a user, a movie and a rating in {width} cells: {cells}")
            user, movie, rating = (cells[column] for column in columns)
            users.append(_key(user, 10, "the user"))
            movies.append(_key(movie, 10, "the movie"))
            ratings.append(_number(rating.replace(",", "."), "the rating"))
        except ValueError as error:
            raise DataError(f"{path}:{number}: {error}") from None
    if not ratings:
        raise DataError(f"{path} has no ratings")
    return np.array(users), np.array(movies), np.array(ratings)


def make_clicks(rows: int) -> tuple[Floats, Floats, Keys]:
    """A click log in which a few ids are common, and odd ones in the first columns are clicked."""
    random = np.random.default_rng(0)
    ids = random.zipf(1.2, (rows, CATEGORIES)) % 1_000_000
    counts = random.exponential(1.0, (rows, COUNTS))
    odds = (ids[:, :4] % 2).sum(axis=1) + counts[:, 0] - 4.5
    labels = random.logistic(size=rows) < odds
    return labels.astype(np.float32), counts.astype(np.float32), ids


def make_ratings(rows: int) -> tuple[Keys, Keys, Floats]:
    """Ratings that follow from hidden tastes, and noise."""
    random = np.random.default_rng(0)
    users, movies = random.integers(1_000, size=rows), random.zipf(1.2, rows) % 20_000
    tastes, traits = random.normal(0.3, 0.5, (1_000, 4)), random.normal(0.3, 0.5, (20_000, 4))
    ratings = 3 + (tastes[users] * traits[movies]).sum(axis=1) + random.normal(0, 0.3, rows)
    return users, movies, ratings.clip(0.5, 5).astype(np.float32)
