"""From a verdict and its recordings to the terminal summary and the page."""
