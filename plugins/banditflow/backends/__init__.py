"""Where jobs run when they do not run in the task."""
