"""Where a round starts from, how far it goes, and what it leaves behind."""

import time
from dataclasses import replace

import pytest
from sqlalchemy import text

from app.learning import feed, trainer
from app.learning.process import apply_retention
from app.store import rounds
from app.store.events import count_events, writing
from app.store.lease import LeaseLost, give_up_lease, hold_lease, read_state, request_round
from app.store.reading import Due, feature_bytes
from learner.durations import DAY, HOUR, MINUTE
from learner.online import Learner
from loadtest.live_path import NO_LEASE, Rehearsal
from tests.app.learning.scenes import QUICK, Scene, click, day, report, traffic


def fail(*_, **__):
    raise RuntimeError("a fault")


def test_nothing_is_learned_before_there_is_a_conversion(engine):
    scene = Scene(engine)
    assert scene.learn()["waiting_for"] == "a first click"
    overview = scene.learn(traffic(0, 9, cvr=0))
    assert (overview["waiting_for"], overview["clock"], overview["model_version"]) == ("a first conversion", None, None)


def test_a_restart_and_a_failed_round_change_nothing(engine, monkeypatch):
    steady = Scene(engine)
    steady.learn(traffic(0, 5))
    first = steady.read(rounds.find_checkpoint)
    steady.learn()
    assert (steady.served().version, steady.read(rounds.find_checkpoint)) == (1, first)

    steady.send(traffic(5, 8))
    states = set()
    with monkeypatch.context() as patch:
        patch.setattr(rounds, "report_success", fail)
        for _ in range(2):
            with pytest.raises(RuntimeError):
                steady.learn()
            states.add(steady.learner.save())
    assert (steady.served().version, steady.read(rounds.find_checkpoint)) == (1, first)

    restarted = Scene(engine)
    last_round = restarted.learn()["rounds"][0]
    assert (last_round["version"], last_round["rebuild"]) == (restarted.served().version, None)
    assert states == {restarted.learner.save()}


def test_a_write_that_commits_late_is_learned_once(engine, trained):
    scene = Scene(engine, trainer=Rehearsal)
    with engine.begin() as connection, writing(connection) as slow:
        slow.add_clicks([click("slow", day(1))])
        scene.learn(traffic(0, 5))
        before = len(trained)
    scene.learn()
    scene.learn()
    assert [record.label for record in trained[before:]] == [False]


def test_older_history_is_learned_in_its_place(engine, trained):
    scene = Scene(engine, trainer=Rehearsal)
    scene.learn(traffic(10, 15))
    trained.clear()
    scene.learn(traffic(0, 10), complete_until=day(10))
    times = [record.at for record in trained if record.task != "reversal"]
    assert times == sorted(times)
    assert (times[0], len(times)) == (day(2), 14 * 40)
    assert scene.learner.unobserved == []


@pytest.mark.parametrize(("late", "rebuilds"), [(5, False), (150, True)])
def test_a_flood_of_late_events_is_history_and_a_few_are_not(engine, trained, late, rebuilds):
    scene = Scene(engine, trainer=Rehearsal)
    scene.learn(traffic(0, 5))
    first = scene.learner
    scene.learn([click(f"late{number}", day(2)) for number in range(late)])
    assert (scene.learner is not first) == rebuilds


def test_empty_years_cost_nothing_and_a_past_log_is_learned_to_its_end(engine, trained, monkeypatch):
    steps, step = [], Learner._step
    monkeypatch.setattr(Learner, "_step", lambda *arguments: steps.append(1) or step(*arguments))
    scene = Scene(engine, replace(QUICK, interval=MINUTE), Rehearsal)
    old, new = ([click(name, at), report(name, at + 30)] for name, at in (("old", day(-7000)), ("new", day(0))))
    scene.learn(old + new, complete_until=day(5))
    assert scene.learner.clock == day(5)
    assert sum(record.label for record in trained) == 2
    assert len(steps) < 40


def test_an_event_dated_ahead_does_not_move_the_clock(engine, trained):
    scene, soon = Scene(engine, trainer=Rehearsal), time.time() + 5 * MINUTE
    scene.learn([*traffic(0, 3), click("ahead", soon), report("ahead", soon)])
    assert day(2) < scene.learner.clock < day(3)


def test_the_clock_waits_for_conversions_but_not_for_ever(engine, trained):
    scene = Scene(engine, replace(QUICK, interval=HOUR))
    scene.learn([*traffic(0, 2, daily=400), *traffic(2, 3, cvr=0)])
    assert day(2) - HOUR < scene.learner.clock < day(2) + 2 * HOUR
    assert scene.alerts() == []  # they came as a file does, and the next may be on its way
    scene.learn(traffic(3, 5, cvr=0))
    assert day(3) - HOUR < scene.learner.clock < day(3)
    assert scene.alerts() == ["conversions_missing"]


