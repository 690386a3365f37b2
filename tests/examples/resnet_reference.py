"""Runs the export, then prints what transformers itself makes of some photos.

One process does both, as importing transformers takes most of the time.
"""

import json
import runpy
import sys

import torch
from PIL import Image
from transformers import ConvNextImageProcessorPil, ResNetForImageClassification

_, export, repository, *photos = sys.argv
sys.argv = [export, repository]
name = runpy.run_path(export, run_name="__main__")["MODEL"]

processor = ConvNextImageProcessorPil.from_pretrained(name)
model = ResNetForImageClassification.from_pretrained(name)
rows = []
for photo in photos:
    with torch.no_grad():
        (logits,) = model(**processor(Image.open(photo), return_tensors="pt")).logits
    scores, indices = logits.softmax(-1).topk(5)
    labels = [model.config.id2label[index] for index in indices.tolist()]
    rows.append({"labels": labels, "scores": scores.tolist()})
print(json.dumps(rows))
