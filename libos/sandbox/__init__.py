"""Where untrusted code runs. It gets no authority here: its calls go back to the gate."""