@pytest.mark.parametrize("change", [{"method": "fnw"}, {"window": 3 * DAY}])
def test_new_settings_rebuild_while_the_old_model_serves(engine, monkeypatch, change):
    Scene(engine).learn(traffic(0, 6))
    monkeypatch.setattr(feed, "CHUNK_CLICKS", 200)
    monkeypatch.setattr(trainer, "LONGEST_ROUND", 0)
    scene = Scene(engine, replace(QUICK, **change))
    ticket = scene.read(request_round)
    assert not scene.trainer.run_round(NO_LEASE)
    scene = Scene(engine, scene.learner.options)  # a restart goes on from there
    while not scene.trainer.run_round(NO_LEASE):
        assert (scene.served().version, scene.overview()["rebuilding"]) == (1, True)
        assert scene.read(read_state).answered < ticket
    overview = scene.overview()
    assert (overview["model_version"], overview["rebuilding"]) == (2, False)
    assert (overview["method"], scene.read(read_state).answered) == (scene.learner.options.method, ticket)
    assert [bool(each["rebuild"]) for each in overview["rounds"]].count(True) == 2  # the first model, and this


@pytest.mark.parametrize(("wide", "days"), [(0, 20), (1, 20), (100, 2), (200, 2)])
def test_wide_clicks_are_read_fewer_at_a_time(engine, monkeypatch, wide, days):
    monkeypatch.setattr(feed, "CHUNK_CLICKS", 400)
    events = traffic(0, 20, daily=10, cvr=0)
    for each in events[len(events) - wide :]:
        each.features = f'{{"page":"{"x" * 5000}"}}'
    Scene(engine).learn(events)
    with engine.connect() as connection:
        *_, until = feed.read_chunk(connection, Learner(QUICK, day(0)), day(20), feed.AccountNames())
    assert until == day(days)


def test_one_accounts_wide_clicks_do_not_count_against_anothers_hold(engine):
    wide = traffic(0, 2, account="wide", cvr=0)
    for each in wide:
        each.features = f'{{"page":"{"x" * 5000}"}}'
    scene = Scene(engine)
    scene.send(wide + traffic(0, 2, daily=4, account="held", cvr=0))
    everyones = Due((day(0), day(2)), [0], [])
    assert scene.read(lambda connection: feature_bytes(connection, everyones)) == 5011
    assert scene.read(lambda connection: feature_bytes(connection, everyones._replace(accounts=["held"]))) == 14


def test_a_damaged_checkpoint_is_rebuilt(engine, trained):
    Scene(engine).learn(traffic(0, 3))
    with engine.begin() as connection:
        connection.execute(text("UPDATE checkpoints SET blob = set_byte(blob, 99, get_byte(blob, 99) # 1)"))
    assert Scene(engine).learn()["rounds"][0]["rebuild"] == "the checkpoint is damaged"


def test_one_learner_holds_the_lease_until_it_runs_out_or_is_given_up(engine):
    first = hold_lease(engine, "a", 60).term
    assert hold_lease(engine, "b", 60) is None
    assert hold_lease(engine, "a", 0).term == first
    assert hold_lease(engine, "b", 60).term == first + 1
    assert hold_lease(engine, "a", 60) is None
    with engine.begin() as connection:
        give_up_lease(connection, "b")
    assert hold_lease(engine, "a", 60).term == first + 2


def test_a_learner_that_wakes_from_a_pause_cannot_commit(engine, trained, monkeypatch):
    scene, learn = Scene(engine), Learner.learn
    scene.send(traffic(0, 3))
    term = hold_lease(engine, "paused", 0).term
    monkeypatch.setattr(Learner, "learn", lambda *arguments: hold_lease(engine, "standby", 60) and learn(*arguments))
    with pytest.raises(LeaseLost):
        scene.trainer.run_round(term)
    assert (scene.read(rounds.find_checkpoint), scene.overview()["rounds"]) == (None, [])

    scene.send(traffic(3, 4))
    with pytest.raises(LeaseLost):
        scene.trainer.run_round(term)
    assert scene.read(count_events)["unread_events"] > 0


def test_retention_deletes_only_what_is_old_and_has_been_learned(engine, trained):
    scene = Scene(engine, trainer=Rehearsal)
    edge = [click("kept", day(5) + HOUR), report("kept", day(5), dated_by_day=True)]
    scene.learn([*traffic(0, 10), *edge], complete_until=day(10))
    scene.send([click("unread", day(0))])
    apply_retention(engine, scene.learner, 5 * DAY - HOUR)
    with engine.connect() as connection:
        clicks = connection.scalars(text("SELECT click_id FROM clicks ORDER BY clicked_at")).all()
        reported = connection.scalars(text("SELECT click_id FROM reports")).all()
        counts = count_events(connection)
    assert (clicks[:2], len(clicks)) == (["unread", "kept"], 2 + 5 * 40 - 2)
    assert "kept" in reported
    assert len(reported) < 7 * 20
    assert (counts["clicks"], counts["conversions"]) == (len(clicks), len(reported))
