"""Join, train, evaluate and deploy as plain functions.

Each of the first three plans a spec from the ledger, runs it as a job, and records the result. Any of
these moves can be repeated after a crash.
"""
