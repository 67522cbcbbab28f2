"""Readers and writers of scenario tables and conversations. Imports no JAX."""
