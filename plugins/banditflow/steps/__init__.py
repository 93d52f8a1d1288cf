"""The steps: join, train, evaluate, deploy and monitor. The DAG and the commands both call each one's `run`.

The first three plan a spec from the ledger, have a Runner run it, and record the result. Each of these moves
can be repeated after a crash.
"""
