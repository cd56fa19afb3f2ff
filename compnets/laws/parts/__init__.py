"""What several laws share, and what would make one too long."""
