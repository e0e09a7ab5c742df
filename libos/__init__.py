"""libos runs AI agents the way an operating system runs programs."""
