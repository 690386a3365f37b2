"""Tables on a real server's inference routes."""

import io
import json
import re
import subprocess
import sys

import pytest

from tests.support import Server, eventually, write_model
from tests.test_docs import blocks

ROUTES = ["/v1/models/price:predict", "/v2/models/price/infer"]
CSV, PARQUET = "text/csv", "application/vnd.apache.parquet"
TABLE, ANSWER = "item,net\n007,2.5\n7,4\n", "gross\r\n2.5\r\n6.0\r\n"
FRAMES = [
    {"dataframe_split": {"columns": ["net", "item"], "data": [[2.5, "007"], [4, "7"]]}},
    {"dataframe_records": [{"item": "007", "net": 2.5}, {"net": 4, "item": "7"}]},
]


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tables")
    write_model(folder / "models", "price", blocks("docs/tables.md", "python")[0])
    recorded = folder / "requests.jsonl"
    with Server(folder, folder / "models", f"--record-requests={recorded}") as server:
        yield server, recorded


def post(server, body, kind, accept="*/*", route=ROUTES[0]):
    return server.http.post(route, content=body, headers={"content-type": kind, "accept": accept})


def values(reply):
    document = reply.json()
    return document.get("predictions") or document["outputs"][0]["data"]


def test_the_pages_requests(server):
    text = "".join(blocks("docs/tables.md", "sh")).replace("\\\n", "")
    examples = re.findall(r"^(curl .*)\n# (.*)$", text, re.MULTILINE)
    assert examples
    for command, shown in examples:
        command = command.replace("localhost:8000", f"--silent --noproxy '*' {server.url}")
        assert subprocess.check_output(["bash", "-c", command], text=True, timeout=40) == shown


@pytest.mark.parametrize("route", ROUTES)
def test_the_reply_has_the_form_asked_for(server, route):
    for accept in ("*/*", "application/json, text/csv", "text/csv, application/json;q=0.5"):
        reply = post(server, TABLE, "Text/CSV; charset=utf-8", accept, route)
        assert (reply.text, reply.headers["content-type"]) == (ANSWER, "text/csv; charset=utf-8")
    assert values(post(server, TABLE, CSV, "application/json", route)) == [2.5, 6]
    for frame in map(json.dumps, FRAMES):
        assert values(post(server, frame, "application/json", route=route)) == [2.5, 6]
        assert post(server, frame, "application/json", CSV, route).text == ANSWER


@pytest.mark.parametrize("kind", [CSV, PARQUET, "text/plain"])
def test_json_works_under_any_content_type(server, kind):
    assert values(post(server, '\n{"instances": [{"item": "a", "net": 2}]}', kind)) == [3]


def test_a_csv_under_another_content_type(server):
    assert post(server, TABLE, "application/vnd.ms-excel").text == ANSWER
    reply = post(server, TABLE, "application/x-www-form-urlencoded")
    assert reply.status_code == 400
    assert f"Content-Type: {CSV}" in reply.json()["error"]


def test_a_matrix_and_several_outputs(demo):
    reply = post(demo, "a,b,c,d\n5.1,3.5,1.4,0.2\n", CSV, route="/v2/models/iris/infer")
    header, row = reply.text.splitlines()
    assert header == "species,probabilities_0,probabilities_1,probabilities_2"
    assert row.startswith("setosa,0.9")


def test_large_tables_keep_their_rows_and_name_a_bad_one(server):
    rows = [["a", number] for number in range(40_000)]
    text = "item,net\n" + "".join(f"a,{number}\n" for _, number in rows)
    split = {"dataframe_split": {"columns": ["item", "net"], "data": rows}}
    for body in (text, json.dumps(split)):
        assert values(post(server, body, CSV, "application/json")) == [1.5 * x for _, x in rows]
    rows.append(["a", "x"])
    for body, place in ((text + "a,x", "line 40002"), (json.dumps(split), "row 40001")):
        reply = post(server, body, CSV)
        assert (reply.status_code, place in reply.json()["error"]) == (400, True)


def test_a_recorded_table_replays(site):
    server, recorded = site
    post(server, "item,net\nrecorded,2\n", CSV, "application/json;q=0.9")
    lines = lambda: [x for x in recorded.read_text().splitlines() if "q=0.9" in x]  # noqa: E731
    (one := recorded.with_name("one.jsonl")).write_text(eventually(lines)[0])
    assert json.loads(one.read_text())["headers"]["content-type"] == CSV
    command = [sys.executable, "-m", "tensorgate", "compare", server.url, server.url, one]
    subprocess.run(command, check=True, timeout=40)


def parquet(columns, **options):
    import pyarrow.parquet

    pyarrow.parquet.write_table(pyarrow.table(columns), out := io.BytesIO(), **options)
    return out.getvalue()


@pytest.mark.heavy
@pytest.mark.parametrize("encoding", [None, "PLAIN", "DELTA_BYTE_ARRAY"])
def test_parquet(server, encoding):
    import pyarrow.parquet

    options = {"use_dictionary": False, "column_encoding": {"item": encoding}} if encoding else {}
    body = parquet({"item": ["007", "7"], "net": [2, 4]}, **options)
    reply = post(server, body, PARQUET)
    assert reply.headers["content-type"] == PARQUET
    table = pyarrow.parquet.read_table(pyarrow.BufferReader(reply.content))
    assert table.to_pydict() == {"gross": [2, 6]}
    assert post(server, body[:-20], PARQUET).status_code == 400
    reply = post(server, parquet({"item": ["a", "b"], "net": [2, None]}), PARQUET)
    assert "row 2" in reply.json()["error"]


@pytest.mark.heavy
def test_parquet_that_unpacks_to_too_much_is_refused(server):
    import pyarrow

    item = pyarrow.DictionaryArray.from_arrays([0] * 10_000, ["x" * 500_000])
    body = parquet({"item": item, "net": [1] * 10_000}, compression="zstd", store_schema=False)
    assert len(body) < 10_000
    reply = post(server, body, PARQUET)
    assert (reply.status_code, "limit of 256 MiB" in reply.text) == (400, True)


@pytest.mark.heavy
def test_a_parquet_footer_that_understates_its_pages_is_not_believed(server):
    body = parquet({"item": ["a"], "net": [1]}, use_dictionary=False, compression="zstd")
    # The first page's header starts with its type and its unpacked size. Make that 1 GiB.
    assert body[4:7:2] == b"\x15\x15"
    reply = post(server, body[:7] + b"\x80\x80\x80\x80\x08" + body[8:], PARQUET)
    assert (reply.status_code, "limit of 256 MiB" in reply.text) == (400, True)


@pytest.mark.heavy
def test_damaged_parquet_metadata_never_ends_the_server(server):
    body = parquet({"item": ["a"], "net": [1]}, store_schema=False)
    # An optional column becomes a required one, which its chunk's statistics contradict.
    damaged = body.replace(b"\x25\x02\x18\x04item", b"\x25\x00\x18\x04item")
    assert damaged != body
    assert post(server, damaged, PARQUET).status_code == 400
