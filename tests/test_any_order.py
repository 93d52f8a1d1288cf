"""The invariants hold however steps interleave, and wherever one of them crashes."""

import shutil
import tempfile
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from banditflow.demo.simulation import learn
from banditflow.errors import ConfigError
from banditflow.jobs.train import NoRowsError, TrainSpec
from banditflow.steps import deploy, evaluate, join, train
from banditflow.steps.jobs import run_job
from banditflow.store.location import Location
from banditflow.store.models import load_chooser
from banditflow.store.rows import Part, read_rows
from tests.rig import Rig, hours, reward

CRASHES = st.none() | st.none() | st.integers(0, 6)


class Crash(BaseException):
    pass


@contextmanager
def dying_at(write):
    """From the `write`-th write on, nothing reaches the store, as after kill -9."""
    writes = []

    def guarded(original):
        def method(*arguments):
            writes.append(arguments[0])
            if write is not None and len(writes) > write:
                raise Crash
            return original(*arguments)

        return method

    with pytest.MonkeyPatch.context() as patch, suppress(Crash):
        for name in ("create", "replace", "upload"):
            patch.setattr(Location, name, guarded(getattr(Location, name)))
        yield writes


def outcome(rig):
    state = Rig(rig.folder).state
    return [segment.join for segment in state.timeline], sorted(state.models), state.serving


def test_a_crash_at_any_write_and_a_retry_end_as_an_undisturbed_run(tmp_path):
    before = Rig(tmp_path / "before", gate=False, learner="vw")
    before.cycle(0, events=40), before.serve(1, events=40)

    def copy(name):
        return Rig(Path(shutil.copytree(before.folder, tmp_path / str(name))), gate=False, learner="vw")

    with dying_at(None) as writes:
        learn((calm := copy("calm")).store, hours(1))
    assert len(writes) > 15
    for write in range(len(writes)):
        rig = copy(write)
        with dying_at(write):
            learn(rig.store, hours(1))
        learn(rig.configure().store, hours(1))
        assert outcome(rig) == outcome(calm), f"after a crash before {writes[write]}"
        assert "running" not in {job.outcome for job in rig.state.jobs.values()}


