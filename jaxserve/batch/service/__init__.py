"""/v1/files and /v1/batches on a live server."""
