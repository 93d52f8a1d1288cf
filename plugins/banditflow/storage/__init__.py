"""Files and folders, on disk or in object storage, and the sessions that reach a cloud."""
