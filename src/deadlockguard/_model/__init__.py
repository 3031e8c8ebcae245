"""Plain data and its text: policies, incidents, findings and topologies."""
