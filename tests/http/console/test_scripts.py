"""The console's pure modules, run in the browser that they are written for."""

import json
import random
import re
from bisect import bisect_left
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tensorgate.telemetry.metrics import SECONDS
from tests.http.console.browser import IN_A_BROWSER, run_in_shell

pytestmark = IN_A_BROWSER

AWKWARD = [*"'\"\\$`!%@-\n\r\t\0\x1b\x7f01 cé😀", "\\c", "\\0", "$(exit)", "%s", "\\n"]
DOCUMENTS = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text('a1"\\,:[]{} \né😀'),
    lambda inner: st.lists(inner) | st.dictionaries(st.text('01a"_'), inner),
    max_leaves=30,
)


@pytest.fixture(scope="module")
def run(launch, demo):
    """Evaluate a function of a module's exports and of one more value."""
    page = launch("chromium").new_page()
    page.goto(f"{demo.url}/v2")

    def run(module, function, value):
        script = f"async (x) => ({function})(await import('/ui/static/{module}'), x)"
        return page.evaluate(script, value)

    return run


@settings(max_examples=40)
@given(document=DOCUMENTS, is_ascii=st.booleans())
def test_json_is_laid_out_and_rewritten_with_no_change(run, document, is_ascii):
    text = json.dumps(document, ensure_ascii=is_ascii)
    both = "(json, text) => [json.format(text), json.unparse(json.parse(text))]"
    for result in run("json.js", both, text):
        assert json.dumps(json.loads(result)) == json.dumps(document)


def test_json_that_is_cut_anywhere_loses_nothing(run):
    text = '{"a":["x\\"y\\\\",[NaN,-1e5,{}],[[]]],"__proto__":{"b64":"]"}}]]'
    cuts = [text[:end] for end in range(len(text) + 1)]
    shown = run("json.js", "(json, cuts) => cuts.map(json.format)", cuts)
    assert [re.sub(r"\s", "", x) for x in shown] == cuts


@pytest.mark.parametrize("shell", ["sh", "bash"])
def test_a_shell_gives_curl_the_very_body(run, tmp_path, shell):
    pick = random.Random(0)
    bodies = ["".join(pick.choices(AWKWARD, k=pick.randrange(9))) for _ in range(60)]
    bodies += ["@pasted.sh", "é" * 39_000, "😀'" * 60_000]
    write = "(curl, bodies) => bodies.map((x) => curl.curlCommand('url', [x], {}))"
    commands = run("request/curl.js", write, bodies)
    assert not re.search(r"[\0-\t\v-\x1f\x7f]", "".join(commands))
    # A program of its own, so that the system's limit on arguments holds as it does for curl.
    (stand_in := tmp_path / "curl").write_text(
        '#!/bin/sh\ncase "$4 $5" in "--data-raw "*) printf %s "$5";; "--data-binary @-") cat;; esac'
    )
    stand_in.chmod(0o755)
    script = "PATH=.:$PATH\n" + "\nprintf '<end>'\n".join(commands)
    assert run_in_shell(script, tmp_path, shell).decode().split("<end>") == bodies


A, B = {"b64": "@a"}, {"b64": "@b"}


@pytest.mark.parametrize(
    ("route", "shape", "names", "before", "after"),
    [
        ("predict", [-1], "ab", {"instances": [[[0.5]]]}, {"instances": [A, B]}),
        ("predict", [-1, 1], "ab", {"instances": [B]}, {"instances": [[A], [B]]}),
        ("predict", [1, -1], "ab", {"inputs": {"n": 1}}, {"inputs": {"n": 1, "x": [[A, B]]}}),
        ("predict", [], "a", {"inputs": "hello"}, {"inputs": {"x": A}}),
        ("predict", None, "a", {}, {"inputs": {"x": [A]}}),
        (
            *("predict", [-1], "a", {"instances": [{"x": "", "n": 1}, {"x": "kept", "n": 2}]}),
            {"instances": [{"x": A, "n": 1}, {"x": "kept", "n": 2}]},
        ),
        (
            *("infer", [-1, 1], "ab", {"id": "7"}),
            {
                "id": "7",
                "inputs": [{"name": "x", "datatype": "BYTES", "shape": [2, 1], "data": [A, B]}],
            },
        ),
        ("generate_stream", [1], "a", {"n": 1}, {"n": 1, "x": [A]}),
    ],
)
def test_files_take_their_place_in_any_form_of_body(run, route, shape, names, before, after):
    arguments = [json.dumps(before), route, {"name": "x", "shape": shape}, list(names)]
    assert (
        json.loads(run("request/attachments.js", "(m, x) => m.withFiles(...x)", arguments)) == after
    )


