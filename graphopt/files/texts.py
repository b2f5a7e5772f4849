"""Texts, or pairs of texts, from files of lines, tables and JSON Lines."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Sequence
from functools import partial
from itertools import dropwhile
from pathlib import Path
from typing import Any

from graphopt.base.errors import InputError
from graphopt.base.spelling import unknown
from graphopt.files import limits
from graphopt.files.text import decode_text

Text = tuple[str, ...]
"""One text, or a pair."""
Table = tuple[list[str], list[list[str]]]

_TABLES, _RECORDS = (".csv", ".tsv"), (".jsonl", ".ndjson")
_DELIMITERS = ",;\t|"
_HEAD, _HEADER_WITHIN, _LONGEST_NAME = 1 << 16, 20, 3
# Names of columns, in lower case and without spaces or signs.
_FIRST = "query question premise anchor text1 texta sentence1 sentencea question1".split()
_SECOND = """passage document doc context answer hypothesis positive textpair text2 textb sentence2
    sentenceb question2""".split()
_ALONE = "text texts sentence sentences prompt input inputs content".split()
_NUMBER = re.compile(r"[-+(]?[\d.,:/%\s'eE+-]*\)?")


def is_text(path: Path) -> bool:
    return path.suffix.lower() in (".txt", *_TABLES, *_RECORDS)


def read_texts(path: Path, columns: Sequence[str] = ()) -> list[Text]:
    """`columns` names the text, or the two of a pair, where a file has several."""
    limits.enforce("bytes of text", path.stat().st_size, limits.MAX_TEXT_BYTES, "give a part of it")
    content = decode_text(path.read_bytes())
    if "\0" in content:
        raise InputError("this is not a text file; save it as UTF-8 text")
    if path.suffix.lower() in (*_TABLES, *_RECORDS):
        is_table = path.suffix.lower() in _TABLES
        names, rows = _table(content, columns) if is_table else _records(content)
        chosen = _chosen(names, rows, columns) if rows else []
        texts = [tuple(row[at] for at in chosen) for row in rows]
    else:
        texts = [(line.strip(),) for line in content.split("\n")]
    if not (texts := [text for text in texts if any(text)]):
        raise InputError("it holds no text; write a sample on each line")
    return texts


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _table(content: str, columns: Sequence[str]) -> Table:
    if stated := re.match(r'"?sep=(.)"?.*\n', content, re.IGNORECASE):
        content = content[stated.end() :]
    delimiter = stated[1] if stated else max(_DELIMITERS, key=partial(_evenness, content))
    names, start = _header(_rows(content[:_HEAD], delimiter), columns)
    if len(names) == 1:  # Whoever types one column puts no quotes around a comma.
        return names, [[row[0].strip()] for row in _rows(content, "\0")[start:]]
    rows = [[cell.strip() for cell in row] for row in _rows(content, delimiter, True)[start:]]
    for row in (row for row in rows if any(row[len(names) :])):
        raise InputError(
            f"the row {delimiter.join(row)[:60]!r} has more than {len(names)} columns; put quotes "
            f"around a text with {delimiter!r} in it"
        )
    return names, [row + [""] * len(names) for row in rows if row[: len(names)] != names]


def _header(rows: list[list[str]], columns: Sequence[str]) -> tuple[list[str], int]:
    """The names of the columns, or else their numbers, and the first row of data."""
    known = {*_FIRST, *_SECOND, *_ALONE, *(_key(name) for name in columns if not name.isdigit())}
    for at, row in enumerate(rows[:_HEADER_WITHIN]):
        if known & {*map(_key, row)} and all(map(_is_name, filter(None, row))):
            return [cell.strip() for cell in row], at + 1
    body = list(dropwhile(lambda row: _filled(row) == 1, rows))  # What is above is a title.
    # The last row may be cut off.
    if len(body) < len(rows) / 2 or len({len(row) for row in body[:-1] or body}) != 1:
        return ["1"], int(bool(rows) and len(rows[0]) == 1 and len(rows[0][0].split()) == 1)
    start = len(rows) - len(body)
    if all(map(_is_name, filter(None, body[0]))):
        return [cell.strip() for cell in body[0]], start + 1
    return [str(at + 1) for at in range(len(body[0]))], start


def _rows(content: str, delimiter: str, strict: bool = False) -> list[list[str]]:
    # Between tabs, a quote is usually part of the text.
    is_plain = delimiter == "\t" and not re.search(r'(^|\t)"[^\t]*"(\t|$)', content, re.MULTILINE)
    quoting = csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL
    settings: Any = {"delimiter": delimiter, "quoting": quoting, "strict": strict}
    reader = csv.reader(io.StringIO(content), skipinitialspace=True, **settings)
    try:
        return [row for row in reader if _filled(row) and not row[0].startswith("```")]
    except csv.Error as error:
        raise InputError(
            f"line {reader.line_num} is not CSV ({error}); save the file again, or as one text on "
            "each line of a .txt"
        ) from error


def _evenness(content: str, delimiter: str) -> tuple[int, bool]:
    """How many rows get the same number of columns. Prose has commas, and seldom the others."""
    widths = Counter(len(row) for row in _rows(content[:_HEAD], delimiter) if len(row) > 1)
    return max(widths.values(), default=0), delimiter != ","


def _filled(row: Sequence[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)


def _is_name(cell: str) -> bool:
    return len(cell.split()) <= _LONGEST_NAME and not _NUMBER.fullmatch(cell)


def _records(content: str) -> Table:
    """A line is an object, a text or a list of texts."""
    records: list[dict[str, Any]] = []
    spellings: dict[str, str] = {}
    for number, line in enumerate(content.split("\n"), 1):
        try:
            record = json.loads(line.strip().lstrip("\ufeff") or "{}")
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is nested too deeply")
            raise InputError(
                f"line {number} is not JSON ({cause}); write one whole object on each line"
            ) from error
        if not isinstance(record, dict):
            parts = record if isinstance(record, list) else [record]
            is_pair = len(parts) == 2
            names = ["text", "text_pair"] if is_pair else map(str, range(1, len(parts) + 1))
            record = dict(zip(names, parts, strict=True))
        texts = {name: item for name, item in record.items() if isinstance(item, str)}
        if record and not texts:
            raise InputError(f'line {number} holds no text; write {{"text": "..."}} on each line')
        records.append({spellings.setdefault(_key(name), name): x for name, x in texts.items()})
    names = list(spellings.values())
    return names, [[record.get(name, "").strip() for name in names] for record in records if record]


def _chosen(names: list[str], rows: list[list[str]], columns: Sequence[str]) -> list[int]:
    keys = list(map(_key, names))
    if len(columns) > 2:
        raise InputError("--text-columns takes a text or a pair; name one column or two")
    for column in columns:
        if _key(column) not in keys:
            raise InputError(f"--text-columns: {unknown('column', column, names)}")
    if columns:
        return [keys.index(_key(column)) for column in columns]
    worded = [at for at in range(len(names)) if not all(_NUMBER.fullmatch(row[at]) for row in rows)]
    first, second, alone = (
        [at for at in worded if keys[at] in known] for known in (_FIRST, _SECOND, _ALONE)
    )
    found = [*first, *alone, *second]
    if len(found) == 1 and (alone or not _has_prose(rows, [*{*worded} - {*found}])):
        return found
    if len(found) == 2 and max(map(len, (first, second, alone))) == 1:
        return found
    prose = [at for at in worded if _has_prose(rows, [at])] or worded
    if len(prose) == 1 and not found:
        return prose
    if not worded:
        raise InputError("no column holds text; add one named text")
    raise InputError(
        f"it is not clear which column is the text; the choices are: "
        f"{', '.join(names[at] for at in worded)}. Name one, or a pair, with --text-columns"
    )


def _has_prose(rows: list[list[str]], columns: Sequence[int]) -> bool:
    """Labels and ids are short words."""
    return any(len(row[at].split()) > 2 or len(row[at]) > 40 for row in rows for at in columns)
