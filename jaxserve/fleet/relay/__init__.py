"""The one stream between a gateway and a replica, and its two ends."""