def test_two_inputs_may_have_different_files_of_one_name(run):
    script = """async ({ attach, bodyOf }, text) => {
        const files = new Map();
        for (const [name, content] of [["x", "old"], ["y", "two"], ["x", "one"]]) {
            text = attach(text, "predict", { name, shape: [] }, [new File([content], "f")], files);
        }
        return (await bodyOf(text, files)).text();
    }"""
    sent = json.loads(run("request/attachments.js", script, "{}"))
    assert sent == {"inputs": {"x": {"b64": "b25l"}, "y": {"b64": "dHdv"}}}


def reading(source, clock_s, fast, slow):
    """Totals after so many requests of 0.5 s and of 1.5 s, with two rows each."""
    count = fast + slow
    traffic = {"requests": count, "failures": slow, "0": fast, "1": slow, "calls": count}
    traffic |= {"seconds": fast * 0.5 + slow * 1.5, "rows": 2 * count}
    return {"source": source, "clock_s": clock_s, "traffic": traffic, "models": []}


def test_points_come_only_from_two_readings_of_one_server(run):
    readings = [
        reading("a", 10, 100, 0),
        reading("a", 12, 118, 2),
        reading("b", 500, 9000, 0),  # Another replica.
        reading("a", 14, 118, 2),
        reading("a", 15, 3, 0),  # A restart.
        reading("a", 15.01, 4, 0),  # Too soon to give a rate.
    ]
    script = """async ({ History }, readings) => {
        const { figuresOf } = await import("/ui/static/traffic/totals.js");
        const history = new History();
        readings.forEach((state, at) => history.add(state, at));
        const plotted = ({ rise, seconds }) => (rise ? figuresOf(rise, seconds, [1, 2]) : null);
        return [history.pointsOf("").map(plotted), history.hasManySources];
    }"""
    points, has_many_sources = run("traffic/history.js", script, readings)
    assert has_many_sources
    assert points == [
        None,
        {"rate": 10, "failures": 1, "mean": 0.6, "p95": 1.25, "rows": 2},
        None,
        {"rate": 0, "failures": 0, "mean": None, "p95": None, "rows": None},
        None,
    ]


def percentiles(run, samples):
    """What the page makes of each list of times, once the server has put them in buckets."""

    def totals(times):
        buckets = Counter(str(bisect_left(SECONDS, time)) for time in times)
        return {**buckets, "seconds": sum(times)}

    script = "(m, [all, bounds]) => all.map((totals) => m.latencyOf(totals, bounds).p95)"
    return run("traffic/totals.js", script, [list(map(totals, samples)), list(SECONDS)])


def test_the_percentile_of_one_request_is_exact(run):
    times = [0.00003, 0.0042, 0.105, 0.25, 7.7, 200]
    assert percentiles(run, [[time] for time in times]) == pytest.approx(times)


def test_the_percentile_of_a_steady_model_is_close(run):
    pick = random.Random(0)
    times = [0.105 + pick.expovariate(1 / 0.0023) for _ in range(650)]
    assert percentiles(run, [times]) == pytest.approx([sorted(times)[617]], rel=0.03)


@pytest.mark.parametrize(("spread", "error"), [(0.02, 0.2), (0.3, 0.1), (1.5, 0.1)])
def test_the_percentile_is_close_at_any_scale(run, spread, error):
    """It is worst for a steady model whose times lie on both sides of a bucket's bound."""
    pick = random.Random(0)
    medians = [0.0003 * 1.37**step for step in range(28)]
    samples = [sorted(x * pick.lognormvariate(0, spread) for _ in range(1000)) for x in medians]
    assert percentiles(run, samples) == pytest.approx([x[949] for x in samples], rel=error)


def test_a_share_is_not_rounded_to_all_or_to_none(run):
    script = "(m, parts) => parts.map((part) => m.percent(part, 100000))"
    shown = run("units.js", script, [0, 1, 10_049, 99_999, 100_000])
    assert shown == ["0%", "<0.1%", "10%", ">99.9%", "100%"]
