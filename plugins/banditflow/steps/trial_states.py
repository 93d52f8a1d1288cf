"""Run, pause and describe one trial. Each change of its state is checked against the ledger's current one."""

import traceback
from collections.abc import Callable
from typing import Any

from banditflow.backends.runner import Runner
from banditflow.backends.service import PreemptedError, UnavailableError
from banditflow.errors import BanditflowError, ConfigError, DataError, NoRowsError, PausedError
from banditflow.jobs.train.spec import TrainSpec
from banditflow.steps import train_plan
from banditflow.store.checkpoints import Incident, TrialFolder
from banditflow.store.ledger.records import Model, Trial
from banditflow.store.ledger.state import State
from banditflow.store.store import Store

# After this many interruptions at one checkpoint, each further one counts as a failure. A learner that runs
# out of memory looks like a lost node, but dies at the same place every time.
MAX_INTERRUPTIONS_AT_CHECKPOINT = 5
WORKER_GONE = "Its worker is gone."


def attempt(store: Store, spec: TrainSpec, runner: Runner, max_failures: int) -> Model | None:
    """Try a trial once. Return its model, or None without rows. After a BanditflowError, do not retry."""
    if not store.outputs.find(spec.id):
        _claim(store, spec.id, runner.owner, max_failures, runner.trains_remotely)
    try:
        model = train_plan.record(store, spec, runner.run(spec))
    except PausedError:
        raise
    except NoRowsError as error:
        ended = {"state": "terminated", "error": str(error)}
        _update_trial(store, spec.id, lambda _: ended)
        return None
    except UnavailableError as error:
        pending = {"state": "pending", "error": str(error)}
        _update_trial(store, spec.id, lambda current: pending if current.state == "running" else {})
        raise
    except Exception as error:
        _record_incident(
            store,
            spec.id,
            summary=f"{type(error).__name__}: {error}",
            detail="".join(traceback.format_exception(error)),
            max_failures=0 if isinstance(error, BanditflowError) else max_failures,
            preempted=isinstance(error, PreemptedError),
        )
        raise
    _update_trial(store, spec.id, lambda _: {"state": "terminated"})
    return model


def set_paused(store: Store, name: str, paused: bool) -> Trial:
    """Pause or resume the trial with this id, number or label, and return it."""
    trials = store.ledger.state().trials.values()
    resumable = [trial for trial in trials if trial.state == "paused" and trial.label == name]
    # To resume by label, prefer the paused trial to a newer one with the same label.
    trial = resumable[0] if resumable and not paused else named_trial(store, name)

    def change(current: Trial) -> dict[str, Any]:
        if current.is_finished:
            raise ConfigError(f"The trial {current.label} ({current.id}) has ended as {current.state}.")
        if paused:
            return {"state": "paused"}
        return {"state": "pending"} if current.state == "paused" else {}

    return _update_trial(store, trial.id, change)


def named_trial(store: Store, name: str) -> Trial:
    """Find a trial by its id, else the newest with this label, else by its model's number."""
    for id_or_label in dict.fromkeys((name, store.ledger.state().model_id(name))):
        for read in (store.ledger.state, store.ledger.whole_state):
            for trial in reversed(read().trials.values()):
                if id_or_label in (trial.id, trial.label):
                    return trial
    raise ConfigError(f"{store.experiment.name} has no trial {name!r}. `banditflow trials` lists them.")


def _effective_state(store: Store, state: State, trial: Trial) -> str:
    """Return the recorded state, except that a trial is running only while it has a worker."""
    if trial.state not in ("pending", "running"):
        return trial.state
    if trial.remote:
        has_worker = any((job.output, job.outcome) == (trial.id, "running") for job in state.jobs.values())
    else:
        has_worker = TrialFolder(store.root, trial.id).has_worker()
    return "running" if has_worker else "pending"


