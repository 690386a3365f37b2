import shutil

import pytest

from tests.runtimes.text import folders
from tests.support import Server, eventually

CLASSIFIER = "ForSequenceClassification"
REAL = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "minilm-onnx": "Xenova/all-MiniLM-L6-v2",
    "ms-marco": "cross-encoder/ms-marco-MiniLM-L6-v2",
}


@pytest.fixture(scope="package")
def repository(tmp_path_factory):
    from huggingface_hub import snapshot_download

    root = tmp_path_factory.mktemp("text")

    def copy(name, to, config=None):
        shutil.copytree(root / name, root / to)
        if config:
            (root / to / "model.toml").write_text(config)
        return root / to

    def with_export(name, model, output):
        folders.export(model, copy(name, f"{name}-onnx"), output)

    with_export("embed", folders.sentence_model(root / "embed", "cls"), "last_hidden_state")
    with_export("dense", folders.sentence_model(root / "dense", dense=True), "last_hidden_state")
    with_export("rerank", folders.bert(root / "rerank", CLASSIFIER, ["score"]), "logits")
    with_export("mood", folders.bert(root / "mood", CLASSIFIER, ["sad", "calm", "glad"]), "logits")
    folders.bert(root / "tags", CLASSIFIER, "abc", problem_type="multi_label_classification")
    folders.bert(root / "nli", CLASSIFIER, ["contradiction", "neutral", "entailment"])
    folders.bert(root / "ner", "ForTokenClassification", ["O", "B-PER", "I-PER", "B-LOC"])
    folders.bert(root / "qa", "ForQuestionAnswering")
    folders.bert(root / "bare")
    folders.vit(root / "vit")
    folders.gpt(root / "gpt")
    folders.gpt(root / "chat", folders.CHAT_TEMPLATE)
    folders.t5(root / "t5")
    strict = '[text]\npooling = "max"\nnormalize = false\nmax_length = 16\ntruncate = false'
    copy("embed", "strict", strict)
    copy("embed-onnx", "strict-onnx", strict)
    for name in ("embed", "embed-onnx"):  # A call starts just when its batch is full.
        copy(name, f"full-{name}", "max_batch_size = 6\nbatch_delay_ms = 30000")
    for name, repository_id in REAL.items():
        (root / name).symlink_to(snapshot_download(repository_id, ignore_patterns=_UNUSED[name]))
    return root


_UNUSED = dict.fromkeys(REAL, ("onnx/*", "openvino/*", "*.bin", "*.h5", "*.ot", "*.msgpack")) | {
    "minilm-onnx": ("onnx/model_*",)
}


@pytest.fixture(scope="package")
def server(repository, tmp_path_factory):
    server = Server(tmp_path_factory.mktemp("log"), repository, "--grpc-port=0")
    try:
        eventually(lambda: "ready, serving" in server.log or server.process.poll(), "loads", 200)
        assert "could not load" not in server.log, server.log
        yield server.wait_until_ready()
    finally:
        server.stop()
