"""The invariants hold however steps interleave, wherever one crashes, and whatever goes missing meanwhile.

BANDITFLOW_SEQUENCES says how many sequences to try, and BANDITFLOW_SEED which.
"""

import copy
import gzip
import json
import os
import random
import shutil
import tempfile
from collections import Counter
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import pyarrow.parquet as pq
import pytest
from hypothesis import Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from banditflow.backends.runner import Runner
from banditflow.config.experiment import Experiment
from banditflow.errors import ConfigError, DataError, HealthError, NoRowsError
from banditflow.jobs.spec import load_spec
from banditflow.jobs.train.spec import TrainSpec
from banditflow.learners.loading import learner_class
from banditflow.steps import approve, deploy, evaluate, join, join_plan, train_plan, trials
from banditflow.steps.options import SCRATCH, JoinOptions, TrainOptions
from banditflow.store.ledger import ledger
from banditflow.store.ledger.actors import Actor
from banditflow.store.ledger.approval import Approval
from banditflow.store.ledger.records import Serving
from banditflow.store.models import load_policy
from banditflow.store.rows import RowRange
from banditflow.store.store import Store
from banditflow.times import to_ms
from tests.any_order.mishaps import dying_at, remember_sql
from tests.rig import HOUR, START, by_sign, decision, hours, reward

SEQUENCES, STEPS = int(os.environ.get("BANDITFLOW_SEQUENCES", 10)), 25
LAST_HOUR = 4
CRASHES = st.none() | st.none() | st.integers(0, 9)
WHICH, SPLITS = st.integers(0, 99), st.sampled_from([None, None, 0.5, 0.8, 1])
HARMS = st.sampled_from(["expire", "truncate", "restore"])
TALLIES = [f"tests.any_order.mishaps:{name}" for name in ("RunningTally", "Tally")]
LEARNERS = st.sampled_from([*TALLIES * 9, "vw", "default"])
SEEN = Counter()  # what happened, so that a run can show that it tried it all
_rows, _beginnings = {}, {}


@cache
def traffic(hour):
    """An hour's log files by name. Their revision is one that any canary counts as its own."""
    draws, folder, decisions, rewards = random.Random(hour), f"{START + hour * HOUR:%Y/%m/%d/%H}", [], []
    for n in range(40):
        seen, action, second = [draws.choice([-1, 1])], draws.choice("abc"), hour * 3600 + 1000 + 40 * n
        fields = {"observation": seen, "action": action, "action_prob": 1 / 3, "revision": 1000}
        decisions.append(decision(f"{hour}-{n}", second, **fields))
        rewards.append(reward(f"{hour}-{n}", by_sign(seen, action), second + 5))
    return {
        f"decisions/{folder}/first": as_lines(decisions[:20]),
        f"decisions/{folder}/second": as_lines(decisions[20:]),
        f"rewards/{folder}/packed": gzip.compress(as_lines(rewards), mtime=0),
    }


def as_lines(lines):
    return "".join(json.dumps(line) + "\n" for line in lines).encode()


