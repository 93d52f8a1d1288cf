"""The `aws` section of an experiment file."""

from banditflow.settings import Section


class Aws(Section):
    pass
