"""Folders, globs and URLs."""

import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

SALES = pd.DataFrame({"x": [1.0, 3, 10, 30], "shop": ["007", "007", "a/b c", "a/b c"], "year": [2023, 2024] * 2})


def write(path, content=None, **columns):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    if content is None:
        pq.write_table(pa.table(columns), path)
    else:
        Path(path).write_text(content)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_the_keys_of_partitions_are_columns(cli, library):
    if library == "pandas":
        SALES.to_parquet("sales", partition_cols=["shop", "year"])
    else:
        pl.from_pandas(SALES).write_parquet("sales", partition_by=["shop", "year"])
    assert cli.means("sales", "--by", "shop") == {"x": 11, "year": 2023.5}
    cli("transform", "sales", "--by", "shop", "--min-count", 2, "-o", "out.parquet")
    scaled = [-(0.5**0.5), 0.5**0.5] * 2
    pd.testing.assert_frame_equal(pd.read_parquet("out.parquet"), SALES.assign(x=scaled, year=scaled))


def test_a_partition_of_digits_keeps_its_zeros_and_one_of_nulls_is_no_key(cli):
    write("t/shop=007/0.csv", "x\n1\n")
    write("t/shop=7/0.csv", "x\n3\n")
    assert "2 keys" in cli("fit", "t", "--by", "shop").out
    write("t/shop=__HIVE_DEFAULT_PARTITION__/0.csv", "x\n5\n")
    assert "PARTITION__/0.csv: the key 'shop' in row 2 is missing" in cli("fit", "t", "--by", "shop", status=1).err


def test_parts_may_differ_in_order_and_in_numeric_type(cli):
    write("t/0.parquet", x=pa.array([1], pa.int8()), id=pa.array([1], pa.int32()), note=[None])
    write("t/1.parquet", note=["b"], id=[2**40], x=pa.array([2.5], pa.float32()))
    write("t/2.parquet", id=[3], x=[4.0], note=["c"])
    assert cli.means("t", "--exclude", "id") == {"x": 2.5}
    cli("transform", "t", "-o", "out.parquet")
    assert pq.read_table("out.parquet").to_pydict() == {"x": [-1, 0, 1], "id": [1, 2**40, 3], "note": [None, "b", "c"]}


def test_a_glob_picks_parts_and_each_csv_has_its_own_dialect(cli, tmp_path):
    write("t/2024/a.csv", "x,y\n1.5,\n")
    write("t/2024/deep/b.csv", "y;x\n7;4,5\n")
    write("t/2024/notes.txt", "x,y\n100,100\n")
    assert "no partition" in cli.refusal("t")
    assert "no file matches" in cli.refusal("t/*.csv")
    assert cli.means("t/**/*.csv") == {"x": 3, "y": 7}
    assert cli.means(f"{tmp_path.as_uri()}/t/*/*.csv") == {"x": 1.5, "y": None}
    write("t/[1].csv", "x,y\n8,8\n9,9\n")
    assert cli.means("t/[1].csv") == {"x": 8.5, "y": 8.5}


@pytest.mark.parametrize(
    ("second", "cause"),
    [
        ({"x": [1.0], "y": [1.0]}, "it has 'y'"),
        ({"x": ["1"]}, "column 'x' is 'string' here"),
        ({"x": [1.0, float("inf")]}, "row 2, column 'x'"),
        ({"content": "x\n1\n"}, "this is CSV, and 0.parquet is Parquet"),
        ({"content": ""}, "empty"),
    ],
)
def test_a_part_that_does_not_belong_is_named(cli, second, cause):
    write("t/0.parquet", x=[1.0, 2.0])
    write("t/1.parquet", **second)
    line = cli.refusal("t")
    assert "t, part 1.parquet: " in line
    assert cause in line


def test_a_broken_link_is_no_part_to_pass_over(cli):
    write("t/0.parquet", x=[1.0, 2.0])
    Path("t/1.parquet").symlink_to("gone")
    assert "cannot read t, part 1.parquet" in cli.refusal("t")


