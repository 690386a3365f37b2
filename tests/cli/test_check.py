"""`tensorgate check`, on repositories with one model for each thing that can go right or wrong."""

import json
import shutil
import signal
import subprocess
import sys

import pytest

from tests.cli.checking import Checked, run_curl, tensorgate
from tests.gates import Gate, is_running
from tests.runtimes.triton import composed
from tests.runtimes.triton.folders import X_TO_Y, write_python
from tests.support import PATIENCE_S, Server, eventually, write_model

BATCHED = "max_batch_size = 8"
DYNAMIC = "max_batch_size: 4 dynamic_batching {}" + X_TO_Y
HOSTILE_NAME = "it's $(x) a?b#c"


def model(body, shape="[-1, 3]", datatype="FP32", output='"FP32", None'):
    return f"""
class Tested(Model):
    inputs = [TensorSpec("x", "{datatype}", {shape})]
    outputs = [TensorSpec("y", {output})]

    def predict(self, inputs):
        x = inputs["x"]
        {body}
"""


def calling(name):
    return model(f'return context.infer("{name}", inputs)').replace("inputs):", "inputs, context):")


def with_load(load, body='return {"y": x * 2}'):
    return f"{model(body)}\n    def load(self):\n        {load}\n"


# It raises the call's error again as its own, so only the text is left of it.
RERAISES = """
class TritonPythonModel:
    def execute(self, requests):
        response = call("absent", x_of(requests[0])).exec()
        if response.has_error():
            raise RuntimeError(response.error().message())
        return [answer(y_of(response))]
"""


THREAD = 'execution = "thread"'
PROCESS = 'execution = "process"'
INLINE = 'execution = "inline"'
WARMUP = "[[warmup]]\nzeros = { x = [1, 3] }"
ABORT = "import resource; resource.setrlimit(resource.RLIMIT_CORE, (0, 0)); os.abort()"
ON_A_GPU = 'device = "cuda"\ninstances = 2'
DOUBLE = model('return {"y": x * 2}')
PICKY = model(
    'return {"y": [{b"tea": 1.0, b"gin": 2.0}[item] for item in x]}', "[-1]", datatype="BYTES"
)
UNEVEN = """
class Uneven(Model):
    inputs = [TensorSpec("x", "FP32", [-1])]
    outputs = [TensorSpec("boxes", "FP32", [-1]), TensorSpec("count", "INT64", [-1])]

    def predict(self, inputs):
        return {"boxes": [0.5, 0.7], "count": [2]}
"""
ROUTER = model("return context.infer(x[0].decode(), inputs)", "[-1]", "BYTES").replace(
    "inputs):", "inputs, context):"
)
LISTED = """
class TritonPythonModel:
    def execute(self, requests):
        return [respond(y=read(request, "x") * 2) for request in requests]
"""


@pytest.fixture(scope="module")
def sound(tmp_path_factory):
    """Models with no fault, and what `check` says of them."""
    folder = tmp_path_factory.mktemp("sound") / "models"
    noisy = 'print("from Python"); os.write(1, b"from C"); return {"y": x * 2}'
    write_model(folder, HOSTILE_NAME, model(noisy), config=BATCHED)
    write_model(folder, "picky", PICKY)
    warmup = BATCHED + '\n[[warmup]]\ninputs = { x = ["tea", "gin"] }\nparameters.on = 2030-01-01'
    write_model(folder, "picky_warmed", PICKY, config=warmup)
    write_model(folder, "centred", model('return {"y": x - x.mean(axis=0)}'))
    write_model(folder, "random", model('return {"y": x + np.random.rand()}'), config=BATCHED)
    write_model(folder, "constant", model('return {"y": x * 0}'), config=BATCHED)
    write_model(folder, "uneven", UNEVEN)
    write_model(folder, "summed", model('return {"y": x.sum(axis=0)}'), config=BATCHED)
    window = 'return {"y": x[:, 0, 20, 20]}'
    write_model(folder, "pictures", model(window, "[-1, 3, -1, -1]"), config="versions = 'all'")
    write_model(folder, "pictures", model(window, "[-1, 3, 224, 224]"), version=2)
    write_python(folder, "listed", LISTED, DYNAMIC)
    write_model(folder, "double", composed.NATIVE_DOUBLE)
    composed.write_ensemble(folder, "ensemble", ("double", "x", "t"), ("double", "t", "y"))
    caller = """
    class TritonPythonModel:
        def execute(self, requests):
            return [answer(y_of(call("double", x_of(x)).exec())) for x in requests]
    """
    composed.write_python(folder, "bls", caller)
    composed.write_python(folder, "sequence", composed.DOUBLE, "sequence_batching {}")
    write_model(folder, "stream", model('yield from [{"y": x}] * 100'))
    write_model(folder, "a_first", calling("m_middle"), config=WARMUP)
    write_model(folder, "m_middle", calling("z_last"), config=f"{PROCESS}\n{WARMUP}")
    write_model(folder, "z_last", with_load("import sys; assert not sys.argv[1:]"))
    write_model(folder, "twins", model('x *= 2; return {"y": x}'), config="instances = 2")
    write_model(folder, "dice", model('return {"y": x + np.random.rand()}'), config="instances = 2")
    write_model(folder, "warns", DOUBLE, config=ON_A_GPU)
    write_model(folder, "warns_alone", DOUBLE, config=f"{ON_A_GPU}\n{PROCESS}")
    write_model(folder, "router", ROUTER)
    (folder / "notes").mkdir()
    (folder / "notes/todo.txt").touch()
    return folder, Checked(folder)


