"""From a recording to a verdict, by pure functions."""
