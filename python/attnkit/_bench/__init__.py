"""The cases, probes and reports behind `attnkit bench` and `attnkit verify`."""
