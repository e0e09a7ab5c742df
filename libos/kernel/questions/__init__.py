"""What an investigator asks of a store. Nothing here appends a record."""
