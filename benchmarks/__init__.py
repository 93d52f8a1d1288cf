"""Each module measures one part of the product beside a peer: `python -m benchmarks.NAME`."""

import os
from tempfile import TemporaryDirectory

if "BANDITFLOW_SPOOLS" not in os.environ:  # the stores are temporary, so their spools are too
    _SPOOLS = TemporaryDirectory(prefix="banditflow-")
    os.environ["BANDITFLOW_SPOOLS"] = _SPOOLS.name
