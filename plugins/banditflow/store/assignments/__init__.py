"""The actions that units hold under `sticky`, in SQLite, PostgreSQL or DynamoDB."""
