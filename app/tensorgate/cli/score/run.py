"""Reads a file in blocks, scores each, and writes the results."""

import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any, BinaryIO

import click

from tensorgate.cli.score.files import READERS, WRITERS, format_of, passed_on, replacing
from tensorgate.cli.score.model import Scorer
from tensorgate.errors import ConfigError, InvalidInput, Origin
from tensorgate.protocols.tables.columns import Columns
from tensorgate.protocols.tables.writers import output_columns
from tensorgate.util.text import counted, listing, quote

_BLOCK_SIZE = 2 << 20


def score(
    model: Path, source: Path, output: Path, keep: Sequence[str], outputs: Sequence[str]
) -> None:
    came, wanted = format_of(source), format_of(output, is_output=True)
    if output.exists() and (output.samefile(source) or not output.is_file()):
        raise ConfigError(f"{output} is the input, or is no regular file; choose another output")
    with source.open("rb") as file, replacing(output) as out:
        writer = WRITERS[wanted](out)
        with contextlib.closing(writer), Scorer(model, outputs) as scorer:  # type: ignore[type-var]
            try:
                reader = READERS[came](file, scorer.signature, keep)
                rows = _score_blocks(scorer, reader, writer, file, source, came, wanted)
            except InvalidInput as fault:
                trace = "" if fault.origin is Origin.FRAMEWORK else fault.trace
                raise InvalidInput(f"{source}: {fault}", trace=trace) from None
    click.echo(f"Scored {counted(rows, 'row')} into {output}", err=True)


def _score_blocks(
    scorer: Scorer, reader: Any, writer: Any, file: BinaryIO, source: Path, came: str, wanted: str
) -> int:
    columns: Columns = reader.columns
    if columns.matrix and len(columns.specs) > 1:
        names = listing([columns.header[position] for position in columns.specs])
        click.echo(f"Note: the model's columns have no names; it gets {names}, in order", err=True)
    kept_names = [columns.header[position] for position in columns.kept]
    total = reader.row_count if came == "parquet" else source.stat().st_size
    rows, heading = 0, None
    with contextlib.ExitStack() as stack:
        bar = None
        if sys.stderr.isatty():
            bar = stack.enter_context(click.progressbar(length=total, file=sys.stderr))
        for block in reader.blocks(_BLOCK_SIZE):
            outputs = scorer.score(columns.tensors(block), block)
            results = outputs if wanted == "jsonl" else output_columns(outputs, scorer.description)
            for name in results.keys() & kept_names:
                raise InvalidInput(f"the kept column {quote(name)} has an output's name; rename it")
            if list(results) != (heading := heading or list(results)):
                raise InvalidInput(f"from {block.where(0)} on, the model's outputs change shape")
            kept = (passed_on(cells, came, wanted) for cells in block.kept)
            writer.write(dict(zip(kept_names, kept, strict=True)) | results)
            rows += len(block.numbers)
            if bar:
                bar.update((rows if came == "parquet" else file.tell()) - bar.pos)
    if not rows:
        raise InvalidInput("the table has a header but no rows")
    if columns.ignored:
        note = f"Note: ignored {listing(columns.ignored)}; use --keep to copy a column"
        click.echo(note, err=True)
    return rows
