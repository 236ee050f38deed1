"""The columns that the names of folders hold, as in shop=a/part-0.parquet."""

import posixpath
import re

import pyarrow as pa

from bn_tables.files.listing import Listing

Partition = dict[str, pa.Scalar]  # by column

_WHOLE_NUMBER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # as int64 would write it again, so 007 stays text


def partitions_of(listing: Listing) -> list[Partition]:
    """Each file's values. A column is of integers if all its values are, and otherwise of text."""
    assert listing.folder is not None
    inner = [posixpath.relpath(path, listing.folder) for path in listing.paths]
    if not any("=" in posixpath.dirname(path) for path in inner):
        return [{} for _ in inner]
    import pyarrow.dataset as ds  # only now, because it loads pandas, which takes most of a second

    options = ds.FileSystemFactoryOptions(listing.folder, ds.HivePartitioning.discover())
    factory = ds.FileSystemDatasetFactory(listing.filesystem, listing.paths, ds.ParquetFileFormat(), options)
    names = factory.inspect(fragments=0).names
    as_text = ds.partitioning(pa.schema([(name, pa.string()) for name in names]), flavor="hive")
    texts = [ds.get_partition_keys(as_text.parse(path)) for path in inner]
    types = {name: _type_of([own.get(name) for own in texts]) for name in names}
    return [
        {name: pa.scalar(own[name], pa.string()).cast(types[name]) for name in names if name in own} for own in texts
    ]


def _type_of(values: list[str | None]) -> pa.DataType:
    return pa.int64() if all(value is None or _WHOLE_NUMBER.fullmatch(value) for value in values) else pa.string()
