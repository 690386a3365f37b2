from tensorgate.lifecycle.eviction import Activity, Use, combined, victims

USES = {
    "needed": Use(Activity.NEEDED, 0),
    "sequence": Use(Activity.SEQUENCES, 0),
    "stream": Use(Activity.STREAMS, 1),
    "busy": Use(Activity.REQUESTS, 2),
    "busier": Use(Activity.REQUESTS, 3),
    "recent": Use(Activity.IDLE, 9),
    "old": Use(Activity.IDLE, 8),
}


def test_idle_models_go_oldest_first_and_busy_ones_only_if_asked_for():
    assert victims(USES, (), -1, 0) == []
    assert victims(USES, (), 1, 1) == ["old"]
    assert victims(USES, (), 9, 2) == ["old", "recent"]
    assert victims(USES, (), 9, 3) == ["old", "recent", "busy"]
    assert victims(USES, (), 9, 9) == ["old", "recent", "busy", "busier", "stream"]


def test_a_drain_goes_on_unless_another_model_is_idle():
    assert victims(USES, {"busier"}, 3, 3) == ["old", "recent", "busier"]
    assert victims(USES, {"busier"}, 1, 1) == ["old"]


def test_a_model_is_as_busy_and_as_recent_as_in_any_worker():
    reports = [{"m": Use(Activity.REQUESTS, 1)}, {"m": Use(Activity.IDLE, 5)}, {}]
    assert combined(reports) == {"m": Use(Activity.REQUESTS, 5)}
