"""The digests of a learner's source are in `loading`."""

from banditflow.learners.loading import require_source, source_digests

__all__ = ["require_source", "source_digests"]
