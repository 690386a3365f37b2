import pytest

from tensorgate.repository.scan import read_model
from tests.support import write_model

LABELS = "labels = { stable = 1, canary = 2 }\n"


def read(repository, config, versions=(1, 2)):
    for version in versions:
        write_model(repository, "m", "", version, config)
    return read_model("m", repository / "m")


@pytest.mark.parametrize(
    ("config", "advice", "mended"),
    [
        (
            LABELS + "traffic = { stable = 90, canary = 20 }",
            "add up to 110, not 100; for example, set 'stable' to 80",
            LABELS + "traffic = { stable = 80, canary = 20 }",
        ),
        (
            LABELS + "traffic = { stable = 0.9, canary = 0.1 }",
            "write percentages, such as 90 for 'stable'",
            LABELS + "traffic = { stable = 90, canary = 10 }",
        ),
        (
            LABELS + "traffic = { Stable = 100 }",
            "unknown label 'Stable' (did you mean 'stable'?)",
            LABELS + "traffic = { stable = 100 }",
        ),
        (
            "traffic = { v1 = 100 }",
            "give a version's number, or add 'v1' to labels",
            "traffic = { 1 = 100 }",
        ),
        (
            'traffic = { 1 = "90%", 2 = "10%" }',
            "traffic.1: expected percentages from 0 to 100",
            "traffic = { 1 = 33.3, 2 = 66.7 }",
        ),
        ("traffic = { 1 = 110, 2 = -10 }", "got -10", "traffic = { 1 = 100, 2 = 0 }"),
        ("traffic = { 1 = nan }", "got nan", "traffic = { 1 = 100 }"),
        ("traffic = 10", "as in traffic = { stable = 90, canary = 10 }", ""),
        ("traffic = {}", "traffic is empty; remove it", ""),
        (
            "traffic = { 2 = 10 }",
            "add the version that gets the other 90",
            "traffic = { 1 = 90, 2 = 10 }",
        ),
        ("traffic = { 1 = 100% }", "no unit or % sign", "traffic = { 1 = 100 }"),
        ("traffic = {\n1 = 100 }", "goes on one line", "traffic = { 1 = 100 }"),
        ("[labels]\na = 1\ntraffic = { a = 100 }", "traffic is under [labels]; move it", ""),
        (
            "versions = [1]\ntraffic = { 1 = 90, 2 = 10 }",
            "traffic names version 2; add it to versions",
            "versions = [1, 2]\ntraffic = { 1 = 90, 2 = 10 }",
        ),
        (
            LABELS + 'shadow = "canary"\ntraffic = { stable = 90, canary = 10 }',
            "version 2 is the shadow and also has a share of traffic; remove shadow",
            LABELS + 'shadow = "canary"\ntraffic = { stable = 100, canary = 0 }',
        ),
        ('shadow = ""', "shadow is empty; remove it", ""),
        ("```toml\nshadow = 2\n```", "remove the lines of ```", "shadow = 2"),
        ("shadow =\xa02", "is '\\xa0' (no-break space), so retype it", "shadow = 2"),
        ("shadow = \u201cnext\u201d", "(left double quotation mark), so retype it", ""),
        ("labels = { größer = 2 }", 'put such text in "quotes"', 'labels = { "größer" = 2 }'),
        ('[cache]\nttl_s = "600s"', "with no quotes or unit", "[cache]\nttl_s = 600"),
        ("shadow = true", "a label in quotes or a version number", "shadow = 2"),
        ('shadow = "next"', "unknown label 'next'", 'shadow = "2"'),
        ("versions = [2]\nshadow = 2", "add the version that is to answer", "shadow = 2"),
        (
            "[traffic]\n1 = 100\nshadow = 2",
            "move it above the first table",
            "shadow = 2\n[traffic]\n1 = 100",
        ),
    ],
)
def test_a_bad_rollout_gets_its_fix(repository, config, advice, mended):
    problem = read(repository, config).problem
    assert problem.startswith(f"{repository / 'm/model.toml'}: ")
    assert advice in problem
    assert read(repository, mended).problem == ""


def test_the_only_version_cannot_be_the_shadow(repository):
    assert "is the only version" in read(repository, "shadow = 1", versions=[1]).problem


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        ({"versions": [1]}, "not in versions; here versions is [1], from the version policy"),
        ({"labels": {"prod": 1}}, "here labels is {'prod': 1}, from version_labels"),
    ],
)
def test_a_clash_with_tf_servings_config_names_both(repository, overrides, words):
    read(repository, LABELS + "traffic = { stable = 50, canary = 50 }")
    assert words in read_model("m", repository / "m", overrides).problem


def test_a_rollout_is_no_reason_to_load_again(repository):
    before = read(repository, "").specs
    (repository / "m/model.toml").write_text(LABELS + "traffic = { stable = 100 }\nshadow = 2")
    assert read_model("m", repository / "m").specs == before


def test_two_labels_of_one_version_add_up(repository):
    wanted = read(repository, "labels = { a = 2, b = 2 }\ntraffic = { a = 50, b = 30, 1 = 20 }")
    assert wanted.rollout.shares(wanted.labels) == {2: 80, 1: 20}


def test_an_inline_shadow_is_warned_of(repository):
    (note,) = read(repository, 'execution = "inline"\nshadow = 2').notes
    assert "delays callers" in note


def test_a_split_that_was_appended_below_the_parameters_is_warned_of(repository):
    (note,) = read(repository, "[parameters]\nx = 1\ntraffic = { 1 = 100 }").notes
    assert note.startswith("traffic is under [parameters], where it routes nothing")
