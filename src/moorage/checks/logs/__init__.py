"""What `moorage explain` does: `rules/` say what to look for, and `explain` scans a log."""
