"""Running jobs as seen from outside, for `safeclient top` and `safeclient metrics`."""
