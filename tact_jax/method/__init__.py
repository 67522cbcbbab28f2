"""TACT for one dialogue: specialists, branches and selection (Algorithms 1 and 2). This package imports no JAX."""
