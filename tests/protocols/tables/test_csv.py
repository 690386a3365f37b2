"""The CSV reader and writer, with no server."""

import csv
import io
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgate.contract import Signature
from tensorgate.errors import InvalidInput
from tensorgate.protocols.base import Body
from tensorgate.protocols.tables.csv_file import CsvReader
from tensorgate.protocols.tables.request import read_blocks, read_csv
from tensorgate.protocols.tables.writers import CsvWriter
from tensorgate.tensors.spec import TensorSpec
from tensorgate.tensors.table import Table


def tabular(untyped=(), **datatypes):
    specs = {name: TensorSpec(name, datatype, [-1]) for name, datatype in datatypes.items()}
    return Signature("s", specs, {}, table=Table(specs, frozenset(untyped)))


PEOPLE = tabular(zip_code="BYTES", income="FP64", id="INT64")
MATRIX = Signature.of([TensorSpec("x", "FP32", [-1, 2])], [])
ID = 2**63 - 1


def read(text, signature=PEOPLE):
    body = Body(text if isinstance(text, bytes) else text.encode())
    return {name: array.tolist() for name, array in read_csv(body, signature).items()}


@pytest.mark.parametrize(
    "text",
    [
        f"zip_code,income,id\n007,1234.5,{ID}\nNA,-2,3\n",
        f"\ufeffzip_code;income;id\r\n007;1234,5;{ID}\r\nNA;-2;3",
        f"sep=;\nzip_code;income;id\n007;1.234,50;{ID}\nNA;-2;3,0",
        f"id\tZip Code \tINCOME\r{ID}\t007\t1234.5\r3\tNA\t-2\r",
        f'Report 2024,,\n\nzip_code,income,id\n"007","1,234.5",{ID}\n,,\n\nNA,-2,3\n,,\n',
        f",zip_code,income,id,\n0,007,1.2345E+03,{ID},\n1,NA,-2,3\n",
        f"zip_code, income, id\n007, 1234.5, {ID}\nNA, -2, 3\n",
    ],
)
def test_a_spreadsheets_csv_reads_as_the_clean_one(text):
    assert read(text) == {"zip_code": [b"007", b"NA"], "income": [1234.5, -2], "id": [ID, 3]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("zip_code;income;id\na;1;1\nb;1.234;1", "line 3, column 'income'.*write 1234 or 1.2340"),
        ("zip_code;income;id\na;1,5;1\nb;1.234;1", "line 3.*ambiguous"),
        ('zip_code,income,id\na,"1,234",1', "line 2.*ambiguous"),
        ('zip_code,income,id\n"a\nb",1,1\n\nc,x,1', "line 5, column 'income'.*got 'x'"),
        ("zip_code,income,id\na,1,5,1", "line 2 has 4 cells"),
        ("zip_code,income,id\na,1", "line 2 has 2 cells"),
        ('zip_code,income,id\n"a,1,1\nb,1,1', "line 2 is not valid CSV"),
        ("zip_code,incom,id\na,1,1", "lacks the column 'income'.*did you mean"),
        ("zip_code,income,id,ID\na,1,1,1", "'id' twice"),
        ("zip_code,income,id,more\na,1,1,1", "unknown column 'more'"),
        ("a,1,1\nzip_code,income,id\na,1,1", "line 1 looks like data"),
        (f"zip_code,income,id\na,1,{ID}\nb,1,", "line 2.*would be rounded"),
        (f"zip_code,income,id\na,1,{ID + 1}", "line 2.*INT64"),
        (b"zip_code,income,id\nK\xf6ln,1,1", "line 2 is not UTF-8"),
        ("zip_code,income,id\n", "no rows"),
        ("\n\n", "empty"),
    ],
)
def test_a_refusal_names_the_cause(text, message):
    with pytest.raises(InvalidInput, match=message):
        read(text)


@pytest.mark.parametrize(
    ("cells", "values"), [("1234 1.2340", [1234, 1.234]), ("1,234 0,5", [1.234, 0.5])]
)
def test_an_ambiguous_number_can_be_made_clear(cells, values):
    rows = "".join(f"a;{cell};1\n" for cell in cells.split())
    assert read("zip_code;income;id\n" + rows)["income"] == values


def test_empty_cells_are_missing_only_for_a_tabular_model():
    found = read("zip_code,income,id\n,,1\na,N/A,\n")
    assert found["zip_code"] == [None, b"a"]
    np.testing.assert_equal([found["income"], found["id"]], [[np.nan] * 2, [1, np.nan]])
    with pytest.raises(InvalidInput, match=r"line 2, column 'b'.*an empty cell"):
        read("a,b\n1,\n", MATRIX)


