"""S3 and the cache put together: downloads in parts, batches, file objects and uploads."""
