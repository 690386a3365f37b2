"""Adds MiniLM's published files to this example's model repository."""

import argparse
import shutil
from pathlib import Path

from huggingface_hub import hf_hub_download

MODEL = "Xenova/all-MiniLM-L6-v2"
FILES = {"minilm/1/model.onnx": "onnx/model.onnx", "tokenizer/1/tokenizer.json": "tokenizer.json"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "repository", nargs="?", type=Path, default=Path(__file__).parent / "models"
    )
    repository = parser.parse_args().repository
    for name, published in FILES.items():
        (repository / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(hf_hub_download(MODEL, published), repository / name)
    print(f"Serve it with: tensorgate triton --model-repository {repository}")


if __name__ == "__main__":
    main()
