"""End a failed task's log with the cause and what to do, in short lines and without a traceback."""

import re
import textwrap
from collections.abc import Callable
from functools import wraps
from typing import Any

from airflow.providers.common.compat.sdk import redact
from airflow.sdk.exceptions import AirflowSensorTimeout, AirflowSkipException

from banditflow.airflow.form import Form, describe_field
from banditflow.errors import BanditflowError, HealthError, RetiredError
from banditflow.formatting import for_terminal

LINE_WIDTH = 90
_COMMAND = re.compile(r"`[^`\n]*`")


class TaskExit(BanditflowError, SystemExit):
    """An error that has been logged. Airflow prints a traceback for any exception but SystemExit.

    It still applies the task's retry policy, and gives the exception to callbacks and e-mails.
    """

    def __init__(self, message: str) -> None:
        super().__init__(message)
        self.code = 1


def logging_user_errors(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a task's method, so that a BanditflowError or a timeout is logged briefly if Airflow runs it."""

    @wraps(method)
    def wrapped(task: Any, *arguments: Any, **keywords: Any) -> Any:
        try:
            return method(task, *arguments, **keywords)
        except (AirflowSkipException, RetiredError) as error:
            raise AirflowSkipException(for_terminal(error)) from None  # with models' numbers, not their ids
        except (BanditflowError, AirflowSensorTimeout) as error:
            if isinstance(error, TaskExit) or task.running_context is None:
                raise
            cause = error.__cause__ if error.__suppress_context__ else error.__context__
            has_other_cause = isinstance(error, BanditflowError) and not isinstance(cause, BanditflowError)
            if cause and has_other_cause:  # it may lie in the user's own code
                task.log.error("The cause:", exc_info=cause)
            message = _describe(error, _form_values(task))
            task.log.error("%s", wrap(message))
            raise TaskExit(message) from None

    return wrapped


def _describe(error: Exception, form: dict[str, Any] | None) -> str:
    """Write the error, with the fields that were set in the run's form. `form` is None if it has none."""
    lines = [
        f"This run sets {describe_field(name)} to {str(value)[:200]}." for name, value in (form or {}).items()
    ]
    lines.append(str(error))
    if isinstance(error, HealthError):
        lines.append(
            "To ignore a check, give the operator ignore_checks."
            if form is None
            else f"To ignore a check, trigger the DAG with {describe_field('ignore_checks')}."
        )
    return for_terminal(redact("\n".join(lines)))  # before a line break can split a secret


def wrap(text: str) -> str:
    """Break long lines between words. A path or a command stays whole, so that it can be copied."""
    wrapper = textwrap.TextWrapper(LINE_WIDTH, break_long_words=False, break_on_hyphens=False)
    unbreakable = _COMMAND.sub(lambda command: command[0].replace(" ", "\0"), text)
    return "\n".join(map(wrapper.fill, unbreakable.split("\n"))).replace("\0", " ")


def _form_values(task: Any) -> dict[str, Any] | None:
    """Return the fields that differ from their defaults, or None if the task follows no form."""
    if not task.in_loop or not task.dag.get_task(f"{task.loop_prefix}wait_for_window").reads_form:
        return None
    params = task.running_context["params"]
    return {
        name: params[name]
        for name, field in Form.model_fields.items()
        if name != "reason" and params.get(name) not in (None, "", [], field.default)
    }
