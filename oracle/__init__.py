"""Provides the test oracle: reference implementations that lgffn_jax is compared against.

`pytorch` holds the references, and is the only part that needs PyTorch. The other modules define
the shared inputs, trace lgffn_jax on them and load the recorded reference outputs, which
`python -m tools.record_oracle` regenerates.
"""
