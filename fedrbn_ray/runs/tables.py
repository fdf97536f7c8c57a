"""A run's CSV files as DataFrames."""

import io
from collections.abc import Iterable

import pandas as pd

from fedrbn_ray.runs.layout import USERS
from fedrbn_ray.utils.errors import InputError
from fedrbn_ray.utils.text import from_cell

# A domain or a folder may be called `007` or `NA`.
_TEXT = ["trial", "test_bn", "at_domains", "data", "domain", "role", "notes", "test_samples"]
_TEXT += ["warnings", "worst_of", "code"]


def parse_table(content: bytes, path: object, *needed: str) -> pd.DataFrame:
    try:
        types = dict.fromkeys(_TEXT, "str")
        table = pd.read_csv(io.BytesIO(content), dtype=types, keep_default_na=False, na_values=[""])
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from None
    for name in needed:
        if name not in table:
            raise InputError(f"{path} is damaged: it has no column {name}")
        if name not in _TEXT and len(table) and table[name].dtype.kind not in "if":
            raise InputError(f"{path} is damaged: its column {name} does not hold numbers")
    for key, column in table.select_dtypes(["object", "string"]).items():
        table[key] = column.map(from_cell, na_action="ignore").astype(column.dtype)
    return table


def parse_alpha(content: bytes, path: object, users: Iterable[int]) -> pd.DataFrame:
    table = parse_table(content, path, "user").set_index("user")
    if table.empty or any(kind.kind not in "if" for kind in table.dtypes):
        raise InputError(f"{path} is damaged: it is no table of numbers by user")
    if not {*map(str, users)} >= {*map(str, table.index), *table.columns}:
        raise InputError(f"{path} has users that {USERS} lacks")
    return table
