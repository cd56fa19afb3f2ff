"""Results as text, tables, plots and pages. Nothing here is public."""
