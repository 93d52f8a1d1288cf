"""Crashes on request, and what makes thousands of sequences affordable."""

import json
import shutil
from collections import Counter
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import pytest

from banditflow import Learner
from banditflow.health import missing_logs
from banditflow.jobs.join.parsing import LineParser
from banditflow.jobs.join.spec import JoinSpec
from banditflow.logs.time_scan import scan
from banditflow.storage.location import Location


class Crash(BaseException):
    pass


@contextmanager
def dying_at(write):
    """From the `write`-th write on, nothing reaches the store, as after kill -9."""
    writes = []

    def guarded(original):
        def method(*arguments, **options):
            if arguments[0].name != "heartbeat":  # another thread writes that
                writes.append(arguments[0])
            if write is not None and len(writes) > write and arguments[0] is writes[-1]:
                raise Crash
            return original(*arguments, **options)

        return method

    with pytest.MonkeyPatch.context() as patch, suppress(Crash):
        for name in ("create", "replace"):
            patch.setattr(Location, name, guarded(getattr(Location, name)))
        yield writes


def remember_sql(patch, folder):
    """Each piece of SQL work really runs, but once for equal inputs. Most of its time is DuckDB starting."""
    run, compare, known = JoinSpec.run, missing_logs._count_missing, {}

    def joined(spec, files, output):
        if any(len(files.locate(file.name).read() or b"") != file.size for file in spec.files):
            return run(spec, files, output)  # not the inputs that it is named after
        if spec.id not in known:
            known[spec.id] = run(spec, files, output)
            shutil.copytree(output, folder / spec.id)
        shutil.copytree(folder / spec.id, output, dirs_exist_ok=True)
        return known[spec.id]

    def scanned(checks, near, files, dialect):
        files_by_name = {}
        for file in files:
            if (key := (file.source.role, file.source.location.read())) not in known:
                [known[key]] = scan([file], dialect).values()
            files_by_name[file.name] = known[key]._replace(version=file.version)
        return files_by_name

    def compared(store, spec, result, recorded):
        if (key := (spec.id, recorded.join.id, recorded.span)) not in known:
            known[key] = compare(store, spec, result, recorded)
        return known[key]

    patch.setattr(JoinSpec, "run", joined)
    patch.setattr(LineParser, "scan", scanned)
    patch.setattr(missing_logs, "_count_missing", compared)


class Tally(Learner):
    """Each action's mean reward, by the sign of the first feature."""

    def __init__(self, options, seed):
        super().__init__(options, seed)
        self.sums, self.counts = Counter(), Counter()

    def learn(self, examples):
        for cells, column, paid in zip(
            _cells(examples.contexts), examples.chosen, examples.reward, strict=True
        ):
            self.sums[cells[column]] += float(paid)
            self.counts[cells[column]] += 1

    def rewards(self, contexts):
        return np.array([[self.sums[c] / (self.counts[c] + 1) for c in cells] for cells in _cells(contexts)])

    def probabilities(self, contexts):
        return np.exp(5 * self.rewards(contexts))

    def save(self, folder):
        Path(folder, "tally.json").write_text(json.dumps([self.sums, self.counts]))

    def load(self, folder):
        self.sums, self.counts = map(Counter, json.loads(Path(folder, "tally.json").read_text()))


class RunningTally(Tally):
    continues = True


def _cells(contexts):
    pairs = zip(contexts.observations, contexts.actions, strict=True)
    return [[f"{action} {bool(seen and seen[0] and seen[0] > 0)}" for action in menu] for seen, menu in pairs]
