"""The training jobs of test_frameworks.py."""
