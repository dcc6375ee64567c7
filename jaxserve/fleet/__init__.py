"""What turns engines into a service: tenants, state that servers share, and the gateway. No JAX."""
