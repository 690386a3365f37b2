from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tensorgate.config.model_toml import Latest, ModelConfig
from tensorgate.config.rollout import Rollout
from tensorgate.lifecycle.plan import Actual, absent_versions, plan
from tensorgate.lifecycle.status import State
from tensorgate.repository.wanted import VersionSpec, Wanted

LATEST = Latest(latest=1)


def load(version, files="a", **config):
    return VersionSpec("m", version, Path(str(version)), files, ModelConfig(**config))


ONE, TWO, THREE = map(load, (1, 2, 3))


def test_policies_choose_what_to_load():
    def loaded(policy, **labels):
        return [x.version for x in plan(Wanted((ONE, TWO, THREE), policy, labels), Actual()).load]

    assert loaded(LATEST) == [3]
    assert loaded(Latest(latest=2)) == [3, 2]
    assert loaded("all") == [3, 2, 1]
    assert loaded([1, 3, 9]) == [3, 1]
    assert loaded(LATEST, stable=1) == [3, 1]


def test_the_old_version_serves_until_the_new_one_is_ready():
    waiting = plan(Wanted((TWO,)), Actual({ONE: State.SERVING, TWO: State.LOADING}))
    assert (waiting.serve, waiting.unload) == ({1: ONE}, [])
    ready = plan(Wanted((TWO,)), Actual({ONE: State.SERVING, TWO: State.LOADED}))
    assert (ready.serve, ready.unload) == ({2: TWO}, [ONE])


def test_a_failed_version_gives_way_to_the_next():
    assert plan(Wanted((ONE, TWO, THREE)), Actual({THREE: State.FAILED})).load == [TWO]


def test_a_label_stays_until_its_new_version_can_answer():
    wanted = Wanted((ONE, TWO, THREE), LATEST, {"stable": 2})
    states = {ONE: State.SERVING, TWO: State.FAILED, THREE: State.SERVING}
    step = plan(wanted, Actual(states, {"stable": 1}))
    assert (step.labels, list(step.serve)) == ({"stable": 1}, [1, 3])


def split(shadow=None, **traffic):
    return Rollout({name.removeprefix("v"): share for name, share in traffic.items()}, shadow)


def test_the_policy_passes_over_the_shadow():
    step = plan(Wanted((ONE, TWO, THREE), rollout=split("3")), Actual())
    assert (step.load, step.shadow) == ([TWO, THREE], 3)


@pytest.mark.parametrize(
    ("specs", "three", "traffic"),
    [
        ((ONE, TWO, THREE), {THREE: State.LOADING}, {1: 90, 2: 10}),
        ((ONE, TWO), {}, {1: 90, 2: 10}),
        ((ONE, TWO, THREE), {THREE: State.LOADED}, {3: 80, 2: 20}),
        ((ONE, TWO, THREE), {THREE: State.FAILED}, {1: 90, 2: 10}),
    ],
    ids=["loading", "absent", "loaded", "failed"],
)
def test_a_split_stays_until_the_new_one_can_answer(specs, three, traffic):
    actual = Actual({ONE: State.SERVING, TWO: State.SERVING, **three}, {}, {1: 90, 2: 10})
    step = plan(Wanted(specs, rollout=split(v3=80, v2=20)), actual)
    assert (step.traffic, 1 in step.serve) == (traffic, 1 in traffic)


def test_a_small_share_of_a_version_that_failed_goes_to_the_others():
    states = {ONE: State.SERVING, TWO: State.LOADED, THREE: State.FAILED}
    step = plan(Wanted((ONE, TWO, THREE), rollout=split(v1=40, v2=40, v3=20)), Actual(states))
    assert step.traffic == {1: 40, 2: 40, 3: 20}


@pytest.mark.parametrize("one", [{}, {ONE: State.LOADING}, {ONE: State.FAILED}])
def test_a_label_that_has_not_moved_yet_does_not_give_its_old_version_the_new_share(one):
    wanted = Wanted((ONE, TWO, THREE), LATEST, {"stable": 1}, rollout=split(stable=100))
    states = {TWO: State.SERVING, THREE: State.SERVING, **one}
    step = plan(wanted, Actual(states, {"stable": 2, "canary": 3}, {2: 0, 3: 100}))
    assert (step.traffic, step.labels) == ({2: 0, 3: 100}, {"stable": 2})


