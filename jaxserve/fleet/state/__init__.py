"""What servers share in Redis. Each part has a twin that keeps it in the process."""
