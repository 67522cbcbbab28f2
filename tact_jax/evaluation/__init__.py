"""Plays a panel of cases with an agent, and rates the dialogues under a rubric."""
