"""The four operators. docs/airflow.md describes their arguments and what they return."""

from collections.abc import Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any

from airflow.sdk import Asset, AssetAlias
from airflow.sdk.exceptions import AirflowSkipException

from banditflow.airflow.base import StepOperator, Summary
from banditflow.airflow.run import Run
from banditflow.airflow.task import Task
from banditflow.settings import Check, parse_checks
from banditflow.times import ALL_TIME, parse_span

if TYPE_CHECKING:
    from banditflow.steps.cycles import Cycle
    from banditflow.steps.train import Request
    from banditflow.store.records import Model

Time = str | datetime | None
_ANY_EXPERIMENT = AssetAlias("banditflow")


def serving_asset(experiment: str) -> Asset:
    """A name alone: given a URI, Airflow would import boto3 while it parses the DAG."""
    return Asset(f"banditflow/{experiment}", group="model")


class JoinRewardsOperator(StepOperator):
    """Joins `start` to `end`; without them, the run's window and any that were missed or gained files."""

    stage = "join"
    template_fields = ("config", "start", "end", "rewards_location", "ignore_checks")

    def __init__(
        self,
        *,
        start: Time = None,
        end: Time = None,
        rewards_location: str | None = None,
        ignore_checks: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.start, self.end = start, end
        self.rewards_location, self.ignore_checks = rewards_location, ignore_checks

    def _work(self, task: Task, run: Run) -> Summary:
        from banditflow.jobs.join import JoinSpec
        from banditflow.steps import join

        location = self.rewards_location or run.form.rewards_location
        ignored = _checks(self.ignore_checks or run.form.ignore_checks)
        span = parse_span(self.start, self.end or run.window.end) if self.start or self.end else run.window

        def plan() -> list[JoinSpec]:
            if run.catch_up and not (self.start or self.end or location):
                return join.plan_catch_up(task.store, span, ignore_checks=ignored)
            rewards = [task.place(location, "rewards_location")] if location else []
            return join.plan_range(
                task.store, span, by_window=True, rewards_from=rewards, ignore_checks=ignored
            )

        joins = []
        for spec in task.specs(JoinSpec, plan):
            joins.append(join.record(task.store, spec, task.run(spec)))
            (self.log.warning if joins[-1].kept else self.log.info)("%s", joins[-1])
        if task.experiment.aws.cloudwatch:
            from banditflow.backends.aws.metrics import report_joins

            report_joins(task.store, [joined.join for joined in joins])
        summary = join.summarise(joins)
        task.link_to(summary["join_id"])
        join.require_healthy(joins)
        # Someone who starts a run by hand wants a model from the data there is.
        if (
            summary["rows"]
            or (run.kind == "manual" and run.catch_up and self.loop is not None)
            or run.form.train_on
        ):
            return summary
        places = ", ".join(str(task.store.locate(name)) for name in task.store.decision_logs)
        self.log.info("There are no decisions for %s in %s, so nothing follows.", span, places)
        return self._finish_here(task, summary)


class TrainModelOperator(StepOperator):
    """Trains on the joined windows between `start` and `end`, or on `train_on`."""

    stage = "train"
    template_fields = (
        "config",
        "start",
        "end",
        "split",
        "parent",
        "from_scratch",
        "train_on",
        "ignore_checks",
    )

    def __init__(
        self,
        *,
        start: Time = None,
        end: Time = None,
        split: float | str | None = None,
        parent: str | None = None,
        from_scratch: bool | str = False,
        train_on: Sequence[str] = (),
        ignore_checks: Sequence[str] = (),
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.start, self.end, self.split = start, end, split
        self.parent, self.from_scratch = parent, from_scratch
        self.train_on, self.ignore_checks = train_on, ignore_checks

    def _work(self, task: Task, run: Run) -> Summary:
        from banditflow.jobs.train import NoRowsError
        from banditflow.steps import train

        own = {name: getattr(self, name) for name in ("split", "parent", "from_scratch")}
        form = (
            run.form if self.loop is not None else run.form.filled(own | {"train_on": _listed(self.train_on)})
        )
        request = train.Request(
            span=parse_span(self.start, self.end) if self.start or self.end else run.training,
            split=form.split,
            parent=train.SCRATCH if form.from_scratch else form.parent,
            data=[
                name if name.startswith("join-") else task.place(name, "train_on") for name in form.train_on
            ],
            ignore_checks=_checks(self.ignore_checks or form.ignore_checks),
        )
        try:
            return self._train(task, request)
        except NoRowsError as nothing:
            self.log.info("%s", nothing)
            return self._finish_here(task, train.summarise(None))

    def _train(self, task: Task, request: "Request") -> Summary:
        from banditflow.jobs.train import TrainSpec
        from banditflow.steps import train
        from banditflow.store.records import Model

        if task.experiment.trials:
            return self._pick_winner(task, self._trials_in_turn(task, request))
        planned = None if task.recall("specs") else train.plan(task.store, request)
        if isinstance(planned, Model):
            self.log.info("There is nothing new to learn.")
            return self._report(task, planned)
        [spec] = task.specs(TrainSpec, lambda: [planned] if planned else [])
        return self._report(task, train.record(task.store, spec, task.run(spec)))

    def _trials_in_turn(self, task: Task, request: "Request") -> "Cycle":
        from banditflow.steps import cycles

        [cycle] = task.specs(cycles.Cycle, lambda: [cycles.plan(task.store, request)])
        for done in range(task.recall("tried") or 0, len(cycle.entrants)):  # it starts over after deferring
            cycles.attempt_once(
                task.store, cycle.entrants[done], task.run, task.owner, remote=task.trains_remotely
            )
            task.release_job()
            task.keep("tried", done + 1)
        return cycle

    def _pick_winner(self, task: Task, cycle: "Cycle") -> Summary:
        from banditflow.steps import cycles

        choice = cycles.choose(task.store, cycle)
        for entrant in cycle.entrants:
            if (reward := choice.rewards.get(entrant.model_id)) is not None:
                self.log.info("%s, %s: estimated reward %.4g", entrant.label, entrant.model_id, reward)
        self.log.info("%s", choice.sentence)
        return self._report(task, task.store.ledger.model(choice.winner))

    def _report(self, task: Task, model: "Model") -> Summary:
        from banditflow.steps import train

        task.link_to(model.id)
        self.log.info("%s", train.describe(model))
        return train.summarise(model)


class EvaluateModelOperator(StepOperator):
    """Judges a model, by default the newest, and any canary. It proposes, and changes nothing served."""

    stage = "evaluate"
    template_fields = ("config", "model_id")

    def __init__(self, *, model_id: str | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.model_id = model_id

    def _work(self, task: Task, run: Run) -> Summary:
        from banditflow.jobs.evaluate import EvaluateSpec
        from banditflow.steps import evaluate

        trained = self.pull(task.context, "pick_winner" if task.experiment.trials else "train", "model_id")
        model_id = self.model_id or run.form.model_id or trained
        by_hand = run.form.model_dump(
            include={"model_id", "start", "end", "last_hours", "train_on", "parent"}
        )
        # A backfill must not see its future. Any other run is judged on the newest rows.
        span = run.training if run.kind == "backfill" else ALL_TIME
        [spec] = task.specs(
            EvaluateSpec,
            lambda: [evaluate.plan(task.store, model_id, span=span, asked_for=any(by_hand.values()))],
        )
        manifest = task.run(spec)
        evaluation = evaluate.record(task.store, spec, manifest)
        task.link_to(evaluation.id)
        for line in (*evaluate.figures(manifest), evaluation.sentence):
            self.log.info("%s", line)
        if task.experiment.aws.cloudwatch:
            from banditflow.backends.aws.metrics import report_evaluation

            report_evaluation(task.store, manifest)
        summary = evaluate.summarise(evaluation)
        if evaluation.proposal or run.form.force or self.loop is None:
            return summary
        self.log.info("Nothing served would change, so nothing follows.")
        return self._finish_here(task, summary)


class DeployModelOperator(StepOperator):
    """Applies an evaluation's proposal, or serves a model by force. Skips if nothing served changes."""

    stage = "deploy"
    template_fields = ("config", "evaluation_id", "model_id", "force", "reason")

    def __init__(
        self,
        *,
        evaluation_id: str | None = None,
        model_id: str | None = None,
        force: bool | str = False,
        reason: str | None = None,
        in_backfills: bool = False,
        outlets: Sequence[Any] = (),
        **kwargs: Any,
    ) -> None:
        # The experiment's name may be templated, so outside the builder its Asset is named at run time.
        known = any(isinstance(outlet, Asset) and outlet.name.startswith("banditflow/") for outlet in outlets)
        super().__init__(outlets=[*outlets] if known else [*outlets, _ANY_EXPERIMENT], **kwargs)
        self.evaluation_id, self.model_id = evaluation_id, model_id
        self.force, self.reason, self.in_backfills = force, reason, in_backfills

    def _work(self, task: Task, run: Run) -> Summary:
        from banditflow.steps import deploy

        if self.loop is None and run.kind == "backfill" and not self.in_backfills:
            raise AirflowSkipException("A backfill deploys only with in_backfills=True.")
        form = (
            run.form
            if self.loop is not None
            else run.form.filled({"force": self.force, "reason": self.reason})
        )
        store, reason = task.store, form.reason or ""
        if form.action in ("exclude", "include"):
            self.log.info("%s", deploy.exclude(store, run.window, reason, undo=form.action == "include"))
            raise AirflowSkipException("The exclusions are updated. Nothing served changes.")
        if form.action == "rollback":
            seen = form.rollback_from or deploy.live_at(store, task.context["dag_run"].run_after)
            self.log.info("Rolling back from %s.", seen)
            outcome = deploy.rollback(store, form.model_id, reason, task.owner, seen=seen)
        elif form.action != "learn":
            outcome = deploy.set_frozen(store, form.action == "freeze", reason, task.owner)
        elif lacking := self._lacking(task):
            outcome = deploy.Outcome(False, store.ledger.state().serving, f"Nothing changes. {lacking}")
        else:
            judged = self.pull(task.context, "evaluate") or {}
            model_id = self.model_id or judged.get("model_id")
            evaluation_id = self.evaluation_id or judged.get("evaluation_id")
            if form.force:
                outcome = deploy.force(store, model_id, reason, task.owner)
            else:
                outcome = deploy.apply(
                    store, deploy.evaluation_for(store, evaluation_id, model_id, task.owner), task.owner
                )
        self.log.info("%s", outcome.sentence)
        task.link_to([None, *outcome.serving.models][-1])
        # After the ledger, and never in a rollback: servers follow the ledger whatever becomes of an update.
        aligned = form.action == "learn" and not outcome.serving.frozen and task.align_endpoint()
        if not (outcome.changed or aligned):
            raise AirflowSkipException(outcome.sentence)
        self._announce(task, outcome.summary())
        return outcome.summary()

    def _lacking(self, task: Task) -> str | None:
        """This task may run after skipped ones: when cleared alone, or for the endpoint's sake."""
        if self.loop is None:
            return None
        if not self.pull(task.context, "evaluate"):
            return "No model was judged in this run."
        if not task.experiment.deploy.approval:
            return None
        answer = self.pull(task.context, "approve") or {}
        return (
            None if answer.get("chosen_options") == ["Approve"] else "Nobody approved a change in this run."
        )

    def _announce(self, task: Task, summary: Summary) -> None:
        asset, events = serving_asset(task.experiment.name), task.context["outlet_events"]
        if _ANY_EXPERIMENT in self.outlets:
            events[_ANY_EXPERIMENT].add(asset, extra=summary)
        else:
            events[asset].extra = summary


def _listed(value: str | Sequence[str]) -> list[str]:
    return [value] if isinstance(value, str) and value else list(value)


def _checks(names: str | Sequence[str]) -> list[Check]:
    return parse_checks(_listed(names), "ignore_checks")