@pytest.mark.parametrize(
    ("log", "parts", "kind"),
    [
        ("_delta_log/0.json", "shop=a", "Delta Lake"),
        (".hoodie/hoodie.properties", "shop=a", "Hudi"),
        ("metadata/00001-9c12.metadata.json", "data/shop=a", "Iceberg"),
    ],
)
def test_a_table_formats_folder_is_refused_however_it_is_reached(cli, log, parts, kind):
    write(f"lake/t/{log}", "{}")
    write(f"lake/t/{parts}/0.parquet", x=[1.0, 2.0])
    for address in ("lake/t", f"lake/t/{parts}", f"lake/t/{parts}/*.parquet", "lake/**/*.parquet"):
        assert kind in cli.refusal(address)


class Bucket(BaseHTTPRequestHandler):
    """As much of S3 as reading takes, over the working folder."""

    def do_GET(self):
        url = urlsplit(self.path)
        path, prefix = Path(unquote(url.path).strip("/")), parse_qs(url.query).get("prefix", [""])[0]
        status, body = (200, path.read_bytes()) if path.is_file() else (404, b"")
        if "list-type" in url.query:
            items = [
                f"<Contents><Key>{prefix}{entry.name}</Key><Size>{entry.stat().st_size}</Size></Contents>"
                if entry.is_file()
                else f"<CommonPrefixes><Prefix>{prefix}{entry.name}/</Prefix></CommonPrefixes>"
                for entry in (path / prefix).glob("*")
            ]
            status, body = 200, f"<ListBucketResult>{''.join(items)}</ListBucketResult>".encode()
        elif "Range" in self.headers:
            first, last = map(int, self.headers["Range"].removeprefix("bytes=").split("-"))
            status, body = 206, body[first : last + 1]
        self.send_response(status)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body * (self.command == "GET"))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


def test_a_bucket_is_read_and_its_secret_is_not_printed(cli, monkeypatch):
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    write("bucket/t/shop=a/0.parquet", x=[1.0, 2.0])
    write("bucket/t/shop=b/0.parquet", x=[6.0])
    write("bucket/t.csv", "x\n5\n7\n")
    with ThreadingHTTPServer(("127.0.0.1", 0), Bucket) as store:
        threading.Thread(target=store.serve_forever, args=[0.01]).start()
        url = (
            f"s3://dummy:hush@bucket/{{}}?region=us-east-1&scheme=http&endpoint_override=127.0.0.1:{store.server_port}"
        )
        try:
            assert cli.refusal(url.format("gone")) == "bnserve: cannot read s3://bucket/gone: No such file or directory"
            assert cli.means(url.format("t"), "--by", "shop") == {"x": 3}
            assert cli.means(url.format("t.csv")) == {"x": 6}
        finally:
            store.shutdown()


def test_parts_with_times_in_two_zones_are_one_column(cli):
    times = [pd.Timestamp("2025-03-14 15:30", tz=zone) for zone in ("Europe/Berlin", "America/New_York")]
    for place, time in enumerate(times):
        write(f"t/{place}.parquet", when=[time], x=[1.0 + place])
    assert cli.means("t") == {"x": 1.5}
    cli("transform", "t", "-o", "out.parquet")
    assert pd.read_parquet("out.parquet").when.tolist() == times


def test_daily_records_in_which_fields_stop_and_start_are_read_as_one_file_is(cli):
    days = ['{"x": 1, "old": 4, "shop": "a"}\n', "", '{"x": 3, "shop": "b", "new": 5}\n', '{"shop": "b"}\n']
    for place, day in enumerate(days):
        write(f"t/{place}.jsonl", day)
    write("all.jsonl", "".join(days))
    assert cli.means("t", "--by", "shop") == {"x": 2, "old": 4, "new": 5}
    assert cli("transform", "t").out == cli("transform", "all.jsonl").out


def test_pandas_may_save_an_index_with_only_some_parts(cli):
    Path("t").mkdir()
    SALES[["x"]].to_parquet("t/0.parquet")
    SALES[["x"]].iloc[[3, 0, 1]].to_parquet("t/1.parquet")
    assert cli.means("t") == {"x": pytest.approx(78 / 7)}
