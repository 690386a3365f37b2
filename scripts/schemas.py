"""Writes the files in schemas/ from the code; with --check, only says whether they match it."""

import json
import sys
from pathlib import Path

from tensorgate import create_app
from tensorgate.config.model_toml import ModelConfig

FOLDER = Path(__file__).parents[1] / "schemas"


def main() -> int:
    documents = {
        "openapi.json": create_app(demo=True).openapi(),
        "model.schema.json": ModelConfig.model_json_schema(),
    }
    stale = []
    for name, document in documents.items():
        file = FOLDER / name
        if "--check" not in sys.argv:
            file.write_text(json.dumps(document, indent=2) + "\n", "utf-8")
        elif not file.exists() or json.loads(file.read_text("utf-8")) != document:
            stale.append(name)
            print(f"schemas/{name} is out of date; run python scripts/schemas.py")
    return 1 if stale else 0


if __name__ == "__main__":
    sys.exit(main())
