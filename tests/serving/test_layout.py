import pytest

from tensorgate.serving.layout import overlooked, why_no_model


def make(folder, files):
    for name in files.split():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).touch()
    return folder


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ("", "it is empty; the layout is"),
        ("v1/model.py", "it holds 'v1'; name that version's folder 1"),
        ("2.0/model.onnx", "it holds '2.0'; name that version's folder 2"),
        ("src/model.py", "the model in 'src' is one level too deep"),
        ("scaler.py", "it holds 'scaler.py'; name it model.py"),
        ("m.keras", "model.export()"),
        ("model.pkl", "load it from a model.py"),
        ("notes.txt", "it holds 'notes.txt'; the layout is"),
    ],
)
def test_a_folder_with_no_model_is_explained(tmp_path, files, reason):
    assert reason in why_no_model(make(tmp_path, files))


@pytest.mark.parametrize(
    ("files", "notes"),
    [
        ("1/model.py model.toml labels.txt warmup/x", []),
        ("model.py model.toml", []),
        ("1/model.py V2/model.py", ["V2 is ignored; name that version's folder 2"]),
        (
            "model.py 2/model.py",
            ["model.py is ignored, as there are version folders; move it into one"],
        ),
        (
            "1/model.py 1/model.toml",
            ["1/model.toml is ignored; move it up, beside the version folders"],
        ),
    ],
)
def test_files_that_have_no_effect_are_named(tmp_path, files, notes):
    assert [x.removeprefix(f"{tmp_path}/") for x in overlooked(make(tmp_path, files))] == notes


def test_the_server_logs_them(repository, serve):
    server = serve(make(repository, "m/v1/model.py n/model.toml n/v3/model.py"))
    assert "m, which holds no model: it holds 'v1'" in server.log
    assert "v3 is ignored; name that version's folder 3" in server.log
