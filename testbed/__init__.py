"""Loopback servers and a safe environment, shared by the tests, benchmarks and soak runs."""
