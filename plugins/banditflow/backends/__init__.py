"""Where jobs run: in this process, on AWS or on Ray."""
