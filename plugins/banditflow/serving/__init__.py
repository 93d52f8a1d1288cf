"""The model server. It follows the ledger, and needs no Airflow."""
