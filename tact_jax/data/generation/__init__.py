"""`tact data generate`: a model writes a table of scenarios from a description or from transcripts."""
