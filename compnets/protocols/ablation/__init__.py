"""The ablation protocol: which part of a model earns its gain?"""