def test_an_untyped_column_goes_by_its_cells():
    signature = tabular("abcd", a="FP64", b="FP64", c="FP64", d="FP64")
    found = read("a,b,c,d\n007,1,1.0,TRUE\n12,2,2.0,false", signature)
    assert repr(list(found.values())) == "[[b'007', b'12'], [1, 2], [1.0, 2.0], [True, False]]"


@pytest.mark.parametrize("text", ["1.5,2\n3,4", "a,b\n1.5,2\n3,4", "Title\na;b\n1,5;2\n3;4"])
def test_a_matrix_takes_columns_in_order(text):
    assert read(text, MATRIX) == {"x": [[1.5, 2], [3, 4]]}


@pytest.mark.parametrize(
    "text", ["0,1\n5,6", "1,q\n5,6", "a,b,c\n1,2,3", "a,b\n1e39,1", "x,y\nz,w\n1,2"]
)
def test_a_matrix_loses_or_gains_no_row_silently(text):
    with pytest.raises(InvalidInput):
        read(text, MATRIX)


@pytest.mark.parametrize(
    "text", ["a,b\n#DIV/0!,#DIV/0!\n3,1", "a;b\n1,5 €;2,5 €\n3;1", "a\n#DIV/0!\n3"]
)
def test_a_first_row_of_bad_cells_is_not_taken_for_the_header(text):
    any_width = Signature.of([TensorSpec("x", "FP32", [-1, -1])], [])
    with pytest.raises(InvalidInput, match="line 2 has no numbers"):
        read(text, any_width)
    assert read("Title\na\n3", any_width) == {"x": [[3]]}


TEXTS = st.text(' ,;"\r\nab\xe9', min_size=1).filter(str.strip)
ROWS = st.tuples(TEXTS, st.floats(allow_nan=False), st.integers(-(2**63), ID))


@given(st.lists(ROWS, min_size=1), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
def test_what_the_csv_module_writes_is_read_back_in_any_blocks(rows, quoting):
    filler = [("a" * 100, 0.5, 1)] * 170  # More than the reader takes to find the header.
    text = io.StringIO()
    csv.writer(text, quoting=quoting).writerows([PEOPLE.inputs, *filler, *rows])
    reader = CsvReader(io.BytesIO(text.getvalue().encode()), PEOPLE)
    columns = read_blocks(reader.columns, reader.blocks(20)).values()
    found = list(zip(*(column.tolist() for column in columns), strict=True))
    assert found[len(filler) :] == [(x.encode(), y, z) for x, y, z in rows]


CELLS = st.sampled_from(
    [
        *[
            "",
            " ",
            "1",
            "-0.5",
            "1.234",
            "1,234",
            "2,5",
            "1e999",
            "007",
            "nan",
            "a",
            "#",
            '"a;b"',
            '""',
        ],
        *['"1"', '"a""b"', 'a"b', '"a"b', '"', " 2 ", "1_0", "0x1", "\xe9", "\x0c"],
    ]
)


def outcome(text):
    try:
        reader = CsvReader(io.BytesIO(text.encode()), tabular(a="BYTES", b="FP64"))
        return repr(read_blocks(reader.columns, reader.blocks(1)))
    except InvalidInput as fault:
        return str(fault)


@settings(max_examples=400)
@given(st.lists(st.tuples(CELLS, CELLS), max_size=3), st.sampled_from(",;\t"), st.booleans())
def test_the_fast_path_reads_as_the_csv_module_does(rows, delimiter, is_crlf):
    text = ("\r\n" if is_crlf else "\n").join(map(delimiter.join, [("a", "b"), *rows]))
    with mock.patch.object(CsvReader, "_read_plain", return_value=None):
        expected = outcome(text)
    assert outcome(text) == expected


def test_written_text_is_no_formula():
    texts = ["=1+1", "+A1", "-A1", "@x", "\tx", " =x", "-5", "-1,5", "a=b"]
    CsvWriter(out := io.BytesIO()).write({"=a": texts, "b": np.full(len(texts), -2.5)})
    rows = list(csv.reader(io.StringIO(out.getvalue().decode())))
    assert rows == [
        ["'=a", "b"],
        *(["'" + text, "-2.5"] for text in texts[:6]),
        *([text, "-2.5"] for text in texts[6:]),
    ]
