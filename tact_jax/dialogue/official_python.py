# /// script
# requires-python = ">=3.10,<3.13"
# dependencies = ["sotopia==0.1.5", "litellm==1.65.4"]  # The litellm version in its lock file.
# ///
"""Prints the path of a Python that has SOTOPIA. uv creates that environment once, from the metadata above."""

import sys

if __name__ == "__main__":
    print(sys.executable)
