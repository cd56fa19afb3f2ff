"""Data generators and file readers. Nothing here is public."""
