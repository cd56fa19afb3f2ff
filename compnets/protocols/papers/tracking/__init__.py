"""The held-out pair protocol: does a model track a group through patterns that it never saw?"""
