"""Rules, their index and the decision. Only loading a file does I/O."""
