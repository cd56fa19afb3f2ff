"""The laws over tiny random copies of the causal language models in transformers."""
