"""A fleet of real processes with a real Redis: failures, fairness, routing, overhead and overload."""
