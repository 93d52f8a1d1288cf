"""This module has been merged into jobs.train.trial."""

from banditflow.jobs.train.trial import MAX_ROWS as MAX_ROWS
from banditflow.jobs.train.trial import Validation as Validation
from banditflow.jobs.train.trial import scores as scores
