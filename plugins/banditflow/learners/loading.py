"""Import the class of a learner."""

import inspect
import traceback
from importlib import import_module

from banditflow.config.learner import AnyLearner
from banditflow.errors import ConfigError
from banditflow.learners.base import Learner

LEARNERS = {
    "default": "banditflow.learners.default.learner:DefaultLearner",
    "vw": "banditflow.learners.vw:VowpalWabbitLearner",
    "legacy": "banditflow.learners.sagemaker_vw:LegacyLearner",
}


def learner_class(settings: AnyLearner) -> type[Learner]:
    """Return the class for `learner.type`. Raise ConfigError if it cannot be used."""
    module, name = LEARNERS.get(settings.type, settings.type).split(":")
    try:
        learner = getattr(import_module(module), name, None)
    except ImportError as error:
        raise ConfigError(
            f"The learner {settings.type} cannot be imported: {error}. Install it, or put its folder on "
            "PYTHONPATH, wherever the experiment trains, deploys or serves."
        ) from None
    except Exception as error:  # the user's module runs as it is imported, and may raise anything
        frame = traceback.extract_tb(error.__traceback__)[-1]
        place = "" if isinstance(error, SyntaxError) else f" ({frame.filename}, line {frame.lineno})"
        raise ConfigError(
            f"The learner {settings.type} fails as it is imported: {type(error).__name__}: {error}{place}. "
            "Mend its module."
        ) from error
    if not (isinstance(learner, type) and issubclass(learner, Learner)):
        raise ConfigError(
            f"The learner is {settings.type}, but {module} has no subclass of Learner called {name}."
        )
    if inspect.isabstract(learner):
        lacking = ", ".join(sorted(learner.__abstractmethods__))
        raise ConfigError(f"The learner {settings.type} lacks these methods: {lacking}.")
    return learner


def learns_in_slices(learner: type[Learner]) -> bool:
    """Whether every iteration of this learner sees other rows, so that a model needs all its iterations."""
    return learner.continues and learner.iterate is Learner.iterate
