"""What a model sees: tools made from a process's grants, and the loop that serves them."""
