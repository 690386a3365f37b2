"""Makes a model repository of ResNet-50: the network as a torch.export program, and its labels."""

import argparse
import shutil
from pathlib import Path

import torch
from transformers import ResNetForImageClassification

MODEL = "microsoft/resnet-50"
HERE = Path(__file__).parent


class Logits(torch.nn.Module):
    """Returns a plain dict, so that loading the program needs no class from transformers."""

    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, image: torch.Tensor) -> dict[str, torch.Tensor]:
        return {"logits": self.network(image).logits}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("repository", nargs="?", type=Path, default=HERE / "models")
    repository = parser.parse_args().repository
    (version := repository / "resnet/1").mkdir(parents=True, exist_ok=True)

    network = ResNetForImageClassification.from_pretrained(MODEL)
    # An example of one image would fix the batch size at 1.
    example, rows = torch.zeros(2, 3, 224, 224), torch.export.Dim.DYNAMIC
    program = torch.export.export(Logits(network).eval(), (example,), dynamic_shapes=[{0: rows}])
    torch.export.save(program, version / "model.pt2")

    labels = (label for _, label in sorted(network.config.id2label.items()))
    (version / "labels.txt").write_text("\n".join(labels) + "\n", "utf-8")
    shutil.copyfile(HERE / "resnet.toml", version.parent / "model.toml")
    print(f"Serve it with: tensorgate serve {repository}")


if __name__ == "__main__":
    main()
