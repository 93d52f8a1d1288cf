"""How each SQL database is read and written. `storage/warehouse.py` is the way in."""
