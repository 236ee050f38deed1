"""The bodies, parameters and answers that several routes share."""
