"""Finding, reading and writing the files of decisions and rewards."""
