"""Other libraries' calls, with their names, argument order and defaults. See docs/migrating.md and docs/ascend.md."""
