"""The log in other systems' formats. Nothing here appends a record."""
