"""attnkit inside other frameworks. Each module needs its framework, and is imported only by name."""
