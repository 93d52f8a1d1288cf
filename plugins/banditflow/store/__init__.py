"""Everything an experiment keeps: logs, immutable outputs and the ledger."""
