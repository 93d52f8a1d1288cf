"""What an experiment keeps: immutable outputs, models, joined rows and the ledger."""
