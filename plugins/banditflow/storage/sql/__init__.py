"""How each SQL database is read and written. `warehouse.py` is the way in."""
