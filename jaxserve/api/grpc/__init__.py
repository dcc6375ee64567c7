"""The gRPC API `jaxserve.v1`: its definition, server and client."""