class AnyOrder(RuleBasedStateMachine):
    """Steps are planned at one moment and finished at another, as overlapping runs do."""

    def __init__(self):
        super().__init__()
        self.rig = Rig(Path(tempfile.mkdtemp()))
        self.hours, self.requests = 0, 0
        self.planned, self.evaluations = [], []
        self.taught, self.banned, self.parents = {}, set(), {}

    def teardown(self):
        shutil.rmtree(self.rig.folder)

    @property
    def store(self):
        return self.rig.store

    def ids(self, parts):
        return read_rows(self.store, parts, 10**6).table.to_pylist() if parts else []

    def owner(self):
        self.requests += 1
        return f"request {self.requests}"

    @initialize(learner=st.sampled_from(["vw", "vw", "default"]), gate=st.sampled_from([True, True, False]))
    def begin(self, learner, gate):
        self.rig.configure(learner=learner, gate=gate)
        self.whole_run(0.8), self.whole_run(1)

    @rule(split=st.sampled_from([0.5, 0.8, 1]))
    def whole_run(self, split):
        self.rig.serve(self.hours, events=40)
        join.run(self.store, join.plan_catch_up(self.store, hours(self.hours)))
        self.hours += 1
        waiting, self.planned = self.planned, []
        self.plan_training(split, self.hours, False)
        while self.planned:
            self.finish(0, None)
        self.plan_evaluation(-1), self.finish(0, None), self.apply(-1, None)
        self.planned = waiting

    @rule(start=st.integers(0, 20), length=st.integers(1, 4), correction=st.booleans(), at_once=st.booleans())
    def plan_join(self, start, length, correction, at_once):
        start %= 2 * self.hours
        if correction:
            self.rig.log("rewards", [reward(f"{start // 2}-0", -self.requests - 1)], hour=start // 2)
        span = hours(start / 2, min((start + length) / 2, self.hours))
        self.planned += [(join, spec) for spec in join.plan_range(self.store, span, by_window=False)]
        if at_once:
            self.finish(-1, None)

    @rule(split=st.sampled_from([0.5, 0.8, 1]), until=st.integers(1, 8), scratch=st.booleans())
    def plan_training(self, split, until, scratch):
        request = train.Request(span=hours(-1, until), split=split, parent=train.SCRATCH if scratch else None)
        spec = train.plan(self.store, request)
        if not isinstance(spec, TrainSpec):
            return
        inherited = self.taught[spec.parent] if spec.parent and spec.learner.type == "vw" else []
        self.taught[spec.id], self.parents[spec.id] = inherited + self.ids(spec.parts), spec.parent
        counts = Counter(row["event_id"] for row in self.taught[spec.id])
        assert set(counts.values()) <= {1}, "a decision was learned twice"
        current = self.ids(
            [
                Part(output=s.join.id, start=s.start, end=s.end, up_to=split)
                for s in self.rig.state.usable(request.span)
            ]
        )
        assert sorted((row["event_id"], row["reward"]) for row in self.taught[spec.id]) == sorted(
            (row["event_id"], row["reward"]) for row in current
        ), "a model learned superseded, excluded or future rows, or missed some"
        self.planned.append((train, spec))

    @rule(which=st.integers(0, 9))
    def plan_evaluation(self, which):
        models = list(self.rig.state.models)
        spec = evaluate.plan(self.store, models[which % len(models)], asked_for=True)
        rivals = [each for each in spec.serving.shares if each]
        for parts, judged in ((spec.evidence, [spec.model_id, *rivals]), (spec.canary_evidence, rivals)):
            learned = {row["event_id"] for model_id in judged for row in self.taught[model_id]}
            assert not learned & {row["event_id"] for row in self.ids(parts)}, "judged on learned rows"
        self.planned.append((evaluate, spec))

    @precondition(lambda self: self.planned)
    @rule(which=st.integers(0, 9), crash=CRASHES)
    def finish(self, which, crash):
        step, spec = pending = self.planned[which % len(self.planned)]
        with dying_at(crash):
            with suppress(NoRowsError):
                recorded = step.record(self.store, spec, run_job(self.store, spec, "test"))
                self.evaluations += [recorded] * (step is evaluate)
            self.planned.remove(pending)
        self.rig.configure()

    @rule(which=st.integers(0, 9), crash=CRASHES)
    def apply(self, which, crash):
        evaluation, before = self.evaluations[which % len(self.evaluations)], self.rig.state.serving
        with dying_at(crash):
            deploy.apply(self.store, evaluation, self.owner())
        if self.rig.state.serving != before:
            assert (evaluation.against_revision, before.frozen) == (before.revision, False)
            assert self.rig.state.serving == evaluation.proposal

    @rule(crash=CRASHES)
    def rollback(self, crash):
        before = self.rig.state.serving
        with dying_at(crash), suppress(ConfigError):
            after = deploy.rollback(self.store, None, "", self.owner()).serving
            assert after.canary is None
            self.banned |= set(before.shares) - {after.live}

    @rule(frozen=st.sampled_from([True, False, False]))
    def freeze(self, frozen):
        deploy.set_frozen(self.store, frozen, "", self.owner())

    @rule(hour=st.integers(1, 4), undo=st.booleans())
    def exclude(self, hour, undo):
        deploy.exclude(self.store, hours(hour + 0.25, hour + 0.75), "", undo=undo)

    @invariant()
    def what_is_served_loads_and_was_not_rolled_back(self):
        for model_id in self.rig.state.serving.shares:
            load_chooser(self.store.outputs, model_id)
            while model_id:
                assert model_id not in self.banned
                model_id = self.parents[model_id]

    @invariant()
    def the_ledger_is_in_order(self):
        state = self.rig.state
        assert [each.serving.revision for each in state.deployments] == list(
            range(1, len(state.deployments) + 1)
        )
        applied = [each.evaluation_id for each in state.deployments if each.evaluation_id]
        assert len(applied) == len(set(applied))
        joins = [entry.event for entry in self.store.ledger.history() if entry.event.kind == "join"]
        for segment in state.timeline:
            assert segment.join == [each for each in joins if each.overlaps(segment)][-1]
            assert self.store.outputs.find(segment.join.id)


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=10, stateful_step_count=25)
