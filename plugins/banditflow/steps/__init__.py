"""Join, train, evaluate and deploy. Each has a `run`, which both the DAG and the command line call.

Each of the first three plans a spec from the ledger, has a Runner run it, and records the result. Any of
these moves can be repeated after a crash.
"""