def test_a_split_whose_every_version_failed_does_not_fall_to_the_highest():
    states = {ONE: State.SERVING, TWO: State.SERVING, THREE: State.FAILED}
    step = plan(Wanted((ONE, TWO, THREE), rollout=split(v3=100)), Actual(states, {}, {1: 100}))
    assert (step.traffic, list(step.serve)) == ({1: 100}, [1, 2])


def test_a_version_becomes_the_shadow_only_once_another_answers():
    wanted = Wanted((ONE, TWO), rollout=split("2"))
    waiting = plan(wanted, Actual({TWO: State.SERVING}))
    assert (waiting.load, waiting.traffic, waiting.shadow) == ([ONE], {2: 100}, None)
    ready = plan(wanted, Actual({TWO: State.SERVING, ONE: State.LOADED}, {}, {2: 100}))
    assert (ready.traffic, ready.shadow) == ({}, 2)


def test_versions_that_are_named_and_missing_are_reported():
    assert absent_versions(Wanted((ONE,), [1, 4], {"next": 7})) == [4, 7]


def test_settings_are_compared_as_a_model_would_see_them():
    assert load(1, parameters={"x": float("nan")}) == load(1, parameters={"x": float("nan")})
    assert load(1, parameters={"x": 1}) != load(1, parameters={"x": True})


NUMBERS = st.integers(1, 4)
FILES = st.dictionaries(NUMBERS, st.sampled_from(["a", "b", "broken"]))
WANTED = st.just(Wanted(problem="unreadable")) | st.builds(
    Wanted,
    FILES.map(lambda files: tuple(load(*item) for item in sorted(files.items()))),
    st.sampled_from([LATEST, Latest(latest=2), "all"]) | st.lists(NUMBERS, max_size=2),
    st.dictionaries(st.sampled_from(["stable", "canary"]), NUMBERS),
    rollout=st.sampled_from(
        [split(), split("2"), split("4"), split(v1=90, v2=10), split("1", v3=100, v4=0)]
    ),
)


class History:
    """Carries out plans, and checks at each step what must always hold."""

    def __init__(self):
        self.wanted, self.states, self.labels, self.serve = Wanted(), {}, {}, {}
        self.traffic, self.shadow = {}, None

    def advance(self):
        step = plan(self.wanted, Actual(self.states, self.labels, self.traffic, self.shadow))
        assert not step.traffic.get(step.shadow)
        assert all(self.states[x] in (State.LOADED, State.SERVING) for x in step.serve.values())
        assert set(step.labels.values()) <= step.serve.keys()
        assert self.labels.keys() & self.wanted.labels.keys() <= step.labels.keys()
        assert not set(step.unload) & {*step.load, *step.serve.values()}
        if self.serve.keys() - {self.shadow} and (self.wanted.specs or self.wanted.problem):
            assert step.serve.keys() - {step.shadow}
        self.states |= dict.fromkeys(step.load, State.LOADING)
        self.states |= dict.fromkeys(step.serve.values(), State.SERVING)
        self.states |= dict.fromkeys(step.unload, State.RETIRED)
        self.labels, self.serve = step.labels, step.serve
        self.traffic, self.shadow = step.traffic, step.shadow
        return step

    def finish_one(self, choice):
        loading = [x for x, state in self.states.items() if state is State.LOADING]
        if loading:
            done = loading[choice % len(loading)]
            self.states[done] = State.FAILED if done.fingerprint == "broken" else State.LOADED
            self.advance()


@given(st.lists(WANTED | st.integers(0, 3), max_size=25))
def test_any_history_keeps_serving_and_comes_to_rest(history):
    rollout = History()
    for event in history:
        if isinstance(event, Wanted):
            rollout.wanted = event
            rollout.advance()
        else:
            rollout.finish_one(event)
    for _ in range(5):
        rollout.finish_one(0)

    held = {x for x, state in rollout.states.items() if state not in (State.RETIRED, State.FAILED)}
    assert held == set(rollout.serve.values())
    step = rollout.advance()
    assert (step.load, step.unload) == ([], [])
    sound = [x for x in rollout.wanted.specs if x.fingerprint != "broken"]
    if rollout.wanted.policy == "all":
        assert set(sound) <= held
    elif sound and isinstance(rollout.wanted.policy, Latest):
        assert max(rollout.serve) >= sound[-1].version
