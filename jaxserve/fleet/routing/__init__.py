"""The gateway: which replicas there are, which takes a request, and what happens when it fails."""
