"""Loads local models, calls remote ones, and runs a trained agent for other programs."""
