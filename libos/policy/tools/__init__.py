"""For those who write policies. No decision depends on anything here."""