def test_a_sound_repository_passes_and_its_models_prints_stay_out_of_the_json(sound):
    _, checked = sound
    assert (checked.report["passed"], checked.report["faults"]) == (True, 0)
    assert "from Python" in checked.process.stderr
    assert "from C" in checked.process.stderr
    assert [finding["level"] for finding in checked.report["findings"]] == ["warning"]
    assert checked.versions("double")[0]["signatures"][0]["inputs"] == [
        {"name": "x", "datatype": "INT64", "shape": [-1], "optional": False}
    ]


@pytest.mark.parametrize(
    ("name", "levels", "words"),
    [
        (HOSTILE_NAME, ["ok request", "ok batching"], "on 4 different rows"),
        ("listed", ["ok request", "ok batching"], "on 4 different rows"),
        ("picky", ["warning request"], "[[warmup]] request in model.toml. It said: model 'picky'"),
        ("picky_warmed", ["ok warmup", "ok request", "ok batching"], "on 2 different rows"),
        ("centred", ["ok request", "note batching"], "keep batching off"),
        ("random", ["ok request", "warning batching"], "'y' changes from one call to the next"),
        ("constant", ["ok request", "warning batching"], "proves little"),
        ("summed", ["ok request", "warning batching"], "for 4 rows, output 'y' has shape [3]"),
        ("uneven", ["ok request", "note batching"], "batching would not work"),
        ("pictures", ["ok request", "ok batching"] * 2, "batching is off"),
        ("ensemble", ["ok request", "ok batching"], "batching is off"),
        ("bls", ["ok request", "ok batching"], "batching is off"),
        ("sequence", ["ok request"], "a made-up request in v2"),
        ("a_first", ["ok warmup", "ok request", "ok batching"], "batching is off"),
        ("twins", ["ok request", "ok request", "ok batching"], "batching is off"),
        ("dice", ["ok request", "note request", "note batching"], "changes from one call"),
        ("router", ["warning request"], "unknown model 'hello'"),
        ("stream", ["ok request"], "a made-up request in v2"),
    ],
)
def test_what_is_said_of_models_with_no_fault(sound, name, levels, words):
    _, checked = sound
    assert checked.levels(name) == levels, checked.findings(name)
    assert words in checked.findings(name)[-1]


def test_a_warning_in_a_load_is_reported_once_and_for_that_model(sound):
    _, checked = sound
    names = {model["name"] for model in checked.report["models"]}
    found = [(x, y) for x in sorted(names) for y in checked.findings(x) if "warning load" in y]
    assert [name for name, _ in found] == ["warns", "warns_alone"]
    assert all("device is 'cuda', which has no effect" in text for _, text in found)


