"""Writes the generated files. --check only compares them.

They are the JSON in schemas/, the tables of docs/settings.md, and schemas/grpc/ in compiled form.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from google.protobuf.descriptor_pb2 import FileDescriptorSet
from pydantic import ByteSize

from tensorgate import create_app
from tensorgate.config.model_toml import ModelConfig
from tensorgate.config.settings import Settings

ROOT = Path(__file__).parents[1]
DESCRIPTORS = "app/tensorgate/protocols/descriptors"
# A table starts at the setting that its comment names, and ends where the next one starts.
_TABLE = re.compile(r"(<!-- scripts/schemas.py: settings from (\w+) -->\n)(?:\|.*\n|\n)*")


def show_default(value: object) -> str:
    if value is None or value == []:
        return ""
    if isinstance(value, bool):
        return "on" if value else "off"
    if isinstance(value, ByteSize):
        return value.human_readable(separator=" ").replace(".0 ", " ")
    return f"`{value}`" if isinstance(value, str) else str(value)


def settings_row(name: str) -> str:
    field = Settings.model_fields[name]
    meaning = re.sub(r"[*|~<]", r"\\\g<0>", " ".join(field.description.split()))
    return f"| `{name}` | {show_default(field.default)} | {meaning} |\n"


def settings_page(page: str) -> str:
    names = list(Settings.model_fields)
    starts = [names.index(name) for _, name in _TABLE.findall(page)]
    bounds = zip([0, *starts[1:]], [*starts[1:], len(names)], strict=True)

    def table(match: re.Match[str]) -> str:
        rows = "".join(map(settings_row, names[slice(*next(bounds))]))
        return f"{match[1]}\n| Setting | Default | Meaning |\n| --- | --- | --- |\n{rows}\n"

    return _TABLE.sub(table, page)


def descriptors() -> dict[str, bytes]:
    """A file for each .proto file, and for each of protobuf's own that they import."""
    folder = ROOT / "schemas/grpc"
    with tempfile.NamedTemporaryFile() as output:
        protoc = [sys.executable, "-m", "grpc_tools.protoc", "-I.", "--include_imports"]
        names = sorted(str(path.relative_to(folder)) for path in folder.rglob("*.proto"))
        subprocess.run([*protoc, f"-o{output.name}", *names], cwd=folder, check=True)
        files = FileDescriptorSet.FromString(output.read()).file
    for file in files:
        file.ClearField("options")  # They are for other languages, and vary with protoc.
    stems = {file.name.removesuffix(".proto").replace("/", "."): file for file in files}
    return {f"{DESCRIPTORS}/{stem}.binpb": file.SerializeToString() for stem, file in stems.items()}


def main() -> int:
    texts = {
        "schemas/openapi.json": json.dumps(create_app(demo=True).openapi(), indent=2) + "\n",
        "schemas/model.schema.json": json.dumps(ModelConfig.model_json_schema(), indent=2) + "\n",
        "docs/settings.md": settings_page((ROOT / "docs/settings.md").read_text("utf-8")),
    }
    contents = {name: text.encode() for name, text in texts.items()} | descriptors()
    stale = []
    for file in (ROOT / DESCRIPTORS).glob("*.binpb"):
        if "--check" not in sys.argv:
            file.unlink()
        elif (name := str(file.relative_to(ROOT))) not in contents:
            stale.append(name)
    for name, content in contents.items():
        file = ROOT / name
        read = json.loads if file.suffix == ".json" else bytes  # The order of keys may vary.
        if "--check" not in sys.argv:
            file.write_bytes(content)
        elif not file.exists() or read(file.read_bytes()) != read(content):
            stale.append(name)
    for name in stale:
        print(f"{name} is out of date; run python scripts/schemas.py")
    return 1 if stale else 0


if __name__ == "__main__":
    sys.exit(main())
