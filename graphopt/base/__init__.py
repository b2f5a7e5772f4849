"""What every layer shares: errors, the options of a run, and how names and sizes are written."""
