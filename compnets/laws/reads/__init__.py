"""Laws about what an output may read. Each can be proved."""
