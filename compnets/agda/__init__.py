"""The ties to Agda: declarations of spaces, and certificates of trackers."""
