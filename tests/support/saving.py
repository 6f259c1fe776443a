"""Saves rows as the bytes of each file format, with the usual libraries."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet


def jsonl(rows, **options):
    return "".join(json.dumps(row, ensure_ascii=False, **options) + "\n" for row in rows).encode()


def array(rows, **options):
    return json.dumps(rows, **options).encode()


def table(rows, cell=json.dumps, **options):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), **options)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: cell(v) if isinstance(v, list | dict) else v for k, v in row.items()})
    return text.getvalue().encode()


def parquet(rows, **options):
    file = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), file, **options)
    return file.getvalue()


def as_text(rows):
    return [{k: v if isinstance(v, str) else json.dumps(v) for k, v in r.items()} for r in rows]


def zstd(content):
    return pyarrow.compress(content, "zstd", asbytes=True)
