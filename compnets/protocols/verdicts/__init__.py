"""From scores to verdicts: intervals, audits, claims, and the findings that hold them."""
