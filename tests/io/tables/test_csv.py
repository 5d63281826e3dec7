import csv
import gzip
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pandas as pd
import pytest

from daskmeans.io.opening import open_source
from daskmeans.io.tables.kept_columns import open_kept_columns
from tests.io.reading import assert_rows_equal

TEXT = "name,height,weight\nAnn,1.5,60\nBob,1.75,80\nCy,2,95\n"
VALUES = np.array([[1.5, 60], [1.75, 80], [2, 95]])


def open_text(directory, text, **options):
    (directory / "a.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return open_source(directory / "a.csv", **options)


@pytest.mark.parametrize(
    "text",
    [
        *(TEXT.replace("\n", ending) for ending in ("\r\n", "\r", "\n\n", ",\n")),
        *(TEXT.replace(",", delimiter) for delimiter in (";", "\t", "|", ", ")),
        TEXT.replace("\n", "\r\n", 2),
        TEXT.replace("\nBob", "\n  \nBob"),
        TEXT.replace("Bob", '"Bob, Jr."').replace(",", ", "),
        TEXT.replace("Bob", "#Bob").replace("Ann", "'Ann'"),
        TEXT.replace("Bob", r'"Bob \"B\", Jr."'),
        TEXT.replace(",", ";").replace(".", ","),
        TEXT.rstrip(),
        "\ufeff" + TEXT,
        "\ufeffsep=;\n" + TEXT.replace(",", ";"),
        "\n,,\n" + TEXT,
        "Survey\nExported on,2024-03-01\n\n" + TEXT,
        "Survey,,\n,,\n" + TEXT,
        "# units: m, kg\n" + TEXT,
        pytest.param(TEXT.replace("Bob", "b" * 3 * 2**20), id="long line"),
    ],
)
def test_forms_with_the_same_result(tmp_path, text):
    source = open_text(tmp_path, text)
    assert (source.feature_names, source.opening_passes) == (("height", "weight"), 1)
    assert_rows_equal(source, VALUES)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (TEXT.replace("1.5", '"1,5"'), "'height' .* row 1 has '1,5'.* decimal comma"),
        (TEXT.replace(",", ";").replace("1.5", "1,5"), "'height' .* row 2 has '1.75'"),
        ("a\tb\n1,234\t1\n2,345\t2\n", "'a' .* row 1 has '1,234'"),
        (TEXT.replace("80", "unknown"), "'weight' .* row 2 has 'unknown'"),
        (TEXT + "Total,5.25,235\n", "row of totals"),
        (TEXT + "End of report\n", r"'End of report' has 1 field\(s\)"),
        ("a,b\n1,2\n3,4\n5,6,7\n8,9,1\n2,3,4\n4,4,4\n", r"'5,6,7' has 3 field\(s\)"),
        ("x\n1,5\n2,5\n", r"'1,5' has 2 field\(s\)"),
        ("1,2\n0.5,2.5\n1.5,0.25\n3.5,7.5\n", "can be column names or data"),
        ('score,embedding\n1,"[0.5, 0.25]"\n', "'embedding' .* holds vectors as text"),
        (TEXT.encode("utf-16"), "UTF-16"),
        ("größe\n1\n".encode("cp1252"), "not UTF-8"),
        ("a,a\n1,2\n", "several columns named 'a'"),
        ("a,b\n", r"0 sample\(s\)"),
        ("", "empty"),
    ],
)
def test_forms_that_are_refused(tmp_path, text, message):
    with pytest.raises(ValueError, match=message):
        open_text(tmp_path, text)


@pytest.mark.parametrize(
    ("text", "names", "row_count"),
    [
        ("5.1,3.5,setosa\n4.9,3.0,setosa\n7.0,3.2,virginica\n", None, 3),
        ("1,2,3\n4,5,6\n7,8,9\n10,11,12\n", None, 4),
        ("0,0\n0.5,0.25\n1.5,2.5\n0.75,3.5\n", None, 4),
        ("1,5;2,25\n0,5;1,75\n", None, 2),
        ("1,,\n2,3,4\n", None, 2),
        ("0,1\n5,6\n", ("0", "1"), 1),
        ("400,410\n0.1,0.2\n0.3,0.4\n0.2,0.1\n", ("400", "410"), 3),
        ("400.5,401,401.5\n0.1,0.2,0.7\n0.3,0.4,0.1\n0.2,0.1,0.5\n", ("400.5", "401", "401.5"), 3),
        ("country,2020,2021\nA,5,9\nB,90000,80000\n", ("2020", "2021"), 2),
        ("sample,400,410\n1,0.1,0.2\n", ("sample", "400", "410"), 1),
    ],
)
def test_first_row_is_names_or_data(tmp_path, text, names, row_count):
    source = open_text(tmp_path, text)
    assert (source.feature_names, source.row_count) == (names, row_count)
    assert any("read as data" in note for note in source.notes) == (names is None)


