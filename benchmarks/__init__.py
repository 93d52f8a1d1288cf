"""Each module measures one part of the product beside a peer: `python -m benchmarks.NAME`."""
