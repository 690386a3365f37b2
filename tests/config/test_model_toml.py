import pytest

from tensorgate.config.model_toml import ModelConfig, read_model_config
from tensorgate.errors import ConfigError

FULL = """\
execution = "Process"
max_batch_size = 8
timeout_s = 5
versions = { latest = 2 }
labels = { stable = 1 }

[[warmup]]
zeros = { x = [1, 4] }

[parameters]
greeting = "héllo"
"""


def read(tmp_path, data):
    (tmp_path / "model.toml").write_bytes(data)
    return read_model_config(tmp_path / "model.toml")


@pytest.mark.parametrize("text", [FULL, "\ufeff" + FULL.replace("\n", "\r\n")])
def test_a_full_file(tmp_path, text):
    config = read(tmp_path, text.encode())
    assert (config.execution, config.max_batch_size, config.timeout_s) == ("process", 8, 5)
    assert (config.versions.latest, config.labels) == (2, {"stable": 1})
    assert config.warmup[0].zeros == {"x": [1, 4]}
    assert config.parameters == {"greeting": "héllo"}


def test_a_cache_size_is_a_plain_number(tmp_path):
    size = read(tmp_path, b"[cache]\nsize = '1.5 MiB'").cache.size
    assert (size, type(size)) == (3 << 19, int)


def test_an_empty_file_gives_the_defaults(tmp_path):
    assert read(tmp_path, b"") == ModelConfig()


@pytest.mark.parametrize(
    ("data", "text"),
    [
        (b"max_batch = 8", "unknown key 'max_batch' (did you mean 'max_batch_size'?)"),
        (b"colour = 1", "free values go under [parameters]"),
        (b"[[warmup]]\ninstances = 2", "move it above the first table"),
        (b"[[warmup]]\nzero = {}", "did you mean 'zeros'"),
        (b'instances = "2"', "instances: Input should be a valid integer, got '2'"),
        (b"cache = true", "write [cache] to turn it on"),
        (b"[cache]\nsize = 'big'", "cache.size: could not parse"),
        (b"[cache]\nsize = 100", "cache.size: Input should be greater than or equal to 1024"),
        (b"[cache]\nttl = 1", "did you mean 'ttl_s'"),
        (b"[cache]\nttl_s = 0", "cache.ttl_s: Input should be greater than 0"),
        (b"timeout_s = nan", "timeout_s: "),
        (b'execution = "fork"', "'thread', 'inline' or 'process'"),
        (b"versions = 2", "versions: expected { latest = N }"),
        (b"batch_delay_ms = 5", "does nothing without max_batch_size"),
        (b"\nexecution = process", "line 2"),
        (b"[images]\nresize = 256", "name the tensor, as in [images.INPUT]"),
        (b"[images.x]\nresize = [1, 2, 3]", "images.x.resize: expected a number of pixels or"),
        (b"[images.x]\nstd = [1, 0, 1]", "images.x.std: expected a number above 0"),
        (b"[images.x]\ncolour = 'rgb'", "did you mean 'color'"),
        (b"[images.x]\nzzz = 1", "the keys there are resize, crop,"),
        (b"[images.x]\nmax_batch_size = 1", "move it above the first table"),
        (b"[classes.y]\ntop = 5", "classes.y.labels is missing"),
        (b"[classes.y]\nlabels = 'a'\nsoftmax = true", "softmax does nothing without top"),
        (b"[classes.y]\nlabels = ['a']", "labels: Input should be a valid string"),
        (b"[[torchscript.inputs]]\nname = 'x'\ndatatype = 'long'", "write 'INT64'"),
        (b"[[torchscript.inputs]]\nname = 'x'\ndata_type = 'FP32'", "did you mean 'datatype'"),
        (b"[[torchscript.outputs]]\nname = 'y'\ndatatype = 'FP32'\n" * 2, "declared twice"),
        (b"versions = { newest = 1 }", "versions: expected { latest = N }"),
        ("instances = 2".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, data, text):
    with pytest.raises(ConfigError) as refusal:
        read(tmp_path, data)
    assert str(refusal.value).startswith(f"{tmp_path / 'model.toml'}: ")
    assert text in str(refusal.value)
