"""Writes tiny Hugging Face models with random weights."""

import json
import string
import warnings

WORDS = "the a cat dog sat on mat ada lived in london where did sport news this example is query"
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *dict.fromkeys([*WORDS.split(), *string.ascii_lowercase, *".,?:"]),
    *(f"##{letter}" for letter in string.ascii_lowercase),
]
LENGTH = 48
SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.5,  # So that different texts get clearly different answers.
}
CHAT_TEMPLATE = (
    "{% for x in messages %}{% if x.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "{{ x.role }}: {{ x.content }}\n{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def _labels(labels):
    names = dict(enumerate(labels))
    return {"id2label": names, "label2id": {y: x for x, y in names.items()}} if labels else {}


def _save(folder, class_name, config):
    import torch
    import transformers

    torch.manual_seed(0)
    model = getattr(transformers, class_name)(config).eval()
    model.save_pretrained(folder)
    return model


def _word_pieces(folder):
    from transformers import BertTokenizer

    vocabulary = {token: index for index, token in enumerate(VOCABULARY)}
    BertTokenizer(vocab=vocabulary, model_max_length=LENGTH).save_pretrained(folder)


def bert(folder, head="Model", labels=(), **more):
    from transformers import BertConfig

    sizes = SIZES | {"vocab_size": len(VOCABULARY), "max_position_embeddings": LENGTH}
    _word_pieces(folder)
    return _save(folder, f"Bert{head}", BertConfig(**sizes, **_labels(labels), **more))


def sentence_model(folder, pooling="mean", dense=False):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    model = bert(folder)
    parts = [modules.Transformer(str(folder)), modules.Pooling(16, pooling)]
    parts += [modules.Dense(16, 8)] if dense else []
    sentences = SentenceTransformer(
        modules=[*parts, modules.Normalize()], prompts={"query": "query: "}
    )
    sentences.save(str(folder), create_model_card=False)
    return model


def vit(folder):
    from transformers import ViTConfig, ViTImageProcessorPil

    config = ViTConfig(**SIZES, image_size=16, patch_size=8, **_labels(["cat", "dog", "eel"]))
    _save(folder, "ViTForImageClassification", config)
    ViTImageProcessorPil(size={"height": 16, "width": 16}).save_pretrained(folder)


def gpt(folder, chat_template=None):
    """Each token is one byte, so characters often span several."""
    from tokenizers.pre_tokenizers import ByteLevel
    from transformers import GPT2Config, GPT2Tokenizer

    tokens = ["<|endoftext|>", *sorted(ByteLevel.alphabet())]
    tokenizer = GPT2Tokenizer(vocab={token: i for i, token in enumerate(tokens)}, merges=[])
    tokenizer.chat_template = chat_template
    tokenizer.save_pretrained(folder)
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 512, "initializer_range": 0.5}
    config = GPT2Config(**sizes, vocab_size=len(tokens), bos_token_id=0, eos_token_id=0)
    _save(folder, "GPT2LMHeadModel", config)


def t5(folder):
    from transformers import T5Config

    _word_pieces(folder)
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 32, "num_layers": 1, "num_heads": 2}
    config = T5Config(**sizes, vocab_size=len(VOCABULARY), decoder_start_token_id=0)
    config.initializer_factor = 5.0
    _save(folder, "T5ForConditionalGeneration", config)


def export(model, folder, output):
    """Replace the folder's weights with onnx/model.onnx."""
    import torch

    names = ["input_ids", "attention_mask", "token_type_ids"]

    class Graph(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = model

        def forward(self, *inputs):
            return self.model(**dict(zip(names, inputs, strict=True)))[0]

    model.set_attn_implementation("eager")
    ids = torch.tensor([[2, 5, 3], [2, 3, 0]])
    (folder / "onnx").mkdir()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        torch.onnx.export(
            Graph().eval(),
            (ids, (ids > 0).long(), ids * 0),
            folder / "onnx/model.onnx",
            input_names=names,
            output_names=[output],
            dynamic_axes={name: {0: "rows", 1: "tokens"} for name in names},
            dynamo=False,
        )
    (folder / "model.safetensors").unlink()


def edit_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))