@pytest.mark.parametrize("seed", range(12))
def test_random_dialects_match_pandas(small_blocks, tmp_path, seed):
    random = np.random.default_rng(seed)
    texts = ["plain", "a, b; c", 'say "so"', "two\nlines", "tab\there", "ü", "007"]
    frame = pd.DataFrame({"text": random.choice(texts, 150), "real": random.normal(0, 1e3, 150)})
    frame = frame.assign(count=pd.array(random.integers(-99, 99, 150), "Int64"), flag=random.random(150) < 0.5)
    frame.loc[random.integers(150, size=3), ["real", "count"][seed % 2]] = None
    frame = frame[random.permutation(frame.columns)]
    delimiter = ",;\t|"[seed % 4]
    dialect = {"sep": delimiter, "decimal": "," if delimiter != "," and seed >= 6 else "."}
    ending, quoting = ["\n", "\r\n", "\r"][seed % 3], csv.QUOTE_ALL if seed % 3 == 2 else csv.QUOTE_MINIMAL
    source = open_text(tmp_path, frame.to_csv(index=False, lineterminator=ending, quoting=quoting, **dialect))
    expected = pd.read_csv(tmp_path / "a.csv", **dialect)
    assert len(source.row_chunks[0]) > 1
    assert_rows_equal(source, np.ma.masked_invalid(expected.drop(columns="text").to_numpy("f8")))
    assert open_kept_columns(source, ["text"]).read(slice(0, 150))["text"].to_pylist() == frame["text"].tolist()


def test_inch_marks_beside_quoted_line_breaks(small_blocks, tmp_path):
    rows = [f'"a\n{row},{row}",{row}' if row % 3 else f'{row}" pipe,{row}' for row in range(500)]
    assert_rows_equal(open_text(tmp_path, "\n".join(["item,length", *rows])), np.arange(500)[:, np.newaxis])


def test_column_types_come_from_every_row(small_blocks, tmp_path):
    source = open_text(tmp_path, "a,b\n" + "1,\n" * 2000 + "0.5,7\n")
    assert_rows_equal(source, np.ma.masked_invalid(pd.read_csv(tmp_path / "a.csv").to_numpy()))
    with pytest.raises(ValueError, match="row 2001 has 'none'"):
        open_text(tmp_path, "a,b\n" + "1,2\n" * 2000 + "none,7\n")


def test_dates_and_empty_fields(tmp_path):
    source = open_text(tmp_path, "day,time,x,comment\n15.01.2024,2024-01-15 10:00,1,\n,,,\n16.01.2024,,2,\n")
    assert source.skipped_columns == {"day": "not numeric", "time": "not numeric", "comment": "empty"}
    assert_rows_equal(source, np.ma.masked_invalid([[1], [np.nan], [2]]))


def test_glob_of_compressed_and_empty_files(tmp_path):
    (tmp_path / "1.csv").write_text("name,height,weight\n")
    (tmp_path / "2.csv.gz").write_bytes(gzip.compress(TEXT.encode()))
    assert_rows_equal(open_source(tmp_path / "*"), VALUES)


def test_failed_scan_uses_no_thread_of_pyarrow(tmp_path, monkeypatch):
    """Such a thread outlives the call, and can wait for the interpreter while the process exits."""
    from daskmeans.io.tables.csv import arrow_csv

    calls, read_csv = [], arrow_csv.read_csv
    monkeypatch.setattr(arrow_csv, "read_csv", lambda *arguments: calls.append(arguments[1]) or read_csv(*arguments))
    with pytest.raises(ValueError, match="field"):
        open_text(tmp_path, TEXT + "end\n")
    assert [options.use_threads for options in calls] == [False]


def test_server_without_range_requests(tmp_path):
    (tmp_path / "a.csv").write_text(TEXT)
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            assert_rows_equal(open_source(f"http://127.0.0.1:{server.server_port}/a.csv?download=1"), VALUES)
        finally:
            server.shutdown()
