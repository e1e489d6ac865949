"""The S3 protocol: URLs, signing, connections, the retry rules and one checked GET."""
