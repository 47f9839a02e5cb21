"""The reader of Parquet files."""

from __future__ import annotations

from typing import IO, Any

import datasets
import pyarrow as pa
import pyarrow.parquet as pq

from lm_eval_icl_select.own_data.columns import Columns, Records
from lm_eval_icl_select.own_data.file_access import check_size


def read(file: IO[bytes], columns: Columns, class_names: bool) -> Records:
    """Read the columns as text. With `class_names`, a `ClassLabel` column gives its names."""
    table = pq.ParquetFile(file)
    groups = map(table.metadata.row_group, range(table.metadata.num_row_groups))
    size = sum(group.total_byte_size for group in groups)
    check_size(columns.path, size, table.metadata.num_rows)
    header, number = table.schema_arrow.names, 0
    classes = _class_names(table.schema_arrow) if class_names else {}
    names = [None if index is None else header[index] for index in columns.indices_in(header)]
    for batch in table.iter_batches(columns=[name for name in names if name]):
        blank = [""] * len(batch)
        texts = [_column_text(batch[name], classes.get(name)) if name else blank for name in names]
        for cells in zip(*texts, strict=True):
            number += 1
            yield f"row {number}", list(cells)


def has_class_names(file: IO[bytes]) -> bool:
    """Return whether the file has a `ClassLabel` column."""
    return bool(_class_names(pq.read_schema(file)))


def _class_names(schema: Any) -> dict[str, dict[int, str]]:
    """Map each `ClassLabel` column that `datasets` wrote to the name of each of its numbers."""
    if b"huggingface" not in (schema.metadata or {}):
        return {}
    features = datasets.Features.from_arrow_schema(schema)
    return {
        column: dict(enumerate(feature.names))
        for column, feature in features.items()
        if isinstance(feature, datasets.ClassLabel)
    }


def _column_text(column: Any, class_names: dict[int, str] | None) -> list[str]:
    if class_names:
        return [class_names.get(number, "") for number in column.to_pylist()]  # -1 is no label.
    missing = (None, "nan") if pa.types.is_floating(column.type) else (None,)
    return ["" if text in missing else text for text in column.cast(pa.large_string()).to_pylist()]
