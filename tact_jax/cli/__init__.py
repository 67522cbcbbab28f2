"""The `tact` command. Modules here import JAX only after their arguments are parsed."""
