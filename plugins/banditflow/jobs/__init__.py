"""The heavy part of each step: a function from a spec to output files, with no ledger and no Airflow."""