def test_every_printed_command_works_against_the_server(sound):
    folder, checked = sound
    names = {model["name"] for model in checked.report["models"]} - {"picky", "router"}
    with Server(folder.parent, folder) as server:
        replies = {x: [run_curl(line, server) for line in checked.commands(x)] for x in names}
    assert all(replies.values())
    assert replies[HOSTILE_NAME][1] == b'{"outputs":[[2.0,2.0,2.0]]}'
    assert json.loads(replies["ensemble"][0])["outputs"][0]["data"] == [4]
    assert replies["stream"][0].count(b"data: ") == 100
    assert [json.loads(x)["model_version"] for x in replies["pictures"][::2]] == ["2", "1"]
    assert max(map(len, checked.commands("pictures"))) < 300


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not on PATH")
@pytest.mark.heavy
def test_every_printed_grpcurl_command_works_against_the_server(sound):
    folder, checked = sound
    replies = {}
    with Server(folder.parent, folder, "--grpc-port=0") as server:
        for version in checked.report["models"]:
            if version["name"] not in ("picky", "router"):
                line = version["signatures"][0]["grpcurl"]
                line = line.replace("127.0.0.1:8001", server.grpc_address)
                reply = subprocess.check_output(line, shell=True, text=True, timeout=PATIENCE_S)
                assert "errorMessage" not in reply
                replies.setdefault(version["name"], []).append(reply)
    assert json.loads(replies[HOSTILE_NAME][0])["outputs"][0]["contents"] == {
        "fp32Contents": [2] * 3
    }
    assert replies["stream"][0].count('"outputs"') == 100
    assert [json.loads(x)["modelVersion"] for x in replies["pictures"]] == ["2", "1"]


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    write_model(folder, "crashes", model(ABORT))
    write_model(folder, "crashes_alone", model(ABORT), config=PROCESS)
    write_model(folder, "crashes_loading", "os._exit(3)")
    write_model(folder, "hangs", model("time.sleep(600)"), config="timeout_s = 0.1")
    write_model(folder, "misspelt", model('return {"y": numpy.exp(x)}'))
    write_model(folder, "misdeclared", model('return {"y": x}', output='"FP32", [-1]'))
    write_model(folder, "misconfigured", DOUBLE, config="max_batch = 4")
    write_model(folder, "centred", model('return {"y": x - x.mean(axis=0)}'), config=BATCHED)
    write_model(folder, "sorted", model('return {"y": np.sort(x)}', "[-1]"), config=BATCHED)
    reverses = model('return {"y": x[::-1]}', "[-1]", "BYTES", '"BYTES", [-1]')
    write_model(folder, "reversed", reverses, config=BATCHED)
    write_python(folder, "swapped", LISTED.replace("in requests]", "in requests[::-1]]"), DYNAMIC)
    write_python(folder, "first_only", LISTED.replace("in requests]", "in requests[:1]]"), DYNAMIC)
    write_model(folder, "caller", calling("absent"))
    composed.write_python(folder, "bls_caller", RERAISES, toml=THREAD)
    write_model(folder, "main_thread", with_load("import signal; signal.signal(10, print)"))
    write_model(folder, "a_victim", model('return {"y": np.sinc(x)}'))
    write_model(folder, "patches", with_load("np.sinc = lambda x: undefined"))
    counts = with_load("self.n = np.n = getattr(np, 'n', 0) + 1", 'return {"y": x * self.n}')
    write_model(folder, "shares", counts, config="instances = 2")
    write_model(folder, "sound", DOUBLE)
    write_model(folder, "blocks", calling("sound"), config=INLINE)
    write_model(folder, "calls_crashes", calling("crashes"))
    write_model(folder, "freezes", model("time.sleep(600)"), config=f"{INLINE}\ntimeout_s = 0.1")
    write_model(folder, "crashes_loading", DOUBLE, version=0)
    write_model(folder, "rollout", DOUBLE)
    write_model(folder, "rollout", "1 / 0", version=2)
    return Checked(folder)


