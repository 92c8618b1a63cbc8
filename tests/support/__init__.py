"""What tests and benchmarks share: tiny models, the oracle, simulated workers and real clusters."""
