"""Learners that misbehave on request. They leave notes in the folder that the option `notes` names."""

import os
import signal
import time
from pathlib import Path

from include.learners.linear import Linear


class Scripted(Linear):
    """Before iteration n it does what `script[n]` says, on as many visits as `times` allows."""

    def iterate(self, examples, done):
        notes, steps = Path(self.options["notes"]), super().iterate(examples, done)
        notes.mkdir(parents=True, exist_ok=True)
        for number in range(done + 1, self.options["epochs"] + 1):
            with (notes / "visits").open("a") as visits:
                print(number, file=visits)
            if visits_in(notes).count(number) <= self.options.get("times", 1):
                _act(self.options.get("script", {}).get(str(number)), notes)
            yield {
                **next(steps),
                **{key: float(values[number - 1]) for key, values in self.options.get("say", {}).items()},
            }


class Forgetful(Linear):
    def iterate(self, examples, done):
        return super().iterate(examples, 0)


def scripted(notes, epochs=6, **options):
    return {
        "type": "tests.learners.own:Scripted",
        "options": {"notes": str(notes), "epochs": epochs, **options},
    }


def visits_in(notes):
    """Each iteration that was begun."""
    return list(map(int, (notes / "visits").read_text().split())) if (notes / "visits").exists() else []


def _act(what, notes):
    if what == "raise":
        raise ArithmeticError("the weights diverged")
    if what == "die":
        os.kill(os.getpid(), signal.SIGKILL)
    if what == "wait":
        deadline = time.monotonic() + 300
        while not (notes / "go").exists() and time.monotonic() < deadline:
            time.sleep(0.05)