class AnyOrder(RuleBasedStateMachine):
    """Steps are planned at one moment and finished at another, as overlapping runs do."""

    def __init__(self, scratch):
        super().__init__()
        self.scratch, self.folder = scratch, Path(tempfile.mkdtemp(dir=scratch))
        self.planned, self.checked = [], 0
        self.past = SimpleNamespace(
            hours=0, requests=0, evaluations=[], joins=[], loaded=set(), banned=set(),
            taught={}, chosen_on={}, parents={}, rewards={},
        )  # fmt: skip

    def teardown(self):
        SEEN["sequences"] += 1
        shutil.rmtree(self.folder)

    @property
    def state(self):
        return self.store.ledger.state()

    def restart(self):
        self.store = Store(self.experiment, lambda: START + 1000 * HOUR)

    def owner(self):
        self.past.requests += 1
        return f"request {self.past.requests}"

    def rows(self, parts):
        """Read without the product's own reader."""
        for part in parts:
            if part.output not in _rows:
                file = self.folder / self.store.outputs.get(part.output).path("rows.parquet")
                columns = ["event_id", "time_ms", "sample_prob", "reward", "rewards"]
                _rows[part.output] = pq.ParquetFile(file).read(columns).to_pylist()
            start, end = to_ms(part.start), to_ms(part.end)
            for row in _rows[part.output]:
                if start <= row["time_ms"] < end and part.above < row["sample_prob"] <= part.up_to:
                    yield row

    def rows_of(self, segments, split=1):
        return self.rows(
            RowRange(output=segment.join.id, start=segment.start, end=segment.end, up_to=split)
            for segment in segments
        )

    @initialize(learner=LEARNERS, gate=st.sampled_from([True, True, False]))
    def begin(self, learner, gate):
        rivals = [learner, {"name": "bolder", "learner": {"type": learner, "floor": 0.2}}]
        self.experiment = Experiment(
            name="test", store=self.folder, actions=list("abc"), learner=learner, gate=gate,
            rewards={"combine": "sum"}, trials={"candidates": rivals},
        )  # fmt: skip
        self.restart()
        if (learner, gate) not in _beginnings:
            self.whole_run(0.8), self.whole_run(1)
            kept = shutil.copytree(self.folder, tempfile.mkdtemp(dir=self.scratch), dirs_exist_ok=True)
            _beginnings[learner, gate] = kept, self.past
        else:
            shutil.copytree(
                _beginnings[learner, gate][0], self.folder, copy_function=os.link, dirs_exist_ok=True
            )
        self.past = SimpleNamespace(
            **{k: copy.copy(v) for k, v in vars(_beginnings[learner, gate][1]).items()}
        )

    @rule(split=SPLITS, damaged=st.none() | WHICH)
    def whole_run(self, split, damaged=None):
        if self.past.hours <= LAST_HOUR:
            for name, content in traffic(self.past.hours).items():
                (self.store.root / name).replace(content)
            self.past.hours += 1
            if damaged is not None:
                self.harm_a_log(-1, damaged, "truncate", False)
        waiting, self.planned = self.planned, []
        for spec in join_plan.plan_catch_up(self.store, JoinOptions(hours(self.past.hours - 1))):
            self.join(spec)
        self.plan_training(split, self.past.hours, False)
        while self.planned:
            self.finish(0, None)
        self.plan_evaluation(-1), self.finish(0, None), self.apply(-1, None)
        self.planned = waiting

    @rule(start=WHICH, length=st.integers(1, 4), correction=st.booleans(), at_once=st.booleans())
    def plan_join(self, start, length, correction, at_once):
        start %= 2 * self.past.hours
        if correction:
            hour = start // 2
            line = reward(f"{hour}-0", -1, hour * 3600 + 1010)
            (self.store.root / f"rewards/refund-{hour}").replace(as_lines([line]))
        span = hours(start / 2, min((start + length) / 2, self.past.hours))
        [spec] = join_plan.plan_range(self.store, JoinOptions(span, by_window=False))
        self.planned.append(partial(self.join, spec))
        if at_once:
            self.finish(-1, None)

    def join(self, spec):
        try:
            joined = join.record(self.store, spec, Runner(self.store, "test").run(spec))
        except DataError as error:
            assert "since it was listed" in str(error)
            SEEN["joins of files that went after planning"] += 1
        else:
            kept = {"lost_logs": "for lost logs", "newer_join": "as newer"}.get(joined.kept_because)
            SEEN[
                f"joins kept {kept}" if kept else "joins held back" if joined.join.held_back else "joins"
            ] += 1

    @rule(split=SPLITS, until=st.integers(1, LAST_HOUR + 1), scratch=st.booleans())
    def plan_training(self, split, until, scratch):
        request = TrainOptions(span=hours(-1, until), split=split, parent=SCRATCH if scratch else None)
        with suppress(NoRowsError, HealthError):
            if isinstance(spec := train_plan.plan(self.store, request), TrainSpec):
                self.check_lesson(spec, request)
                self.planned.append(
                    lambda: train_plan.record(self.store, spec, Runner(self.store, "test").run(spec))
                )

    @rule(split=st.sampled_from([None, 0.5, 0.8]), at_once=st.booleans())
    def plan_trials(self, split, at_once):
        request = TrainOptions(split=split)
        try:
            cycle = trials.plan(self.store, request)
        except (NoRowsError, HealthError):
            return
        for entrant in cycle.entrants:
            if entrant.spec:
                self.check_lesson(load_spec(self.store, TrainSpec, entrant.spec), request)
        self.planned.append(partial(self.run_trials, cycle))
        if at_once:
            self.finish(-1, None)

    def run_trials(self, cycle):
        for entrant in cycle.entrants:
            trials.attempt_once(self.store, entrant, Runner(self.store, "test"))
        winner = trials.choose(self.store, cycle).winner
        self.past.chosen_on[winner] = {row["event_id"] for row in self.rows(cycle.validation.parts)}
        assert not self.past.chosen_on[winner] & self.ids_taught(cycle.models), "chosen on learned rows"
        SEEN["cycles of trials"] += 1

    def check_lesson(self, spec, request):
        taught = self.past.taught
        inherited = taught[spec.parent] if spec.parent and learner_class(spec.learner).continues else []
        taught[spec.id] = inherited + [(row["event_id"], row["reward"]) for row in self.rows(spec.parts)]
        self.past.parents.setdefault(spec.id, spec.parent)
        assert len(dict(taught[spec.id])) == len(taught[spec.id]), "a decision was learned twice"
        usable, learned = self.state.usable(request.span), dict(taught[spec.id])
        least, most = (
            {row["event_id"]: row["reward"] for row in self.rows_of(usable, request.split or split)}
            for split in (self.store.experiment.split, 1)
        )
        assert least.items() <= learned.items() <= most.items(), (
            "a model learned superseded, excluded or future rows, or missed some"
        )

    def ids_taught(self, models):
        return {event_id for model_id in models for event_id, _ in self.past.taught[model_id]}

    @rule(which=WHICH)
    def plan_evaluation(self, which):
        models = list(self.state.models)
        spec = evaluate.plan(self.store, models[which % len(models)], asked_for=True)
        rivals = spec.serving.models
        for parts, judged in ((spec.evidence, [spec.model_id, *rivals]), (spec.canary_evidence, rivals)):
            seen = self.ids_taught(judged).union(*(self.past.chosen_on.get(model, ()) for model in judged))
            assert not seen & {row["event_id"] for row in self.rows(parts)}, "judged on rows that it has seen"
        self.planned.append(
            lambda: self.past.evaluations.append(
                evaluate.record(self.store, spec, Runner(self.store, "test").run(spec))
            )
        )

    @precondition(lambda self: self.planned)
    @rule(which=WHICH, crash=CRASHES)
    def finish(self, which, crash):
        pending = self.planned[which % len(self.planned)]
        with dying_at(crash):
            with suppress(NoRowsError):
                pending()
            self.planned.remove(pending)
        if pending in self.planned:
            SEEN["crashes"] += 1
            self.restart()

    @rule(which=WHICH, crash=CRASHES)
    def apply(self, which, crash):
        evaluation, before = self.past.evaluations[which % len(self.past.evaluations)], self.state.serving
        with dying_at(crash):
            deploy.apply(self.store, evaluation, self.owner())
        if self.state.serving != before:
            assert (evaluation.against_revision, before.frozen) == (before.revision, False)
            assert self.state.serving == evaluation.proposal
            SEEN["deploys"] += 1

    @rule(crash=CRASHES, overtaken=st.booleans())
    def two_people_roll_back(self, crash, overtaken):
        seen = self.state.serving.live
        if overtaken and seen:
            self.whole_run(0.8)
        before = self.state.serving
        with suppress(ConfigError):
            with dying_at(crash):
                deploy.rollback(self.store, None, "", self.owner(), rollback_from=seen)
            deploy.rollback(self.store, None, "", self.owner(), rollback_from=seen)
            after = self.state.serving
            assert (after.revision, after.canary) == (before.revision + 1, None)
            assert after.live != seen
            self.past.banned |= {seen, *before.shares} - {after.live}
            self.past.parents[after.live] = None  # a person chose it, even if it descends from what went
            SEEN["rollbacks" if before.live == seen else "rollbacks that a promotion overtook"] += 1

    @rule(crash=CRASHES, which=st.none() | WHICH)
    def propose_and_approve(self, crash, which):
        evaluation, now = self.past.evaluations[-1], self.store.clock()
        proposal = Approval(
            id=self.owner(), evaluation_id=evaluation.id, model_id=evaluation.model_id,
            serving=Serving(live=evaluation.model_id), against_revision=self.state.serving.revision,
            asked_by=Actor(kind="run"), task_id="approve", asked=now, deadline=now + HOUR,
        )  # fmt: skip
        earlier = list(self.state.approvals.values())
        if earlier and which is not None:
            asked = earlier[which % len(earlier)]
            stands = asked.state == "waiting" and asked.against_revision == self.state.serving.revision
            answered = approve.answer(self.store, asked, approved=True, person="someone", at=now)
            assert (answered.state == "approved") == (stands or asked.state == "approved")
        with dying_at(crash):
            approve.ask(self.store, proposal)

    @rule(frozen=st.sampled_from([True, False, False]))
    def freeze(self, frozen):
        deploy.set_frozen(self.store, frozen, "", self.owner())

    @rule(hour=st.integers(1, LAST_HOUR), undo=st.booleans())
    def exclude(self, hour, undo):
        deploy.exclude(self.store, hours(hour + 0.25, hour + 0.5), "", undo=undo)

    @rule(hour=WHICH, which=WHICH, harm=HARMS, join_again=st.booleans())
    def harm_a_log(self, hour, which, harm, join_again):
        hour %= self.past.hours
        name, content = list(traffic(hour).items())[which % 3]
        if harm == "expire":
            (self.store.root / name).remove()
        else:
            cut = 0 if harm == "restore" else 4 if name.endswith("packed") else 200
            (self.store.root / name).replace(content[: len(content) - cut])
        if join_again:
            self.plan_join(2 * hour, 2, False, True)

    @rule(hour=WHICH, harm=st.none() | HARMS, which=WHICH)
    def retry_an_overtaken_join(self, hour, harm, which):
        self.plan_join(2 * hour, 2, False, False)
        if harm:
            self.harm_a_log(hour, which, harm, False)
        self.plan_join(2 * hour, 2, True, True), self.finish(-1, None)

    @rule(which=WHICH)
    def truncate_a_cache(self, which):
        if files := sorted(file for file in self.folder.glob("cache/**/*") if file.is_file()):
            file = self.store.locate(str(files[which % len(files)]))
            file.replace(file.read()[:-2])
            self.restart()

    @rule(which=WHICH, without_cache=st.booleans())
    def lose_a_ledger_entry_for_a_while(self, which, without_cache):
        """A process that starts meanwhile refuses, or knows all that is true."""
        self.freeze(not self.state.serving.frozen), self.freeze(not self.state.serving.frozen)
        before = self.state
        lost = self.folder / f"ledger/{1 + which % (before.length - without_cache):010d}.json"
        lost.rename(aside := self.folder / "aside")
        if without_cache:
            shutil.rmtree(self.folder / "cache/ledger")
        self.restart()
        try:
            assert self.store.ledger.serving() == before.serving
            assert self.state == before
            assert self.store.ledger.whole_state() == before
        except DataError as error:
            assert "is missing" in str(error)
            SEEN["gaps refused"] += 1
        with suppress(DataError):
            deploy.exclude(self.store, hours(-9), "", undo=True)
        assert not lost.exists(), "an entry was written into the gap"
        aside.rename(lost)

    @invariant()
    def the_ledger_is_in_order_and_nothing_is_lost(self):
        state, past = self.state, self.past
        if state.length == self.checked:
            return
        for number in range(max(self.checked, len(past.joins)) + 1, state.length + 1):
            event = json.loads((self.folder / f"ledger/{number:010d}.json").read_bytes())["event"]
            past.joins.append(event if event["kind"] == "join" else None)
        self.checked = state.length

        revisions = [deployment.serving.revision for deployment in state.deployments]
        assert revisions == list(range(1, len(revisions) + 1))
        assert sum(approval.state == "waiting" for approval in state.approvals.values()) <= 1
        applied = [deployment.evaluation_id for deployment in state.deployments if deployment.evaluation_id]
        assert len(applied) == len(set(applied))
        for segment in state.timeline:
            start, end = segment.model_dump(mode="json", include={"start", "end"}).values()
            covering = [plan for plan in past.joins if plan and plan["start"] < end and start < plan["end"]]
            assert segment.join.id == covering[-1]["id"]
            assert segment.join.as_of == max(plan["as_of"] for plan in covering), "an old plan won"

        rewards = {row["event_id"]: row["rewards"] for row in self.rows_of(state.timeline)}
        assert all(rewards.get(event, -1) >= count for event, count in past.rewards.items()), "rows were lost"
        healthy = self.rows_of(stretch for stretch in state.timeline if not stretch.join.held_back)
        past.rewards |= {row["event_id"]: row["rewards"] for row in healthy}

        for model_id in state.serving.models:
            if model_id not in past.loaded:
                load_policy(self.store.outputs, model_id), past.loaded.add(model_id)
            while model_id:
                assert model_id not in past.banned
                model_id = past.parents[model_id]


@pytest.mark.slow
def test_the_invariants_hold_in_any_order(tmp_path, monkeypatch):
    remember_sql(monkeypatch, tmp_path / "joins")
    monkeypatch.setattr(ledger, "PAGE", 20)
    machine = seed(int(os.environ.get("BANDITFLOW_SEED", 0)))(lambda: AnyOrder(tmp_path))
    # Shrinking a failure takes many minutes, and a sequence is short enough to read.
    options = settings(max_examples=SEQUENCES, stateful_step_count=STEPS, phases=[Phase.generate])
    run_state_machine_as_test(machine, settings=options)
    print(dict(SEEN))
    assert SEEN["sequences"] >= SEQUENCES
    assert len(SEEN) == 12 or SEQUENCES < 200, "some kind of mishap was never tried"
