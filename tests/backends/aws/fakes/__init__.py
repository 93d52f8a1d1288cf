"""AWS on loopback. The fakes test our reading of AWS's documentation, not AWS."""
