"""What a Parquet file is charged before another reader unpacks it."""

from io import BytesIO

import pytest

from tensorgate.protocols.tables.parquet import ParquetFile, arrow

pytestmark = pytest.mark.heavy

TEXT = "x" * 10_000


@pytest.mark.parametrize("cell", [TEXT, [TEXT], [[TEXT], None], {"a": 1, "b": [TEXT]}], ids=type)
def test_text_that_is_stored_once_is_charged_for_each_cell(cell):
    pa, file, sizes = arrow(), BytesIO(), []
    pa.parquet.write_table(pa.table({"x": [cell] * 1000}), file, row_group_size=300)
    ParquetFile(file, sizes.append).charge_all()
    assert 1000 * len(TEXT) < sum(sizes) < 1100 * len(TEXT)