@pytest.mark.parametrize(
    ("name", "check", "words"),
    [
        ("crashes", "request", "killed by signal 6"),
        ("crashes", "request", 'would stop every model; set execution = "process"'),
        ("crashes_alone", "request", "the process of model 'crashes_alone' was killed by signal 6"),
        ("bls_caller", "request", "unknown model 'absent'"),
        ("calls_crashes", "request", "It had called 'crashes', which may be the cause"),
        ("blocks", "request", "an inline model would block the server"),
        ("freezes", "request", "did not answer within 0.1 s"),
        ("main_thread", "load", "signal only works in main thread"),
        ("a_victim", "request", "NameError"),
        ("shares", "request", "y[0][0] is 1.0 from instance 0, 2.0 from instance 1"),
        ("crashes_loading", "load", "exited with status 3"),
        ("hangs", "request", "did not answer within 0.1 s"),
        ("misspelt", "request", "NameError"),
        ("misdeclared", "request", "declared with shape [-1], got [1, 3]"),
        ("misconfigured", "load", "did you mean 'max_batch_size'"),
        ("centred", "batching", "is 0.0 alone, "),
        ("sorted", "batching", "an answer depends on the other requests"),
        ("reversed", "batching", "y[0] is b'hello' alone"),
        ("swapped", "batching", "y[0][0] is 2.0 alone"),
        ("first_only", "batching", "a list of 4 responses, got 1"),
        ("caller", "request", "unknown model 'absent'"),
        ("rollout", "load", "ZeroDivisionError"),
    ],
)
def test_each_fault_is_found_whatever_the_other_models_do(faulty, name, check, words):
    (fault,) = [x for x in faulty.findings(name) if x.startswith("fault")]
    assert fault.startswith(f"fault {check}:")
    assert words in fault
    assert not faulty.report["passed"]


@pytest.mark.parametrize(("name", "versions"), [("rollout", [2, 1]), ("crashes_loading", [1, 0])])
def test_the_version_that_would_serve_in_place_of_a_broken_one_is_checked(faulty, name, versions):
    assert [model["version"] for model in faulty.versions(name)] == versions
    assert faulty.levels(name) == ["fault load", "ok request", "ok batching"]


def test_a_sound_model_is_reported_once_and_passes_among_faulty_ones(faulty):
    assert faulty.levels("sound") == ["ok request", "ok batching"]


def test_ctrl_c_ends_the_command_and_its_child_during_a_load(repository):
    gate = Gate(repository)
    gate.write()
    command = [sys.executable, "-m", "tensorgate", "check", str(repository)]
    # A shell's background job ignores SIGINT, and so would its children.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with gate.marker("hold-load"), subprocess.Popen(command, stderr=subprocess.PIPE) as process:
        try:
            eventually(lambda: gate.events("loading"), "the load to begin")
            process.send_signal(signal.SIGINT)
            assert process.communicate(timeout=PATIENCE_S)[1].strip() == b"Aborted!"
        finally:
            process.kill()
    assert process.returncode == 1
    assert not is_running(gate.events("loading")[0]["pid"])


def test_layout_mistakes_are_explained(repository):
    write_model(repository, "named_v1", DOUBLE, version="v1")
    write_model(repository, "too_deep", DOUBLE, version="1/export")
    (write_model(repository, "misplaced", DOUBLE) / "model.toml").touch()
    ended = tensorgate("check", repository)
    assert ended.returncode == 1
    assert "it holds 'v1'; name that version's folder 1" in ended.stdout
    assert "the model in 'export' is one level too deep" in ended.stdout
    assert "model.toml is ignored; move it up" in ended.stdout
    assert ended.stdout.endswith("Failed: 2 models, 3 faults, 0 warnings\n")


@pytest.mark.parametrize(("path", "words"), [("", "no models were found"), ("x", "does not exist")])
def test_nothing_to_check_is_a_fault(repository, path, words):
    report = Checked(repository / path).report
    assert not report["passed"]
    assert words in report["findings"][-1]["message"]


def test_one_file_with_strict_and_a_models_text_kept_from_the_terminal(tmp_path):
    file = write_model(tmp_path, "m", model(r'raise InvalidInput("\x1b[2Jno")')) / "model.py"
    ended = tensorgate("check", file, "--strict", "--model-name=own", "--http-port=9000")
    assert ended.returncode == 1
    assert r"It said: \x1b[2Jno" in ended.stdout
    assert "  input    x FP32 [-1, 3]\n" in ended.stdout
    assert "curl http://127.0.0.1:9000/v1/models/own:predict -d" in ended.stdout
    assert ended.stdout.endswith("Failed: 1 model, 0 faults, 1 warning\n")


def test_the_command_line_imports_neither_tool_until_it_runs():
    program = "import sys, tensorgate.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"numpy", "tensorgate.cli.check.run", "tensorgate.cli.compare.client"} & {*loaded}
