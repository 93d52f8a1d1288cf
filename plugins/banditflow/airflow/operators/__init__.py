"""One operator in each file. It reads its arguments, calls one step, and reports."""
