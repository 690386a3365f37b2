"""The README's and the manual's examples, run as they are written."""

import json
import re
import shutil
import subprocess
import sys

import pytest

from tensorgate.config.model_toml import ModelConfig
from tensorgate.config.settings import Settings
from tests.support import ROOT

PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/README.md")]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.DOTALL)


def assert_curls_answer_as_shown(server, text):
    examples = re.findall(r"^(curl .*)\n# (.*)$", text.replace("\\\n", ""), re.MULTILINE)
    assert examples
    for command, shown in examples:
        command = command.replace("localhost:8000", f"--silent --noproxy '*' {server.url}")
        assert subprocess.check_output(command, shell=True, text=True, timeout=40) == shown


def test_the_demos_requests(demo):
    assert_curls_answer_as_shown(demo, blocks("README.md", "sh")[1])
    assert_curls_answer_as_shown(demo, "".join(blocks("docs/protocols.md", "sh")))


def test_the_on_demand_page(serve):
    command, requests = blocks("docs/on-demand.md", "sh")
    server = serve(*command.split()[2:])
    assert_curls_answer_as_shown(server, requests)
    names = re.findall(r"# TYPE (tensorgate_on_demand\w+)", server.http.get("/metrics").text)
    page = (ROOT / "docs/on-demand.md").read_text("utf-8")
    assert names == sorted(re.findall(r"^\| `(tensorgate_\w+)`", page, re.MULTILINE))


@pytest.mark.heavy
def test_the_grpcurl_commands(demo):
    if not shutil.which("grpcurl"):
        pytest.skip("grpcurl is not installed")

    def run(commands):
        commands = commands.replace("localhost:8001", demo.grpc_address)
        return subprocess.check_output(["sh", "-ec", commands], text=True, timeout=40)

    command, _, shown = blocks("README.md", "sh")[2].partition("\n# ")
    assert json.loads(run(command)) == json.loads(shown)
    output = run(blocks("docs/grpc.md", "sh")[1])
    assert all(x in output for x in ("PredictionService", "raw_input_contents", "measurements"))


def test_the_grpc_page(demo):
    source = blocks("docs/grpc.md", "python")[0].replace("localhost:8001", demo.grpc_address)
    output = subprocess.check_output([sys.executable, "-c", source], text=True, timeout=40)
    assert source.endswith(f"# {output}")


def test_the_line_that_the_server_prints_works(demo):
    command = demo.wait_for_log(r"Try it:\n  (curl .*)\n")[1] + " --silent --noproxy '*'"
    assert subprocess.check_output(command, shell=True, timeout=40) == b'{"predictions":[2.5]}'


def test_the_readmes_own_model(repository, serve):
    (repository / "scaler").mkdir()
    (repository / "scaler/model.py").write_text(blocks("README.md", "python")[0])
    assert_curls_answer_as_shown(serve(repository), blocks("README.md", "sh")[-1])


def test_the_models_page(repository, serve):
    model, mounting = blocks("docs/models.md", "python")
    (folder := repository / "prices").mkdir()
    (folder / "model.py").write_text(model)
    (folder / "model.toml").write_text(blocks("docs/models.md", "toml")[0])
    (folder / "prices.json").write_text('{"tea": 3}')
    server = serve(repository)
    rows = [{"item": "tea", "count": 4}]
    assert server.predict("prices", instances=rows).json() == {"predictions": [6.0]}
    assert server.predict("prices", instances=["gin"]).json() == {"error": "no such item: 'gin'"}
    subprocess.run([sys.executable, "-c", mounting], cwd=repository.parent, check=True, timeout=60)


@pytest.mark.parametrize(("page", "model"), [("settings", Settings), ("models", ModelConfig)])
def test_every_setting_is_documented(page, model):
    text = (ROOT / f"docs/{page}.md").read_text("utf-8")
    assert [x for x in model.model_fields if not re.search(rf"\| .*`\[*{x}\]*`", text)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in headings]
