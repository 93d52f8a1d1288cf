"""Look into the messages of verdicts, findings and health checks."""

from banditflow.messages.message import Message


def messages_in(record):
    """Return the values of each message in a record, also of the nested ones, by code."""
    pending = [message for part in getattr(record, "rulings", [record]) for message in part.messages]
    by_code = {}
    while pending:
        message = pending.pop()
        by_code[message.code] = message.values
        pending += [value for value in message.values.values() if isinstance(value, Message)]
    return by_code


def last_evaluation(rig):
    return list(rig.state.evaluations.values())[-1]


def first_ruling(rig):
    """Return the newest verdict's ruling on the canary, or without a canary on the candidate."""
    return last_evaluation(rig).rulings[0]


def failure(rig, check):
    """Return the first message of a check that the newest window failed."""
    return rig.state.timeline[-1].join.messages[check][0]
