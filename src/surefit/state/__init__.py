"""Reading and comparing the state of a script: fingerprints, a model's identity, and the random generators."""
