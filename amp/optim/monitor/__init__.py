"""Log a run's numerical health, and say from the log why the run went wrong."""
