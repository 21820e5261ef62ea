"""`vos-jax check`: the environment, parity with the CPU, and throughput, on seeded weights."""
