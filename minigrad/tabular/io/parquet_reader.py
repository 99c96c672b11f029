"""Reader for Parquet files. Requires the `parquet` extra."""

import os
from collections.abc import Callable, Iterator

import pandas as pd

from minigrad.io.files import FilePath
from minigrad.tabular.io.limits import MAX_CHARACTERS_PER_CHUNK, check_byte_count, check_cell_count


def read_parquet_frames(path: FilePath, get_chunk_size: Callable[[int], int] | None) -> Iterator[pd.DataFrame]:
    """Yield at least one DataFrame, indexed by 1-based row number.

    `get_chunk_size` maps the column count to the number of rows per frame. If it is None, one frame has all rows.
    """
    try:
        import pyarrow.parquet
    except ImportError:
        raise ValueError(f'reading the Parquet file {path} requires pyarrow: pip install ".[parquet]"') from None

    try:
        with open(path, "rb") as file, pyarrow.parquet.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as reader:
            metadata = reader.metadata
            # pandas stores an unnamed index under this prefix. It is not a data column.
            names = [name for name in reader.schema_arrow.names if not name.startswith("__index_level_")]
            uncompressed_size = sum(metadata.row_group(i).total_byte_size for i in range(metadata.num_row_groups))
            if get_chunk_size is None or not metadata.num_rows:
                check_cell_count(os.fspath(path), metadata.num_rows * metadata.num_columns)
                check_byte_count(os.fspath(path), uncompressed_size)
                batches = [reader.read(names)]
            else:
                max_rows_by_size = 1 + MAX_CHARACTERS_PER_CHUNK * metadata.num_rows // max(1, uncompressed_size)
                chunk_size = min(get_chunk_size(len(names)), max_rows_by_size)
                batches = reader.iter_batches(chunk_size, columns=names, use_threads=False)
            first_row_number = 1
            for batch in batches:
                frame = batch.to_pandas(ignore_metadata=True, integer_object_nulls=True, use_threads=False)
                yield frame.set_axis(pd.RangeIndex(first_row_number, first_row_number + len(frame)))
                first_row_number += len(frame)
    except pyarrow.ArrowException as error:
        raise ValueError(f"{path} is corrupt, or not a Parquet file: {error}") from None
