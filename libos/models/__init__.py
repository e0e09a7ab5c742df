"""Model servers behind one call: a conversation goes in, and plain data comes out."""
