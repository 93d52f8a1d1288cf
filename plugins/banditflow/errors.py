"""Faults that a retry cannot mend. Any other exception is taken to be passing."""


class BanditflowError(Exception):
    """Bad configuration, data or request; the message says what to do."""


class ConfigError(BanditflowError):
    """An experiment file or an option is wrong."""


class DataError(BanditflowError):
    """An input file or something in the store cannot be used."""


class HealthError(DataError):
    """A health check found data that should not be learned from."""


class NoRowsError(DataError):
    """There is nothing to learn from."""


class PausedError(Exception):
    """Someone has paused this trial. It is no fault: the trial goes on once it is resumed."""