def describe(store: Store, state: State, trial: Trial) -> dict[str, Any]:
    """Return a trial's record with its current state and a summary of its metrics."""
    folder, choice = TrialFolder(store.root, trial.id), state.choices.get(trial.cycle)
    progress = folder.progress()
    return trial.model_dump(exclude={"kind", "owner", "remote", "stuck_at", "times_stuck"}) | {
        "state": _effective_state(store, state, trial),
        "winner": bool(choice and choice.winner == trial.id),
        "iterations": len(progress.history),
        "metrics": progress.summary(),
        "stopped_because": progress.stopped_because,
    }


def details(store: Store, trial: Trial) -> dict[str, Any]:
    """Return what `describe` does, with each iteration, checkpoint and incident."""
    folder = TrialFolder(store.root, trial.id)
    progress = folder.progress()
    return describe(store, store.ledger.state(), trial) | {
        "history": [{"iteration": number, **metrics} for number, metrics in enumerate(progress.history, 1)],
        "kept": progress.kept,
        "checkpoints": sorted({iteration for iteration, _ in folder.checkpoints()}),
        "incidents": [incident.model_dump(exclude={"format"}) for incident in folder.incidents()],
    }


def latest(store: Store, state: State, cycles: int) -> list[dict[str, Any]]:
    """Describe the trials of the latest cycles, and any older one that is paused."""
    shown = list(dict.fromkeys(trial.cycle for trial in state.trials.values()))[-cycles:]
    listed = (trial for trial in state.trials.values() if trial.cycle in shown or trial.state == "paused")
    return [describe(store, state, trial) for trial in listed]


def _claim(store: Store, trial_id: str, owner: str, max_failures: int, remote: bool) -> None:
    """Mark a trial as running. This is not a lock: two runs of one trial make the same files."""
    trial = named_trial(store, trial_id)
    has_lost_worker = trial.owner == owner or not TrialFolder(store.root, trial_id).has_worker()
    if trial.state == "running" and not trial.remote and has_lost_worker:
        _record_incident(store, trial_id, WORKER_GONE, WORKER_GONE, max_failures, preempted=True)

    def claim(current: Trial) -> dict[str, Any]:
        if current.state == "paused":
            raise PausedError(f"The trial {current.label} is paused.")
        reset = {"failures": 0, "times_stuck": 0} if current.state == "error" else {}
        return {"state": "running", "owner": owner, "remote": remote, **reset}

    _update_trial(store, trial_id, claim)


def _record_incident(
    store: Store, trial_id: str, summary: str, detail: str, max_failures: int, *, preempted: bool
) -> None:
    """Record a failure or an interruption. Raise if it is one failure too many."""
    folder, trial = TrialFolder(store.root, trial_id), named_trial(store, trial_id)
    latest_checkpoint = max((iteration for iteration, _ in folder.checkpoints()), default=0)
    times_stuck = trial.times_stuck if trial.stuck_at == latest_checkpoint else 0
    if preempted:
        times_stuck += 1
    counted = not preempted or times_stuck > MAX_INTERRUPTIONS_AT_CHECKPOINT
    folder.add(Incident(at=store.clock(), counted=counted, traceback=detail))

    def change(current: Trial) -> dict[str, Any]:
        failures = current.failures + counted
        next_state = "pending" if current.state == "running" else current.state
        gives_up = counted and max_failures >= 0 and failures > max_failures  # -1 means no limit
        return {
            "state": "error" if gives_up else next_state,
            "failures": failures,
            "interruptions": current.interruptions + (not counted),
            "stuck_at": latest_checkpoint,
            "times_stuck": times_stuck,
            "error": summary[:1000],
        }

    if (trial := _update_trial(store, trial_id, change)).state == "error":
        times = "once" if trial.failures == 1 else f"{trial.failures} times"
        raise DataError(f"The trial {trial.label} has failed {times}, and is given up. {summary}")


def _update_trial(store: Store, trial_id: str, change: Callable[[Trial], dict[str, Any]]) -> Trial:
    """Set the fields that `change` returns for the current record, unless the trial is terminated."""

    def changed(state: State) -> Trial | None:
        current = state.trials.get(trial_id) or named_trial(store, trial_id)
        updated = current.model_copy(update=change(current))
        return None if updated == current or current.state == "terminated" else updated

    store.ledger.commit(changed)
    return named_trial(store, trial_id)
