"""The public class that reads an experiment's store."""

from datetime import datetime

import pyarrow as pa

from banditflow.config.experiment import Config, Experiment
from banditflow.formatting import html_table, pluralize
from banditflow.history.rows import joined_rows
from banditflow.history.what_if import Rule, WhatIf, what_if
from banditflow.monitoring.lift.measure import measure_lift
from banditflow.monitoring.lift.result import Lift
from banditflow.store.store import Store
from banditflow.times import ALL_TIME, Span, parse_span, show_times_in

Time = str | datetime | None


class History:
    """What an experiment has decided and earned. It only reads the store. See docs/history.md.

    A time is a datetime or ISO 8601 text, in the experiment's timezone unless it has one.

    :param config: An Experiment, or the path of its file.
    """

    def __init__(self, config: Config) -> None:
        self._store = Store(config if isinstance(config, Experiment) else Experiment.load(config))

    def rows(self, start: Time = None, end: Time = None) -> pa.Table:
        """Return each joined or imported decision once, oldest first, with a column for each feature.

        :param start: The earliest time of a decision.
        :param end: The time before which they were made.
        """
        return joined_rows(self._store, self._span(start, end))

    def lift(self, by: str | None = None, start: Time = None, end: Time = None) -> Lift:
        """Return what the experiment has earned beyond its holdout, or else beyond uniform choices.

        :param by: A feature. The lift is also given for each of its values.
        :param start: The earliest time of a decision.
        :param end: The time before which they were made.
        """
        return measure_lift(self._store, by, self._span(start, end))

    def what_if(self, rule: Rule, start: Time = None, end: Time = None) -> WhatIf:
        """Estimate what a rule would have earned on the logged decisions.

        :param rule: A function of an observation and a list of the eligible actions. It returns an action, or
            a dict from actions to probabilities.
        :param start: The earliest time of a decision.
        :param end: The time before which they were made.
        """
        return what_if(self._store, rule, self._span(start, end))

    def __repr__(self) -> str:
        show_times_in(self._store.experiment.timezone)
        state = self._store.ledger.whole_state()
        joins = [join for join in state.windows(ALL_TIME) if join.rows and join.end > state.pruned_before]
        contents = (
            [f"{pluralize(len(joins), 'window')} from {Span(start=joins[0].start, end=joins[-1].end)}"]
            if joins
            else []
        )
        contents += [
            f"{imported.rows:,} rows imported from {imported.file}" for imported in state.imports.values()
        ]
        listed = "; ".join(contents) or "nothing is joined or imported"
        return f"History of {self._store.experiment.name}: {listed}."

    def _repr_html_(self) -> str:
        return html_table(repr(self))

    def _span(self, start: Time, end: Time) -> Span:
        show_times_in(zone := self._store.experiment.timezone)
        return parse_span(start, end, zone)
