"""Other libraries' calls, with their names, argument order and defaults. docs/migrating.md lists each difference."""
