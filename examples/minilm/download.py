"""Makes a model repository of MiniLM: the published ONNX file, and a text model in front of it."""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

MODEL = "Xenova/all-MiniLM-L6-v2"
HERE = Path(__file__).parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", nargs="?", type=Path, default=HERE / "models")
    repository = parser.parse_args().repository
    sources = {
        "minilm/1/model.onnx": hf_hub_download(MODEL, "onnx/model.onnx"),
        "embed/1/tokenizer.json": hf_hub_download(MODEL, "tokenizer.json"),
        "embed/1/model.py": HERE / "embed.py",
    }
    for name, source in sources.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(source, repository / name)
    print(f"Serve it with: tensorgate serve {repository}")


if __name__ == "__main__":
    main()
