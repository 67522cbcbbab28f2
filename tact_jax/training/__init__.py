"""The loss, the update and the loop over batches."""
