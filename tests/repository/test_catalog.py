"""What a poll reads in a repository that is too large to read whole each time."""

import shutil

import pytest

from tensorgate.config.settings import Settings
from tensorgate.repository import catalog, scan
from tensorgate.repository.catalog import Catalog
from tensorgate.repository.scan import Repository
from tests.support import write_model

COUNT = 300
ROUND = 3  # The polls in which each model has a turn.


@pytest.fixture
def subject(repository):
    for number in range(COUNT):
        write_model(repository, f"m{number}", "")
    subject = Catalog(Repository(Settings(path=repository)))
    for _ in range(2):
        subject.poll(None)
    return subject


def after_a_round(subject):
    return [subject.poll(None) for _ in range(ROUND + 1)][-1]


def spy(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *x: calls.append(x) or function(*x))
    return calls


def test_a_poll_at_rest_looks_at_a_bounded_number_of_models(subject, monkeypatch):
    reads, stamps = spy(monkeypatch, scan, "read_model"), spy(monkeypatch, catalog, "_stamp")
    folders = spy(monkeypatch, scan, "holds_a_model")
    assert len(subject.poll(None)) == COUNT
    assert (len(reads), len(folders)) == (4, 0)
    assert len(stamps) <= 132
    stamps.clear()
    assert list(subject.poll({"m7", "gone"})) == ["m7"]
    assert len(stamps) == 1


def test_every_kind_of_change_shows_within_a_round(subject, repository):
    before = subject.poll(None)
    write_model(repository, "m1", "", version=2)
    write_model(repository, "m2", "changed = True")
    (repository / "m3/model.toml").write_text("instances = 2")
    shutil.rmtree(repository / "m4/1")
    found = after_a_round(subject)
    assert {name for name in before if found.get(name) != before[name]} == {"m1", "m2", "m3", "m4"}


def test_a_model_that_has_changed_is_looked_at_in_the_very_next_poll(subject, repository):
    """Otherwise files that are still arriving would seem to have settled."""
    write_model(repository, "m1", "", version=2)
    while len(subject.poll(None)["m1"].specs) < 2:
        pass
    for version in range(3, 9):
        write_model(repository, "m1", "", version=version)
        assert len(subject.poll(None)["m1"].specs) == version


def test_folders_that_come_fill_and_go_show_at_once(repository, subject):
    source = Repository(Settings(path=repository))
    source.list_models(True)
    (repository / "late").mkdir()
    shutil.rmtree(repository / "m0")
    assert not {"late", "m0"} & source.list_models(True).keys()
    assert "late, which holds no model" in source.warnings()[0]
    write_model(repository, "late", "")
    assert "late" in source.list_models(True)
    assert source.warnings() == []
