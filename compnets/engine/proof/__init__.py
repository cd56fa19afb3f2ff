"""Holding what the prover finds against what a clause allows."""
